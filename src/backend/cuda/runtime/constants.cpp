#include "backend/cuda/runtime/constants.hpp"

#include <algorithm>

#include "backend/cuda/driver/parallel.hpp"
#include "backend/cuda/runtime/device_recipes.hpp"
#include "backend/cuda/runtime/executable.hpp"
#include "backend/geometry.hpp"
#include "schedule/arrange.hpp"
#include "support/arithmetic.hpp"
#include "support/mapped_pages.hpp"

namespace castiron::cuda {
namespace {

using Order = WeightLayout::Order;

// A MatMul's matrix is [batch, depth, column]. Other weights are [column, maybe window..., depth].
Axes axes_in(Order order, const Kernel& kernel) {
  if (kernel.anchor == Op::MatMul) return order == Order::ColumnsLast ? Axes{0, 1, 2} : Axes{0, 2, 1};
  Axes axes = axis_range(0, static_cast<int>(kernel.operands[1].shape.size()));
  if (order == Order::ColumnsLast) std::rotate(axes.begin(), axes.begin() + 1, axes.end());
  return axes;
}

class Layout {
 public:
  Layout(Program& program, Shared& shared)
      : constants(program.buffers.size()), program_(program), shared_(shared) {}

  // The padding is left as it is: it only ever feeds columns that are not stored.
  void lay_out_weights(Kernel& kernel, const Axes& order) {
    View& view = kernel.operands[1];
    const View source{view.buffer, view.offset, permuted(view.shape, order), permuted(view.strides, order)};
    const int64_t count = product(view.shape).constant();
    const int64_t depth = count / view.shape[kernel.anchor == Op::MatMul ? 2 : 0].constant();
    const int64_t padded = round_up(count, weight_column_group * depth);
    const DType dtype = program_.buffers[view.buffer].dtype;
    const bool is_in_order = is_dense(source) && program_.buffers[view.buffer].count == count;
    const auto constant = place(is_in_order ? whole(view.buffer) : source, padded);
    // An embedding table may be the weights of the last GEMM too.
    if (is_in_order) constants[view.buffer] = constant;
    constants.push_back(constant);
    view = {static_cast<int>(program_.buffers.size()), 0, view.shape,
            permuted(to_shape(dense_strides(evaluate(source.shape, {}))), inverse(order))};
    program_.buffers.push_back({Buffer::Kind::Constant, dtype, count});
  }

  void keep_as_it_is(int buffer) {
    if (program_.buffers[buffer].constant && !constants[buffer])
      constants[buffer] = place(whole(buffer), program_.buffers[buffer].count.constant());
  }

  // One allocation holds them all, since the driver rounds each large one up to 2 MB.
  void fill() const {
    if (unfilled_.empty() || shared_.device == nullptr) return;
    const Current current(*shared_.device);
    const Owned memory = allocate(*shared_.device, size_);
    for (const auto& placement : unfilled_) {
      auto& constant = static_cast<Constant&>(*placement);
      constant.memory = memory;
      constant.address += address_of(memory.get());
    }
    fill_constants(unfilled_, shared_);
  }

  std::vector<std::shared_ptr<Constant>> constants;

 private:
  View whole(int buffer) const { return {buffer, 0, {program_.buffers[buffer].count}, {1}}; }

  // With room for `count` elements.
  std::shared_ptr<Constant> place(const View& view, int64_t count) {
    const Buffer& buffer = program_.buffers[view.buffer];
    return shared_.weights->place<Constant>(
        buffer.constant, text("{} {} {} in {}", view.offset, view.shape, view.strides, count), [&] {
          auto made = std::make_shared<Constant>();
          made->view = view;
          const Weight* own = weight_in_place(*buffer.constant, shared_.options.ordinal);
          if (own != nullptr && is_dense(view) && product(view.shape) == count && buffer.count == count) {
            made->address = address_of(own->memory().array.data);
          } else {
            made->address = size_;
            size_ += round_up(count * byte_width(buffer.dtype), 256);
            unfilled_.push_back(made);
          }
          return made;
        });
  }

  Program& program_;
  Shared& shared_;
  std::vector<std::shared_ptr<Placement>> unfilled_;  // their addresses are still offsets
  int64_t size_ = 0;
};

void upload(const Constant& constant, const Device& device, const WeightStore& store) {
  const Tensor values = store.values_of(*constant.recipe);
  Tensor dense = values;
  if (!is_dense(constant.view)) {
    dense = Tensor(values.dtype(), evaluate(constant.view.shape, {}));
    copy_view(constant.view, values, dense.mutable_data());
  }
  const Current current(device);
  // In pieces, so that a mapped weight is never in memory whole.
  constexpr int64_t piece = int64_t{64} << 20;
  const int64_t size = product(constant.view.shape).constant() * byte_width(values.dtype());
  for (int64_t at = 0; at < size; at += piece) {
    driver().copy(constant.address + at, address_of(dense.data() + at), std::min(piece, size - at), nullptr);
    if (size > piece) release_mapped_pages(dense.data() + at, std::min(piece, size - at));
  }
  release_mapped_pages(values.data(), values.byte_size());
}

}  // namespace

void fill_constants(std::span<const std::shared_ptr<Placement>> constants, Shared& shared) {
  const Device& device = shared.usable_device();
  const Current current(device);
  const DeviceRecipes recipes(device, shared.kernels, shared.pool, *shared.weights);
  std::vector<const Constant*> uploads;
  for (const auto& placement : constants) {
    const auto& constant = static_cast<const Constant&>(*placement);
    if (!constant.memory) continue;
    if (recipes.serves(*constant.recipe)) {
      recipes.write(*constant.recipe, constant.view, constant.address);
    } else {
      uploads.push_back(&constant);
    }
  }
  in_parallel(uploads.size(), [&](size_t i) { upload(*uploads[i], device, *shared.weights); });
  driver().synchronize_stream(nullptr);
}

std::vector<std::shared_ptr<Constant>> place_constants(Program& program, const WeightOrders& orders,
                                                       Shared& shared) {
  const auto order_of = [&](const Kernel& kernel) {
    return kernel.anchor ? orders.at(kernel.anchor_node) : Order::AsGiven;
  };
  for (size_t i = 0; i < program.kernels.size(); ++i) {
    const Kernel& kernel = program.kernels[i];
    const Order order = order_of(kernel);
    if (kernel.anchor != Op::Conv || order == Order::AsGiven ||
        is_static_constant(kernel.operands[1], program))
      continue;
    if (arrange_filters(program, i, axes_in(order, kernel),
                        order == Order::DepthLast ? weight_column_group : 1))
      ++i;
  }
  Layout layout(program, shared);
  for (Kernel& kernel : program.kernels) {
    if (order_of(kernel) != Order::AsGiven && is_static_constant(kernel.operands[1], program))
      layout.lay_out_weights(kernel, axes_in(order_of(kernel), kernel));
  }
  for (const Kernel& kernel : program.kernels) {
    for (const int buffer : kernel.buffers_read()) layout.keep_as_it_is(buffer);
  }
  layout.fill();
  for (Buffer& buffer : program.buffers) buffer.constant = nullptr;
  return std::move(layout.constants);
}

}  // namespace castiron::cuda
