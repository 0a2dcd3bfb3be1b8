#include "backend/cuda/kernels/hopper/hopper.hpp"

#include <algorithm>
#include <array>

#include "backend/cuda/codegen/code_writer.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

// Drivers up to 13.1 set a bit that lets TMA fault past the end of a small tensor.
void mend_small_map(TensorMap& map, const MappedTensor& tensor) {
  uint64_t bytes = 2 * tensor.sizes[0];
  for (size_t axis = 1; axis < tensor.sizes.size(); ++axis)
    bytes += (tensor.sizes[axis] - 1) * tensor.strides[axis - 1];
  if (driver().version <= 13010 && bytes < 131072) map.words[1] &= ~(uint64_t{1} << 21);
}

int data_type(const MappedTensor& tensor) {
  return tensor.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

template <class Size>
std::array<Size, 5> in_elements(const MappedTensor& tensor, std::span<const Size> sizes) {
  std::array<Size, 5> result{};
  std::ranges::copy(sizes, result.begin());
  if (tensor.rounds_to_tf32) result[0] /= 2;
  return result;
}

}  // namespace

TensorMap tiled_map(const MappedTensor& tensor, std::span<const unsigned> box) {
  const unsigned steps[] = {1, 1, 1, 1, 1};
  TensorMap map{};
  driver().encode_tiled(&map, data_type(tensor), tensor.sizes.size(), tensor.address,
                        in_elements(tensor, tensor.sizes).data(), tensor.strides.data(),
                        in_elements(tensor, box).data(), steps, 0, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
  mend_small_map(map, tensor);
  return map;
}

TensorMap window_map(const MappedTensor& tensor, std::span<const int> lower, std::span<const int> upper,
                     std::span<const unsigned> steps, unsigned pixels) {
  TensorMap map{};
  driver().encode_im2col(&map, data_type(tensor), tensor.sizes.size(), tensor.address,
                         in_elements(tensor, tensor.sizes).data(), tensor.strides.data(), lower.data(),
                         upper.data(), tensor.rounds_to_tf32 ? 32 : 64, pixels, steps.data(), 0,
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
  mend_small_map(map, tensor);
  return map;
}

// wgmma names each of its accumulator registers, so it is written out for each width.
std::string wgmma_function(const char* name, OperandTypes types, int64_t columns, LeftOperand left) {
  const int64_t count = columns / 2;
  const bool is_whole = is_integer(types.a);
  const auto name_of = [](DType dtype) {
    return is_half(dtype)            ? type_name(dtype)
           : dtype == DType::Float32 ? "tf32"
           : dtype == DType::Int8    ? "s8"
           : dtype == DType::UInt8   ? "u8"
                                     : "e4m3";
  };
  std::string registers;
  std::string operands;
  for (int64_t i = 0; i < count; ++i) {
    const std::string number = std::to_string(i);
    registers.append(i == 0 ? "%" : ", %").append(number);
    operands.append(i == 0 ? "" : ", ")
        .append(is_whole ? "\"+r\"(sums[" : "\"+f\"(sums[")
        .append(number)
        .append("])");
  }
  const bool is_shared = left == LeftOperand::Shared;
  const std::string a = is_shared
                            ? text("%{}", count + 2)
                            : text("{{%{}, %{}, %{}, %{}}}", count + 2, count + 3, count + 4, count + 5);
  // The operands' signs, then whether they are transposed.
  const char* const flags = is_whole            ? ""
                            : !is_half(types.a) ? ", 1, 1"
                            : is_shared         ? ", 1, 1, 0, 0"
                                                : ", 1, 1, 1";
  const std::string form = text("m64n{}k{}.{}.{}.{}", columns, 32 / byte_width(types.a),
                                is_whole ? "s32" : "f32", name_of(types.a), name_of(types.b));
  return text(
      "__forceinline__ void {0}({5} (&sums)[{1}], {2} a, u64 b, int adds) {{\n"
      "  asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{3}, 0; "
      "wgmma.mma_async.sync.aligned.{4} {{{6}}}, {7}, %{1}, adds{8}; }}\"\n"
      "    : {9} : \"l\"(b), \"r\"(adds), {10});\n}}\n",
      name, count, is_shared ? "u64" : "const u32*", count + 1, form, is_whole ? "int" : "float", registers,
      a, flags, operands, is_shared ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))");
}

}  // namespace castiron::cuda
