#pragma once

#include <string>
#include <string_view>

namespace castiron {

// The bytes, with each one that is not part of valid UTF-8 written as \xNN.
std::string as_utf8(std::string_view bytes);

}  // namespace castiron
