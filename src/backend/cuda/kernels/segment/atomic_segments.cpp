// The host side of atomic_segments.cuh.
#include <algorithm>

#include "backend/cuda/codegen/code_writer.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/segment/operands.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

std::string source_of(const Kernel& kernel) {
  const Function function = std::get<SegmentAttributes>(kernel.attributes).function;
  return text(
      "#include \"backend/cuda/codegen/scalar.cuh\"\nusing T = {};\nconstexpr T neutral = {};\nvoid "
      "combine_at(T* to, T term) {{ {}; "
      "}}\n"
      "#include \"backend/cuda/kernels/segment/atomic_segments.cuh\"\n",
      type_name(kernel.dtype), literal(identity(function, kernel.dtype)),
      function == Function::Add ? "atomicAdd(reinterpret_cast<Unsigned<T, T>*>(to), Unsigned<T, T>(term))"
      : function == Function::Minimum ? "atomicMin(to, term)"
                                      : "atomicMax(to, term)");
}

class AtomicSegmentsStep : public Step {
 public:
  AtomicSegmentsStep(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel), most_blocks_(8L * setting.gpu.multiprocessors) {}

  std::vector<std::string> sources() const override { return {source_of(kernel_)}; }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"atomics", [this, &planner] { return plan(planner); }}};
  }

 private:
  Launch plan(const Planner& planner) const {
    const HostSegmentOperands sizes = segment_sizes(kernel_, planner.binding);
    const Handle function = planner.kernels.function(source_of(kernel_));
    const int64_t results = sizes.segment_count * sizes.width;
    const int64_t blocks = ceil_quotient(sizes.term_count * sizes.width, segment_threads);
    const int own_results = results <= 2048 && blocks >= 4 * results ? static_cast<int>(results) : 0;
    const Grid start{function, ceil_quotient(results, segment_threads), segment_threads};
    const Grid rest{function, own_results > 0 ? std::min(blocks / 4, most_blocks_) : blocks, segment_threads,
                    own_results * byte_width(kernel_.dtype)};
    return {[=, this](const Frame& frame) {
      const HostSegmentOperands operands = with_addresses(sizes, kernel_, frame);
      for (const int is_starting : {1, 0})
        (is_starting == 1 ? start : rest).launch(frame, {&operands, &is_starting, &own_results});
    }};
  }

  const Kernel& kernel_;
  int64_t most_blocks_;  // that have results of their own
};

bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  return node.op == Op::SegmentReduce && node.inputs.size() < 5 &&
         (node.type.dtype == DType::Int32 || node.type.dtype == DType::Int64) &&
         node.get<SegmentAttributes>().function != Function::Multiply;
}

}  // namespace

const KernelProvider atomic_segments{.accepts = accepts, .make = make_step<AtomicSegmentsStep>};

}  // namespace castiron::cuda
