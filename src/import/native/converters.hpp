// Our own dialect, "castiron", which the public builders write. Engine files hold it, so its ops never change
// their meaning.
//
// Nothing is promoted. A size is an input, an integer scalar; a list of sizes is that many inputs. A dtype is
// an attribute named "like", which holds an empty tensor. Axes may count from the end.
#pragma once

#include "import/converter.hpp"

namespace castiron::native {

inline constexpr const char* dialect = "castiron";

void add_array_ops(Registry& registry);
void add_layers(Registry& registry);

inline void add_converters(Registry& registry) {
  add_array_ops(registry);
  add_layers(registry);
}

// The sizes that the inputs from `first` on hold.
Shape sizes_from(const Call& call, size_t first);
// The attribute "axis" or "axes", of the first input.
int axis_of(const Call& call);
Axes axes_of(const Call& call);
// The attribute "function": add, multiply, minimum or maximum.
Function combining_function(const Call& call);

}  // namespace castiron::native
