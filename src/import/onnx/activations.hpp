#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "ir/graph.hpp"

namespace castiron::onnx {

// An activation that another op names, in any case. `parameter` is asked for each that it has, by position.
std::function<Value(Value)> activation_named(std::string_view name,
                                             const std::function<std::optional<double>(size_t)>& parameter);

}  // namespace castiron::onnx
