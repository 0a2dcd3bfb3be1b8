#pragma once

#include <optional>

#include "import/signature.hpp"
#include "import/source_graph.hpp"
#include "ir/graph.hpp"

namespace castiron {

struct Imported {
  Signature signature;
  GraphPtr graph;
};

// Drops the nodes that no output needs.
void prune(SourceGraph& source);

// Raises one UnsupportedError that lists every op that would be refused.
void check_support(const SourceGraph& source);

// Builds one variant: for `example` if there is one, else for the usual call. Gives nothing if it needs an
// example and has none. On an error, `partial` receives what was built until then.
std::optional<Imported> import_graph(const SourceGraph& source, std::optional<CallExample> example,
                                     GraphPtr* partial = nullptr);

}  // namespace castiron
