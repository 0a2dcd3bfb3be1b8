// The host side of device/scan.cuh, sort.cuh and scatter.cuh.
#include <algorithm>

#include "backend/cuda/code_writer.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

std::string sort_source(DType keys) {
  return text("#include \"scalar.cuh\"\nusing Key = {};\n#include \"sort.cuh\"\n", type_name(keys));
}

// The launches that sort [rows, length] keys, and keep the first `count` positions of each row.
class Sorter {
 public:
  Sorter(const Planner& planner, DType keys, const Extents& shape, int64_t count)
      : length_(shape[1]),
        count_(count),
        entry_bytes_(length_ > longest_tile ? 16 * checked_product(shape) : 0),
        grid_{planner.kernels.function(sort_source(keys)), shape[0] * ceil_quotient(length_, longest_tile),
              std::min(round_up(length_, 32), longest_tile)} {}

  int64_t workspace_bytes() const { return 2 * entry_bytes_; }

  void enqueue(Address keys, Address positions, Address workspace, int architecture, Handle stream) const {
    struct {
      Address keys, from, to, positions;
      int64_t length, count, run;
    } problem{keys, workspace + entry_bytes_, workspace, positions, length_, count_, 0};
    for (int64_t sorted = longest_tile; problem.run < length_; sorted *= 2) {
      if (sorted >= length_) problem.to = 0;
      grid_.launch(architecture, stream, {&problem});
      std::swap(problem.from, problem.to);
      problem.run = sorted;
    }
  }

 private:
  static constexpr int64_t longest_tile = 1024;

  int64_t length_;
  int64_t count_;
  int64_t entry_bytes_;
  Grid grid_;
};

class OrderedStep : public Step {
 public:
  OrderedStep(const Kernel& kernel, const Setting& setting) : kernel_(kernel), setting_(setting) {}

  std::vector<std::string> sources() const override {
    if (kernel_.anchor == Op::Scatter) return {combining_source(), sort_source(DType::Int64)};
    return {kernel_.anchor == Op::Sort ? sort_source(kernel_.operand_dtype) : combining_source()};
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{to_string(*kernel_.anchor), [this, &planner] {
               const Extents shape = evaluate(kernel_.operands.back().shape, planner.binding);
               return kernel_.anchor == Op::Scan   ? plan_scan(planner, shape)
                      : kernel_.anchor == Op::Sort ? plan_sort(planner, shape)
                                                   : plan_scatter(planner, shape);
             }}};
  }

 private:
  std::string combining_source() const {
    const auto* function = std::get_if<Function>(&kernel_.attributes);
    return text(
        "#include \"scalar.cuh\"\nusing T = Stored<{}>;\n"
        "template <class Total>\nTotal combine(Total a, Total b) {{ return {}; }}\n#include \"{}.cuh\"\n",
        type_name(kernel_.dtype), function != nullptr ? text("op::{}(a, b)", *function) : "b",
        *kernel_.anchor);
  }

  Address operand(const Frame& frame, int position) const {
    return frame.buffers[kernel_.operands[position].buffer];
  }
  Address result(const Frame& frame) const { return frame.buffers[kernel_.result.buffer]; }

  Launch plan_scan(const Planner& planner, const Extents& shape) const {
    const int64_t lines = shape[0] * shape[2];
    const bool by_block = shape[1] > 64 && lines < 8 * shape[1];
    const Grid grid{planner.kernels.function(combining_source()),
                    by_block ? lines : ceil_quotient(lines, 128), by_block ? 1024 : 128};
    return {[=, this](const Frame& frame) {
      const struct {
        Address x, result;
        int64_t lines, length, inner, by_block;
      } problem{operand(frame, 0), result(frame), lines, shape[1], shape[2], by_block ? 1 : 0};
      grid.launch(setting_.architecture, frame.stream, {&problem});
    }};
  }

  Launch plan_sort(const Planner& planner, const Extents& shape) const {
    const Sorter sorter(planner, kernel_.operand_dtype, shape,
                        kernel_.result.shape[1].evaluate(planner.binding));
    return {[=, this](const Frame& frame) {
              sorter.enqueue(operand(frame, 0), result(frame), frame.workspace(), setting_.architecture,
                             frame.stream);
            },
            sorter.workspace_bytes()};
  }

  Launch plan_scatter(const Planner& planner, const Extents& shape) const {
    const int64_t updates = shape[0];
    const int64_t width = shape[1];
    const int64_t rows = kernel_.result.shape[0].evaluate(planner.binding);
    const Sorter sorter(planner, DType::Int64, {1, updates}, updates);
    const Handle function = planner.kernels.function(combining_source());
    const Grid copy{function, ceil_quotient(rows * width, 256), 256};
    const Grid update{function, ceil_quotient(updates * width, 256), 256};
    return {[=, this](const Frame& frame) {
              struct {
                Address data, rows, order, updates, result;
                int64_t row_count, update_count, width;
              } problem{operand(frame, 0),
                        operand(frame, 1),
                        frame.workspace() + sorter.workspace_bytes(),
                        operand(frame, 2),
                        result(frame),
                        rows,
                        updates,
                        width};
              sorter.enqueue(problem.rows, problem.order, frame.workspace(), setting_.architecture,
                             frame.stream);
              copy.launch(setting_.architecture, frame.stream, {&problem});
              problem.data = 0;
              update.launch(setting_.architecture, frame.stream, {&problem});
            },
            sorter.workspace_bytes() + 8 * updates};
  }

  const Kernel& kernel_;
  const Setting& setting_;
};

}  // namespace

std::unique_ptr<Step> make_ordered_step(const Kernel& kernel, const Setting& setting) {
  return std::make_unique<OrderedStep>(kernel, setting);
}

}  // namespace castiron::cuda
