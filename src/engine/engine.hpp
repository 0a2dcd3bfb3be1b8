#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/compiler.hpp"
#include "engine/overlap_check.hpp"
#include "engine/variant_store.hpp"

namespace castiron {

// The inputs or outputs of a call: their tensors, end to end, and how those are grouped.
struct Arguments {
  static constexpr int64_t tensor = -1;
  static constexpr int64_t nothing = -2;  // an empty optional

  std::vector<Array> arrays;
  // For each input or output, one of the above or the length of a sequence. Empty if all are tensors.
  std::vector<int64_t> layout;
  // Among the outputs that a call asks for, those that may be given the memory of an input, if
  // Engine::can_update_in_place agrees.
  std::vector<Tie> in_place;
};

// As in "[batch, 3, ?]".
std::string declared_shape(const std::vector<AxisSpec>& axes);

// A compiled model that serves every input shape. Any number of threads may use it at once, each through a
// Context.
class Engine {
 public:
  // One call whose output shapes are known. If those depend on data, it has already done its work.
  class Call {
   public:
    // Their dtypes and shapes, without data.
    const Arguments& outputs() const { return outputs_; }
    std::vector<KernelSummary> kernels() const;

   private:
    friend class Context;
    friend class Engine;

    // `runners` are those of its variant, if it is one stage.
    void run(std::span<const Array> outputs, std::vector<KernelTime>* kernel_times, RunnerPool* runners,
             const PendingRunsPtr& pending) const;
    // Whether it is repeatable, and these inputs have the same dtypes and shapes, and the values that it
    // read.
    bool serves(const Arguments& given) const;
    // If so, it takes them without allocating.
    bool rebind(const Arguments& given, uintptr_t stream);
    void note_values_read();
    void check_buffers(std::span<const Array> outputs) const;

    Engine* engine_ = nullptr;
    uintptr_t stream_ = 0;
    std::vector<Array> inputs_;
    Match first_;
    Arguments outputs_;
    mutable OverlapCheck overlap_;
    // Whether it is one stage, and only its inputs' dtypes and shapes went into binding it, and these values
    // of inputs on the host.
    bool is_repeatable_ = false;
    std::vector<std::pair<size_t, Tensor>> values_read_;
    // If it runs in stages.
    Data results_;
    std::vector<VariantPtr> stages_;
  };

  Engine(Model model, Options options);

  const SourceGraph& source() const { return compiler_.source(); }
  const Notes& notes() const { return compiler_.notes(); }
  const std::vector<SourcePort>& inputs() const { return source().inputs; }
  const std::vector<SourcePort>& outputs() const { return outputs_; }
  // As state_ties gives them. To a Context they are inputs and outputs like any other; a Session keeps them,
  // and has only the rest.
  const std::vector<Tie>& states() const { return states_; }
  const std::vector<SourcePort>& fed_inputs() const { return fed_inputs_; }
  const std::vector<SourcePort>& returned_outputs() const { return returned_outputs_; }
  // Where a session keeps them: on the host if there is no GPU at hand.
  int state_device() const {
    return compiler_.options().architecture == 0 ? backend().device() : Array::host;
  }
  // Whether kernels use this memory itself, and not a copy.
  bool can_update_in_place(const Array& array) const;
  Backend& backend() const { return compiler_.backend(); }
  // Reading their values, as saving does, needs its gate.
  WeightStore& weights() const { return compiler_.weights(); }

  // Whether a call of such inputs has more than one stage, so that binding it needs their data.
  bool runs_in_stages(const Arguments& inputs);

  // Of the variant compiled last for each stage.
  std::vector<KernelSummary> kernels() const;
  // The source ops that are computed on the host, although the engine is on a GPU.
  std::vector<std::string> host_ops() const;
  // As castiron::doubt_about_rows, for the usual call.
  std::optional<std::string> doubt_about_rows() const;
  // The inputs that every variant so far can update in place.
  std::vector<std::string> updates_in_place() const;
  int compilations() const { return store_.compilations(); }
  // Compiles what the usual call needs, once the weight store has retired the variants.
  void compile_again() { store_.compile_ahead(); }

 private:
  friend class Context;

  // Checks the inputs, which are in the model's order, and compiles other variants if they need them.
  Call bind(Arguments inputs, uintptr_t stream, const PendingRunsPtr& pending);
  void prepare(const Arguments& inputs, const PendingRunsPtr& pending);

  void compile_ahead();
  void separate_states();
  Data accept(const Arguments& inputs) const;
  DatumPtr accept_tensor(size_t position, const Array& array) const;
  void check_device(std::string_view role, const std::string& name, const Array& array) const;

  Compiler compiler_;
  VariantStore store_;
  std::vector<std::shared_ptr<const ShapeSpec>> specs_;  // of the inputs
  std::vector<SourcePort> outputs_;
  std::vector<Tie> states_;
  std::vector<SourcePort> fed_inputs_;
  std::vector<SourcePort> returned_outputs_;
};

}  // namespace castiron
