#include "backend/cuda/executable.hpp"

#include <algorithm>

#include "backend/cuda/hopper_product.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {

Shared::Shared(CudaOptions given)
    : options(std::move(given)),
      device(options.architecture == 0 ? &Device::get(options.ordinal) : nullptr),
      architecture(device != nullptr ? device->architecture : options.architecture),
      cache(options.cache_dir),
      kernels(device, architecture, cache) {}

const Device& Shared::usable_device() const {
  if (device == nullptr)
    fail(Fault::Device, "this engine was compiled for sm_{} with no GPU, so it cannot run", architecture);
  return *device;
}

CudaExecutable::CudaExecutable(Program scheduled, Shared& resources)
    : program(std::move(scheduled)),
      shared(resources),
      setting{program, shared.options, shared.architecture,
              shared.device != nullptr ? shared.device->multiprocessors : 1},
      constants(program.buffers.size()) {
  for (Kernel& kernel : program.kernels) lay_out_weights(kernel);
  std::vector<std::string> sources;
  for (const Kernel& kernel : program.kernels) {
    const int position = static_cast<int>(steps.size());
    steps.push_back(!kernel.anchor                   ? make_loop_step(kernel.loop, position, setting)
                    : is_ordered(*kernel.anchor)     ? make_ordered_step(kernel, setting)
                    : kernel.anchor == Op::Attention ? make_attention_step(kernel, setting)
                    : is_depthwise(kernel)           ? make_depthwise_step(kernel, position, setting)
                                                     : make_product_step(kernel, position, setting));
    for (std::string& source : steps.back()->sources()) sources.push_back(std::move(source));
    for (const int id : kernel.buffers_read()) {
      const Tensor& tensor = program.buffers[id].constant;
      if (tensor.data() == nullptr || constants[id]) continue;
      constants[id] = shared.weights.get(tensor, "plain", [&] { return upload(tensor, tensor.byte_size()); });
    }
  }
  for (Buffer& buffer : program.buffers) buffer.constant = {};
  shared.kernels.build(std::move(sources));
}

// Gives a product's or a convolution's weights a buffer of their own, with the depth last: the one layout
// that our kernel, cuBLASLt and cuDNN all want. Depthwise filters have their channels last.
void CudaExecutable::lay_out_weights(Kernel& kernel) {
  if ((kernel.anchor != Op::MatMul && kernel.anchor != Op::Conv) ||
      !is_static_constant(kernel.operands[1], program))
    return;
  View& view = kernel.operands[1];
  const Axes order = is_depthwise(kernel)        ? Axes{1, 2, 0, 3}
                     : kernel.anchor == Op::Conv ? Axes{0, 1, 2, 3}
                                                 : Axes{0, 2, 1};
  const View source{view.buffer, view.offset, permuted(view.shape, order), permuted(view.strides, order)};
  const int64_t count = product(view.shape).constant();
  const int64_t depth = count / view.shape[kernel.anchor == Op::Conv ? 0 : 2].constant();
  const int64_t padded_bytes = round_up(count, weight_row_group * depth) * byte_width(kernel.dtype);
  constants.push_back(
      shared.weights.get(program.buffers[view.buffer].constant,
                         text("rows {} {} {}", source.offset, source.shape, source.strides),
                         [&] { return upload(dense_constant(source, program), padded_bytes); }));
  view = {static_cast<int>(program.buffers.size()), 0, view.shape,
          permuted(to_shape(dense_strides(evaluate(source.shape, {}))), inverse(order))};
  program.buffers.push_back({Buffer::Kind::Constant, kernel.dtype, count});
}

// The padding is left as it is: it only ever feeds columns that are not stored.
Owned CudaExecutable::upload(const Tensor& tensor, int64_t padded_bytes) const {
  if (shared.device == nullptr) return {};
  const Current current(*shared.device);
  Owned memory = allocate(*shared.device, padded_bytes);
  driver().copy(address_of(memory.get()), address_of(tensor.data()), tensor.byte_size(), nullptr);
  driver().synchronize_stream(nullptr);
  return memory;
}

std::unique_ptr<Runner> CudaExecutable::make_runner() const {
  shared.usable_device();
  return cuda::make_runner(*this);
}

}  // namespace castiron::cuda
