#include "backend/cuda/plain_product.hpp"

#include <algorithm>

#include "backend/cuda/epilogue_code.hpp"
#include "backend/cuda/hopper.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// As in device/plain_product.cuh.
struct Problem {
  Address a, b;
  int64_t a_stride;
  int rows, columns, depth;
  int channels, window_width;
  int input[2], output[2], strides[2], padding[2], dilations[2];
};

constexpr int64_t step_depth = 16;
constexpr int64_t stages = 4;

struct Tile {
  int64_t rows, columns, thread_rows, thread_groups, residents;
  double efficiency;  // the share of a multiprocessor's multiply-adds that it reaches, measured on an H100

  int64_t threads() const { return rows * columns / (4 * thread_rows * thread_groups); }
  int64_t shared_bytes() const {
    return 4 * std::max(step_depth * (2 * (rows + 4) + stages * columns), rows * (columns + 4));
  }
};

constexpr Tile all_tiles[] = {{128, 96, 8, 3, 2, 0.7},
                              {128, 64, 8, 2, 3, 0.7},
                              {64, 64, 4, 2, 4, 0.65},
                              {128, 32, 4, 2, 4, 0.65},
                              {32, 64, 4, 1, 4, 0.58}};

struct Tiling {
  Tile tile;
  int64_t split;
  int64_t tiles;
  double cycles;

  Tiling(const Tile& shape, int64_t parts, const Problem& problem, int64_t processors)
      : tile(shape),
        split(parts),
        tiles(ceil_quotient(problem.rows, shape.rows) * ceil_quotient(problem.columns, shape.columns)) {
    const int64_t usable = split > 2 ? processors - 3 * split / 2 : processors;  // clusters pack imperfectly
    const auto load = static_cast<double>(ceil_quotient(tiles * split, usable));
    const auto area = static_cast<double>(tile.rows * tile.columns);
    const auto depth = static_cast<double>(round_up(ceil_quotient(problem.depth, split), step_depth));
    // A block that is alone leaves its multiprocessor idle whenever it waits.
    cycles = (load + 0.45) * area * ((depth + 19) / 128 / tile.efficiency + (split > 1 ? 0.2 : 0)) +
             (split > 1 ? 235 + 129 * static_cast<double>(split) : 0);
  }
};

class PlainProduct : public Step {
 public:
  PlainProduct(const Kernel& kernel, int position, const Setting& setting)
      : kernel_(kernel),
        position_(position),
        setting_(setting),
        columns_(kernel.result.shape.back().constant()),
        epilogue_(kernel.loop, columns_ % 4 == 0 ? 4 : 1) {
    for (const Tile& tile : all_tiles) {
      const bool is_wasteful = round_up(columns_, tile.columns) * 50 > round_up(columns_, 32) * 51;
      if (tile.columns == 32 ? columns_ % 64 != 0 && columns_ < 192 : tile.columns == 64 || !is_wasteful)
        tiles_.push_back(tile);
    }
  }

  std::vector<std::string> sources() const override {
    std::vector<std::string> all;
    for (const Tile& tile : tiles_) all.push_back(source(tile, false));
    return all;
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const Problem problem = bind(planner.binding);
    std::vector<Tiling> tilings;
    for (const Tile& tile : tiles_) {
      for (const int64_t split : {1, 2, 3, 4, 6, 8}) {
        const Tiling tiling(tile, split, problem, setting_.multiprocessors);
        if (split > 1 &&
            (problem.depth < 2 * step_depth * split || tiling.tiles * split > 8L * setting_.multiprocessors))
          break;
        tilings.push_back(tiling);
      }
    }
    std::ranges::stable_sort(tilings, {}, &Tiling::cycles);
    std::vector<Candidate> all;
    for (const Tiling& tiling : tilings) {
      all.push_back({text("{}x{}/{}", tiling.tile.rows, tiling.tile.columns, tiling.split),
                     [this, &planner, problem, tiling] { return plan(planner, problem, tiling); }});
      if (!setting_.options.tune) break;
    }
    return all;
  }

 private:
  std::string source(const Tile& tile, bool wide_indices) const {
    const View& a = kernel_.operands[0];
    const bool is_conv = kernel_.anchor == Op::Conv;
    const auto is_aligned = [](const Dim& size) { return size.divisor() % 4 == 0; };
    const bool has_aligned_rows =
        is_aligned(a.shape.back()) && (is_conv || (is_aligned(a.strides[1]) && is_aligned(a.offset)));
    return text(
        "constexpr int tile_rows = {}, tile_columns = {}, thread_rows = {}, thread_groups = {}, residents = "
        "{};\n"
        "constexpr int a_width = {}, b_width = {};\nconstexpr bool is_conv = {};\n{}#include "
        "\"plain_product.cuh\"\n",
        tile.rows, tile.columns, tile.thread_rows, tile.thread_groups, tile.residents,
        has_aligned_rows ? 4 : 1, epilogue_.lanes(), is_conv, epilogue_.source(wide_indices));
  }

  // The address of `a` is left as its offset.
  Problem bind(const Binding& binding) const {
    const auto narrow = [&](int64_t size) {
      if (size > INT32_MAX / 2) {
        fail(Fault::Device,
             "the {} of node {} has a size of {}, more than the GPU's kernel takes. Try a smaller batch.",
             kernel_.kind(), quote(kernel_.origins.at(0)), size);
      }
      return static_cast<int>(size);
    };
    const View& a = kernel_.operands[0];
    Problem problem{.a = static_cast<Address>(byte_offset(a, kernel_.dtype, binding)),
                    .a_stride = a.strides[1].evaluate(binding),
                    .rows = narrow(iteration_count(kernel_.loop.outer).evaluate(binding)),
                    .columns = narrow(columns_),
                    .depth = narrow(product(kernel_.operands[1].shape).constant() / columns_)};
    if (kernel_.anchor != Op::Conv) return problem;
    const Geometry conv(kernel_, binding);
    problem.channels = narrow(conv.channels);
    problem.window_width = narrow(conv.size[1]);
    for (int axis = 0; axis < 2; ++axis) {
      problem.input[axis] = narrow(conv.input[axis]);
      problem.output[axis] = narrow(conv.output[axis]);
      problem.strides[axis] = narrow(conv.strides[axis]);
      problem.padding[axis] = narrow(conv.padding[axis]);
      problem.dilations[axis] = narrow(conv.dilations[axis]);
    }
    return problem;
  }

  Launch plan(const Planner& planner, const Problem& problem, const Tiling& tiling) const {
    const int64_t load =
        ceil_quotient(tiling.tiles * tiling.split, usable_processors(setting_.multiprocessors, tiling.split));
    const int64_t claimed = load < tiling.tile.residents ? bytes_to_limit(load) : 0;
    const Grid grid{planner.kernels.function(source(tiling.tile, planner.wide_indices)), tiling.tiles,
                    tiling.tile.threads(), std::max(tiling.tile.shared_bytes(), claimed), tiling.split};
    return {
        [=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
          Problem placed = problem;
          placed.a += frame.buffers[kernel_.operands[0].buffer];
          placed.b = frame.buffers[kernel_.operands[1].buffer];
          epilogue_.layout().fill_addresses(words, frame);
          grid.launch(setting_.architecture, frame.stream, {&placed, words.data()});
        }};
  }

  const Kernel& kernel_;
  int position_;
  const Setting& setting_;
  int64_t columns_;
  EpilogueCode epilogue_;
  std::vector<Tile> tiles_;
};

}  // namespace

bool suits_plain_product(const Kernel& kernel, const Setting& setting) {
  if (setting.architecture != 90 || kernel.dtype != DType::Float32 || setting.options.allow_tf32 ||
      !is_static_constant(kernel.operands[1], setting.program)) {
    return false;
  }
  if (kernel.anchor == Op::Conv) return std::get<Window>(kernel.attributes).groups == 1;
  // cuBLASLt is the quicker on huge weights whose rows are unaligned, such as those of a vocabulary.
  const Shape& weights = kernel.operands[1].shape;
  return kernel.operands[0].shape[0] == 1 &&
         (weights[2].constant() % 4 == 0 || product(weights).constant() < 1 << 23);
}

std::unique_ptr<Step> make_plain_product(const Kernel& kernel, int position, const Setting& setting) {
  return std::make_unique<PlainProduct>(kernel, position, setting);
}

}  // namespace castiron::cuda
