#include "backend/cuda/hopper_product.hpp"

#include <algorithm>
#include <array>

#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

using TileShape = HopperProduct::TileShape;

// As in device/product.cuh.
struct Problem {
  int rows, columns, steps, stages;
  int row_tiles, column_tiles, rows_first, backwards;
  int channels, window_width;
  int output[2], strides[2], padding[2], dilations[2];
};

constexpr int64_t most_stages = 12;
// Of a multiprocessor's 228 KB, leaving room for each block's static and reserved memory.
constexpr int64_t shared_memory = int64_t{228} * 1024;
constexpr int64_t block_overhead = 2560;

// Whether the sums leave the epilogue hardly any registers.
bool is_crowded(TileShape tile) { return tile.rows == 128 && (tile.columns == 128 || tile.columns == 256); }

int narrow(int64_t number) { return static_cast<int>(number); }

// wgmma names each of its accumulator registers, so it is written out for the tile's width.
std::string multiply_function(DType dtype, int columns) {
  const int count = columns / 2;
  std::vector<std::string> names;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    names.push_back(text("%{}", i));
    operands.push_back(text("\"+f\"(sums[{}])", i));
  }
  return text(
      "__forceinline__ void multiply(float (&sums)[{0}], u64 a, u64 b, int adds) {{\n"
      "  asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{1}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{2}k16.f32.{3}.{3} "
      "{{{4}}}, %{0}, %{5}, adds, 1, 1, 0, 0; }}\" : {6} : \"l\"(a), \"l\"(b), \"r\"(adds));\n}}\n",
      count, count + 2, columns, type_name(dtype), join(names), count + 1, join(operands));
}

// Drivers up to 13.1 set a bit that lets the copy engine fault past the end of a small tensor.
void mend_small_map(TensorMap& map, uint64_t bytes) {
  if (driver().version <= 13010 && bytes < 131072) map.words[1] &= ~(uint64_t{1} << 21);
}

TensorMap tiled_map(Address address, const std::vector<uint64_t>& sizes, const std::vector<uint64_t>& strides,
                    const std::vector<unsigned>& box) {
  const std::vector<unsigned> steps(sizes.size(), 1);
  TensorMap map{};
  driver().encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), address, sizes.data(),
                        strides.data(), box.data(), steps.data(), 0, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
  mend_small_map(map, sizes.back() * strides.back());
  return map;
}

// Row 8q + 2t + e of each group of 32 lands at 8t + 2q + e, which is where thread q of a quad finds it in
// wgmma's result.
TensorMap weights_map(Address address, uint64_t columns, uint64_t depth, unsigned tile_columns) {
  const uint64_t row = 2 * depth;
  return tiled_map(address, {depth, 2, 4, 4, (columns + 31) / 32}, {row, 8 * row, 2 * row, 32 * row},
                   {64, 2, 4, 4, tile_columns / 32});
}

int upper_corner(const Geometry& conv, int axis) {
  return narrow(conv.padding_after(axis) - (conv.size[axis] - 1) * conv.dilations[axis]);
}

bool fits_copy_engine(const Geometry& conv) {
  return std::ranges::all_of(std::array{0, 1}, [&](int axis) {
    return std::abs(conv.padding[axis]) < 128 && std::abs(upper_corner(conv, axis)) < 128 &&
           conv.strides[axis] <= 8 && (conv.size[axis] - 1) * conv.dilations[axis] < 256;
  });
}

}  // namespace

struct HopperProduct::Sizes {
  int64_t rows, columns, depth, steps;
  int64_t a_offset;
  bool has_residual, has_activation;
  uint64_t a_strides[3];  // in bytes: of rows, or of pixels, lines and images
  Geometry conv;

  TensorMap a_map(Address address, unsigned tile_rows) const {
    if (conv.batch == 0)
      return tiled_map(address, {static_cast<uint64_t>(depth), static_cast<uint64_t>(rows)}, {a_strides[0]},
                       {64, tile_rows});
    const Extents sizes = {conv.channels, conv.input[1], conv.input[0], conv.batch};
    const int lower[] = {narrow(-conv.padding[1]), narrow(-conv.padding[0])};
    const int upper[] = {upper_corner(conv, 1), upper_corner(conv, 0)};
    const unsigned strides[] = {1, static_cast<unsigned>(conv.strides[1]),
                                static_cast<unsigned>(conv.strides[0]), 1};
    TensorMap map{};
    driver().encode_im2col(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, address,
                           std::vector<uint64_t>(sizes.begin(), sizes.end()).data(), a_strides, lower, upper,
                           64, tile_rows, strides, 0, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    mend_small_map(map, a_strides[2] * conv.batch);
    return map;
  }
};

struct HopperProduct::Tiling {
  TileShape tile;
  int64_t split;  // blocks that share a tile's depth
  int64_t row_tiles, column_tiles, blocks, stages, shared_bytes;
  double cycles;

  Tiling(const Sizes& sizes, TileShape shape, int64_t parts, int64_t processors, int lanes)
      : tile(shape),
        split(parts),
        row_tiles(ceil_quotient(sizes.rows, shape.rows)),
        column_tiles(ceil_quotient(sizes.columns, shape.columns)) {
    const int64_t tiles = row_tiles * column_tiles;
    const int64_t steps = ceil_quotient(sizes.steps, split);
    const int64_t stage_bytes = int64_t{128} * (tile.rows + tile.columns);
    const int64_t inbox_bytes = split > 1 ? int64_t{4} * tile.rows * tile.columns : 0;
    cycles = estimate(sizes, processors, lanes);
    // Blocks share a multiprocessor where they fit, so that one's epilogue hides behind another's products,
    // or the next kernel's start behind this one. But blocks that start early go wherever there is room
    // first, so a long kernel with one for each multiprocessor must leave no room for two.
    constexpr double long_cycles = 5000;
    const bool is_alone = tile.columns > 128 || (tiles * split <= processors && cycles > long_cycles);
    const int64_t residents = is_alone                                                          ? 1
                              : tile.rows == 64 && tile.columns <= 64 && tiles > 2 * processors ? 3
                                                                                                : 2;
    const int64_t room =
        shared_memory / residents - block_overhead - inbox_bytes - (lanes == 1 ? 66 * tile.rows : 0);
    blocks = split > 1 ? tiles : std::min(tiles, residents * processors);
    stages = std::min({room / stage_bytes, most_stages, steps * ceil_quotient(tiles, blocks)});
    shared_bytes = std::max(stages * stage_bytes + inbox_bytes + 1024, is_alone ? shared_memory / 2 : 0);
  }

  // The rates are fitted to the timings that tuning logs for the models of bench/zoo.py on an H100.
  double estimate(const Sizes& sizes, int64_t processors, int lanes) const {
    const int64_t units = row_tiles * column_tiles * split;
    const int64_t usable = split > 2 ? processors - 3 * split : processors;  // clusters do not pack perfectly
    const double rounds = ceil_quotient(units, usable);
    const double area = tile.rows * tile.columns;
    const double bytes = 128 * (tile.rows + tile.columns);
    // A step waits for the tensor cores, for its own copies, or for L2 as a whole.
    const double step = std::max({area / 32, bytes / (sizes.conv.batch > 0 ? 58.6 : 63.6),
                                  bytes * std::min(units, processors) / (41.2 * processors)});
    const double multiplying = step * ceil_quotient(sizes.steps, split);
    const double per_element = 0.018 + (sizes.has_activation ? 0.091 : 0) + (lanes == 1 ? 0.062 : 0) +
                               (is_crowded(tile) ? 0.102 : 0) +
                               (!sizes.has_residual ? 0
                                : is_crowded(tile)  ? 0.155
                                                    : 0.038);
    const double finishing = area / split * per_element * 128 / tile.rows + 430;
    const bool overlaps = tile.columns <= 128 && rounds > 1;
    return (overlaps
                ? rounds * std::max(multiplying, 1.49 * finishing) + 0.22 * std::min(multiplying, finishing)
                : rounds * (multiplying + finishing)) +
           (split > 1 ? 880 + 156 * split + 0.2 * area : 0);
  }
};

bool HopperProduct::suits(const Kernel& kernel, const Setting& setting) {
  const View& a = kernel.operands[0];
  const View& b = kernel.operands[1];
  if (setting.architecture != 90 || !is_half(kernel.dtype) || !is_static_constant(b, setting.program))
    return false;
  const auto is_aligned = [](const Dim& size) { return size.divisor() % 8 == 0; };
  if (kernel.anchor == Op::Conv)
    return std::get<Window>(kernel.attributes).groups == 1 && is_aligned(a.shape[3]);
  return a.shape[0] == 1 && is_aligned(a.shape[2]) && is_aligned(a.strides[1]) && is_aligned(a.offset);
}

HopperProduct::HopperProduct(const Kernel& kernel, int position, const Setting& setting)
    : kernel_(kernel),
      position_(position),
      setting_(setting),
      epilogue_(kernel.loop, extent_of(kernel.loop.inner[0]).divisor() % 8 == 0 ? 8 : 1) {}

std::string HopperProduct::source(TileShape tile, bool wide_indices) const {
  return text(
      "{}{}constexpr int tile_rows = {}, tile_columns = {};\nconstexpr bool is_conv = {}, is_crowded = "
      "{};\n#include "
      "\"product.cuh\"\n",
      epilogue_.source(wide_indices), multiply_function(kernel_.dtype, tile.columns), tile.rows, tile.columns,
      kernel_.anchor == Op::Conv, is_crowded(tile));
}

// Those that are not mostly wider than the result, and have the registers for its epilogue.
std::vector<TileShape> HopperProduct::tile_shapes() const {
  std::vector<TileShape> shapes = {{64, 32},  {64, 64},   {64, 128},  {128, 32},
                                   {128, 64}, {128, 128}, {128, 192}, {128, 256}};
  const int64_t columns = kernel_.result.shape.back().constant();
  std::erase_if(shapes, [&](TileShape tile) {
    if (epilogue_.lanes() == 1 && is_crowded(tile)) return true;
    const bool is_wasteful =
        tile.columns > 128 ? round_up(columns, tile.columns) * 8 > columns * 9 : tile.columns >= 2 * columns;
    return tile.columns == 32 ? tile.rows == 128 && columns > 96 : is_wasteful;
  });
  return shapes;
}

std::vector<std::string> HopperProduct::sources() const {
  std::vector<std::string> all;
  for (const TileShape tile : tile_shapes()) all.push_back(source(tile, false));
  return all;
}

HopperProduct::Sizes HopperProduct::bind(const Binding& binding) const {
  const View& a = kernel_.operands[0];
  Sizes sizes{.rows = iteration_count(kernel_.loop.outer).evaluate(binding),
              .columns = kernel_.result.shape.back().constant(),
              .a_offset = byte_offset(a, kernel_.dtype, binding)};
  sizes.has_residual = std::ranges::count(kernel_.loop.code, Instruction::Kind::Load, &Instruction::kind) > 1;
  sizes.has_activation = std::ranges::any_of(kernel_.loop.code, [](const Instruction& instruction) {
    return info(instruction.function).kind == FunctionClass::Costly;
  });
  sizes.depth = product(kernel_.operands[1].shape).constant() / sizes.columns;
  if (kernel_.anchor == Op::MatMul) {
    sizes.steps = ceil_quotient(sizes.depth, 64);
    sizes.a_strides[0] = 2 * a.strides[1].evaluate(binding);
    return sizes;
  }
  Geometry& conv = sizes.conv = Geometry(kernel_, binding);
  sizes.a_strides[0] = 2 * conv.channels;
  sizes.a_strides[1] = sizes.a_strides[0] * conv.input[1];
  sizes.a_strides[2] = sizes.a_strides[1] * conv.input[0];
  // With no padding at the sides, a window's row is contiguous, so few channels can fill a step as one wide
  // pixel.
  if (conv.channels % 64 != 0 && conv.dilations[1] == 1 && conv.padding[1] == 0 &&
      conv.padding_after(1) <= 0) {
    conv.channels *= conv.size[1];
    conv.input[1] -= conv.size[1] - 1;
    conv.size[1] = 1;
  }
  sizes.steps = conv.size[0] * conv.size[1] * ceil_quotient(conv.channels, 64);
  return sizes;
}

std::vector<Candidate> HopperProduct::candidates(const Planner& planner) const {
  const Sizes sizes = bind(planner.binding);
  if (sizes.rows > INT32_MAX / 2 || (kernel_.anchor == Op::Conv && !fits_copy_engine(sizes.conv))) return {};
  std::vector<Tiling> tilings;
  for (const TileShape tile : tile_shapes()) {
    for (int64_t split = 1; split <= (tile.rows == 64 ? 8 : 1) && split <= sizes.steps; split *= 2) {
      const Tiling tiling(sizes, tile, split, setting_.multiprocessors, epilogue_.lanes());
      if (split == 1 || tiling.blocks * split <= 2L * setting_.multiprocessors) tilings.push_back(tiling);
    }
  }
  std::ranges::stable_sort(tilings, {}, &Tiling::cycles);
  std::vector<Candidate> all;
  for (const Tiling& tiling : tilings) {
    all.push_back({text("{}x{}/{}", tiling.tile.rows, tiling.tile.columns, tiling.split),
                   [this, &planner, sizes, tiling] { return plan(planner, sizes, tiling); }});
  }
  return all;
}

Launch HopperProduct::plan(const Planner& planner, const Sizes& sizes, const Tiling& tiling) const {
  const Geometry& conv = sizes.conv;
  // Neighbouring blocks share a tile of the larger operand, so that it is read from memory once.
  const Problem problem{narrow(sizes.rows),
                        narrow(sizes.columns),
                        narrow(sizes.steps),
                        narrow(tiling.stages),
                        narrow(tiling.row_tiles),
                        narrow(tiling.column_tiles),
                        sizes.rows < sizes.columns ? 1 : 0,
                        (position_ + 1) % 2,
                        narrow(conv.channels),
                        narrow(conv.size[1]),
                        {narrow(conv.output[1]), narrow(conv.output[0])},
                        {narrow(conv.strides[1]), narrow(conv.strides[0])},
                        {narrow(conv.padding[1]), narrow(conv.padding[0])},
                        {narrow(conv.dilations[1]), narrow(conv.dilations[0])}};
  const TileShape tile = tiling.tile;
  const Grid grid{planner.kernels.function(source(tile, planner.wide_indices)), tiling.blocks,
                  2 * tile.rows + 32, tiling.shared_bytes, tiling.split};
  return {[=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
    const TensorMap a = sizes.a_map(frame.buffers[kernel_.operands[0].buffer] + sizes.a_offset, tile.rows);
    const TensorMap b =
        weights_map(frame.buffers[kernel_.operands[1].buffer], sizes.columns, sizes.depth, tile.columns);
    epilogue_.layout().fill_addresses(words, frame);
    grid.launch(setting_.architecture, frame.stream, {&a, &b, &problem, words.data()});
  }};
}

}  // namespace castiron::cuda
