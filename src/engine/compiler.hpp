// The way from a source graph to an executable, stage by stage.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "backend/backend.hpp"
#include "engine/options.hpp"
#include "import/importer.hpp"

namespace castiron {

enum class Stage : uint8_t { Imported, Optimised, Kernels };

// The model compiled under one set of guards.
struct Variant {
  Signature signature;
  Assumptions assumptions;
  std::vector<Type> outputs;
  std::unique_ptr<Executable> executable;
};

// Not thread-safe. It must outlive its variants.
class Compiler {
 public:
  Compiler(SourceGraph source, Options options);

  const SourceGraph& source() const { return source_; }
  Backend& backend() const { return *backend_; }

  // Nothing if there is no example and the model cannot be compiled without one.
  std::optional<Variant> compile(std::optional<CallExample> example);

  // Appends the usual variant at a stage to `listing`. If that fails, it appends what it could type, and
  // raises.
  void describe(Stage stage, std::string& listing);

 private:
  std::optional<Imported> import(std::optional<CallExample> example, GraphPtr* partial) const;
  GraphPtr lower(const Graph& imported) const;

  SourceGraph source_;
  Options options_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace castiron
