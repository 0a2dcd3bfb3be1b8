#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/compiler.hpp"
#include "engine/runner_pool.hpp"

namespace castiron {

// A compiled model that serves every input shape. Any number of threads may use it at once.
class Engine {
  struct Compiled;

 public:
  // One call whose inputs have been matched to a variant, so that its output shapes are known.
  class Call {
   public:
    // Their dtypes and shapes, without data.
    const std::vector<Array>& outputs() const { return outputs_; }
    void prepare() const;
    void run(std::span<const Array> outputs, std::vector<double>* kernel_times = nullptr) const;
    std::vector<KernelSummary> kernels() const;

   private:
    friend class Engine;

    const Engine* engine_ = nullptr;
    std::shared_ptr<Compiled> compiled_;
    Binding binding_;
    std::vector<Array> inputs_;
    std::vector<Array> outputs_;
    uintptr_t stream_ = 0;
  };

  Engine(SourceGraph source, Options options);

  const std::vector<SourcePort>& inputs() const { return compiler_.source().inputs; }
  const std::vector<SourcePort>& outputs() const { return outputs_; }
  const Backend& backend() const { return compiler_.backend(); }

  // Checks the inputs, which are in the model's order, and compiles another variant if they need one.
  // Inputs without data serve for Call::prepare, unless their values decide a shape.
  Call bind(std::vector<Array> inputs, uintptr_t stream);
  // Waits for the calling thread's queued runs, and raises what went wrong in them.
  void synchronize();

  // Of the variant compiled last.
  std::vector<KernelSummary> kernels() const;
  int compilations() const;

 private:
  struct Compiled {
    explicit Compiled(Variant made) : variant(std::move(made)), runners(*variant.executable) {}
    Variant variant;
    RunnerPool runners;
  };
  using Variants = std::vector<std::shared_ptr<Compiled>>;

  std::shared_ptr<const Variants> variants() const;
  bool compile(std::optional<CallExample> example);
  bool match(CallExample example, Call& call) const;
  void check_input(const SourcePort& port, const Array& array) const;
  void check_device(const std::string& role, const std::string& name, const Array& array) const;

  Compiler compiler_;
  std::vector<SourcePort> outputs_;
  std::mutex compile_mutex_;
  mutable std::mutex variants_mutex_;
  std::shared_ptr<const Variants> variants_ = std::make_shared<Variants>();
  int compilations_ = 0;
};

}  // namespace castiron
