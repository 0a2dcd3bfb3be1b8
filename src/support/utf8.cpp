#include "support/utf8.hpp"

#include <bit>
#include <cstdint>

#include "support/text.hpp"

namespace castiron {
namespace {

// The length of the character at the start of `bytes`; 0 if there is no valid one.
size_t character_length(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const uint32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
  return code >= least && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
}

}  // namespace

std::string as_utf8(std::string_view bytes) {
  std::string valid;
  while (!bytes.empty()) {
    const size_t length = character_length(bytes);
    valid +=
        length > 0 ? std::string(bytes.substr(0, length)) : text("\\x{:02x}", static_cast<uint8_t>(bytes[0]));
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return valid;
}

}  // namespace castiron
