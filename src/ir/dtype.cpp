#include "ir/dtype.hpp"

#include <array>
#include <string_view>
#include <vector>

#include "support/text.hpp"

namespace castiron {
namespace {

struct Row {
  std::string_view name;
  int bits;
};

constexpr std::array<Row, dtype_count + 1> table = {{
    {"bool", 8},
    {"int8", 8},
    {"int16", 16},
    {"int32", 32},
    {"int64", 64},
    {"uint8", 8},
    {"uint16", 16},
    {"uint32", 32},
    {"uint64", 64},
    {"float16", 16},
    {"bfloat16", 16},
    {"float32", 32},
    {"float64", 64},
    {"float8_e4m3fn", 8},
    {"float8_e4m3fnuz", 8},
    {"float8_e5m2", 8},
    {"float8_e5m2fnuz", 8},
    {"float8_e8m0fnu", 8},
    {"float6_e2m3fn", 6},
    {"float6_e3m2fn", 6},
    {"float4_e2m1fn", 4},
    {"int4", 4},
    {"uint4", 4},
    {"int2", 2},
    {"uint2", 2},
    {"sequence or empty optional", 8},
}};

}  // namespace

std::string to_string(DType dtype) { return std::string(table[static_cast<int>(dtype)].name); }

int bit_width(DType dtype) { return table[static_cast<int>(dtype)].bits; }

std::string to_string(DTypeSet set) {
  std::vector<DType> members;
  for (int code = 0; code < dtype_count; ++code) {
    if (set.contains(static_cast<DType>(code))) members.push_back(static_cast<DType>(code));
  }
  return join(members);
}

}  // namespace castiron
