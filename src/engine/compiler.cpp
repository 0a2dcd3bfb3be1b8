#include "engine/compiler.hpp"

#include <chrono>

#include "backend/cpu/cpu.hpp"
#include "backend/cuda/cuda.hpp"
#include "backend/reference/reference.hpp"
#include "ir/printer.hpp"
#include "passes/passes.hpp"
#include "passes/pipeline.hpp"
#include "passes/rewrite.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/thread_pool.hpp"

namespace castiron {
namespace {

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (options.device == Options::Device::Cpu) return make_cpu_backend(options.threads);
  if (options.device == Options::Device::Reference) return make_reference_backend();
  return make_cuda_backend({options.ordinal, options.architecture, options.precision != Precision::Exact,
                            options.tune, options.cache_dir});
}

// Logs how long a stage takes, and names it in any error.
template <class Work>
auto in_stage(std::string_view stage, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  try {
    auto result = work();
    log_message(LogLevel::Info, "{} took {:.3f} s", stage,
                std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return result;
  } catch (Error& error) {
    if (error.fault() != Fault::Input) error.add_context(stage);
    throw;
  }
}

}  // namespace

Compiler::Compiler(SourceGraph source, Options options)
    : source_(std::move(source)), options_(std::move(options)) {
  if (options_.threads == 0) options_.threads = available_cores();
  apply_options(source_, options_);
  backend_ = make_backend(options_);
}

std::optional<Imported> Compiler::import(std::optional<CallExample> example, GraphPtr* partial) const {
  return in_stage("importing the model", [&] {
    if (partial == nullptr) check_support(source_);
    return import_graph(source_, example, partial);
  });
}

GraphPtr Compiler::lower(const Graph& imported) const {
  return in_stage("optimising the graph", [&] {
    if (!backend_->wants_optimised()) return decompose_for(imported, *backend_);
    PassOptions passes{std::nullopt, options_.keep_fp32};
    if (options_.precision >= Precision::Fp16)
      passes.half = options_.precision == Precision::Fp16 ? DType::Float16 : DType::BFloat16;
    return optimise(imported, *backend_, *make_cpu_evaluator(options_.threads), passes);
  });
}

std::optional<Variant> Compiler::compile(std::optional<CallExample> example) {
  std::optional<Imported> imported = import(example, nullptr);
  if (!imported) return std::nullopt;
  const GraphPtr graph = lower(*imported->graph);
  if (logs(LogLevel::Graph)) write_log(LogLevel::Graph, to_string(*graph));
  Variant variant{std::move(imported->signature), graph->assumptions(), {}, in_stage("building kernels", [&] {
                    return backend_->compile(*graph);
                  })};
  for (const NamedValue& output : graph->outputs()) variant.outputs.push_back(output.value->type);
  for (const auto& file : source_.files) file->release_pages();
  return variant;
}

void Compiler::describe(Stage stage, std::string& listing) {
  GraphPtr partial;
  std::optional<Imported> imported;
  try {
    imported = import(std::nullopt, &partial);
  } catch (const Error&) {
    if (partial) listing += to_string(*partial);
    check_support(source_);
    throw;
  }
  if (!imported) {
    fail(Fault::Input,
         "this model's graph depends on the sizes or values of its inputs. Pin their shapes to see it.");
  }
  if (stage == Stage::Imported) {
    listing += to_string(*remove_dead_code(*imported->graph));
    return;
  }
  const GraphPtr graph = lower(*imported->graph);
  listing += stage == Stage::Optimised ? to_string(*graph) : backend_->compile(*graph)->listing();
}

}  // namespace castiron
