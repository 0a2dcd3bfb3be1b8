// The host side of fft.cuh.
#include <algorithm>

#include "backend/cuda/kernels/fourier/fft_params.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// Empty if the length has a larger prime factor, or none.
Extents radices_of(int64_t length) {
  Extents radices;
  for (const int64_t radix : {8, 4, 2, 3, 5, 7, 11, 13}) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  }
  return length == 1 ? radices : Extents();
}

int64_t block_rows_for(int64_t length) { return std::max<int64_t>(1024 / length, 1); }

int64_t shared_bytes_for(int64_t length) {
  const int64_t count = block_rows_for(length) * length;
  return (count + count / FftParams::run) * 8;
}

class FftStep : public Step {
 public:
  FftStep(const Kernel& kernel, const Setting& /*setting*/)
      : kernel_(kernel),
        length_(std::get<Shape>(kernel.attributes)[0].constant()),
        threads_(std::min<int64_t>(round_up(ceil_quotient(block_rows_for(length_) * length_, 8), 32), 512)),
        source_(text("#include \"backend/cuda/codegen/scalar.cuh\"\n#define RADICES {}\n"
                     "constexpr int length = {}, sign = {}, signal_parts = {}, spectrum_parts = {};\n"
                     "constexpr int block_rows = {}, threads = {};\n#include "
                     "\"backend/cuda/kernels/fourier/fft.cuh\"\n",
                     join(radices_of(length_), ", "), length_, std::get<Shape>(kernel.attributes)[1],
                     kernel.operands[0].shape.back(), kernel.result.shape.back(), block_rows_for(length_),
                     threads_)) {}

  std::vector<std::string> sources() const override { return {source_}; }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"rows", [this, &planner] { return plan(planner); }}};
  }

 private:
  Launch plan(const Planner& planner) const {
    const Extents result = evaluate(kernel_.result.shape, planner.binding);
    const int64_t rows = checked_product(std::span(result).first(result.size() - 2));
    const int64_t elements = kernel_.operands[0].shape.end()[-2].evaluate(planner.binding);
    const Grid grid{planner.kernels.function(source_), ceil_quotient(rows, block_rows_for(length_)), threads_,
                    shared_bytes_for(length_)};
    return {[=, this, bins = result.end()[-2]](const Frame& frame) {
      const FftParams params{.signal = frame.buffers[kernel_.operands[0].buffer],
                             .spectrum = frame.buffers[kernel_.result.buffer],
                             .rows = rows,
                             .elements = elements,
                             .bins = bins};
      grid.launch(frame, {&params});
    }};
  }

  const Kernel& kernel_;
  int64_t length_;
  int64_t threads_;
  std::string source_;
};

bool accepts(const Node& node, const DeviceModel& gpu) {
  if (node.op != Op::Fourier || node.type.dtype != DType::Float32) return false;
  const Dim& length = node.get<Shape>()[0];
  return length.is_constant() && !radices_of(length.constant()).empty() &&
         shared_bytes_for(length.constant()) < gpu.shared_bytes - 1024;
}

}  // namespace

const KernelProvider stockham_fft{.accepts = accepts, .make = make_step<FftStep>};

}  // namespace castiron::cuda
