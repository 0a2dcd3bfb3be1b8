// Generated kernels for maps and reductions. Each outer position belongs to a team of threads, which for a
// map is one thread. Teams lie side by side in runs of `spread`, so that those reducing columns read
// neighbouring memory. A few long reductions are shared among the blocks of a cluster.
#include "backend/cuda/codegen/loop_step.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/codegen/code_writer.hpp"
#include "backend/cuda/codegen/loop_layout.hpp"
#include "backend/cuda/codegen/teams.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

using Kind = Instruction::Kind;

// Everything about a loop's kernel that no size changes.
class LoopCode {
 public:
  LoopCode(const LoopLayout& layout, const Setting& setting)
      : by_columns(layout.by_columns),
        is_scattered(layout.transposed || gathers(layout.loop)),
        lanes_are_inner_(layout.lanes_are_inner()),
        writer_(layout.loop, layout.lane, layout.width, false) {
    const Loop& loop = layout.loop;
    walked_ = writer_.loop().outer;
    if (layout.transposed) walk_in_tiles(*layout.transposed);
    rows = iteration_count(walked_);
    steps = iteration_count(writer_.loop().inner);
    if (steps.is_constant() && steps.constant() <= (by_columns ? 32 : 4)) {
      fixed_team = 1;
    } else if (steps.is_constant() && !by_columns && steps.constant() <= 2048) {
      // Short enough to stay in registers between passes, at up to 4 vectors a thread.
      const int64_t count = steps.constant();
      fixed_team = count <= 32 ? static_cast<int64_t>(std::bit_ceil<uint64_t>(count))
                               : round_up(ceil_quotient(count, 4), 32);
      cached_steps_ = ceil_quotient(count, fixed_team);
    }
    stores_each_step =
        std::ranges::any_of(loop.inner, [&](const Dim& variable) { return loop.offset.mentions(variable); });
    if (lanes_are_inner_ && stores_each_step) reread_bytes = writer_.width() * byte_width(loop.dtype);
    write(setting);
  }

  // With no least number of blocks, the compiler would save registers by loading one step at a time.
  std::string source(bool wide_indices) const {
    return text(
        "{}extern \"C\" __global__ void __launch_bounds__({}) kernel(const Arguments args, int chosen_team, "
        "int chosen_spread) {{\n  const Index block = block_number<Index>(args.position);\n{}}}\n",
        writer_.preamble(wide_indices),
        fixed_team == 0 ? "1024, 1" : std::to_string(std::max<int64_t>(fixed_team, 256)), body_);
  }
  // Of a map.
  std::string as_function() const {
    return text("{}__forceinline__ void run(const Arguments& args, u32 block) {{\n{}}}\n",
                writer_.preamble(false), body_);
  }
  bool has_vectors() const { return writer_.width() >= 4 && !writer_.are_lanes_apart(); }
  const ArgumentLayout& layout() const { return writer_.layout(); }

  bool by_columns;
  bool is_scattered;  // whether its loads come back to lines that they have only partly used
  Dim rows;
  Dim steps;
  bool stores_each_step = false;
  int64_t reread_bytes = 0;  // in a step, if a later pass reads them again
  int64_t fixed_team = 0;    // 0 if it is chosen when sizes are bound

 private:
  // Neighbouring threads then cover a patch of both variables, so that neither loads nor stores waste their
  // sectors.
  void walk_in_tiles(size_t across) {
    int id = 1 << 20;  // beyond the loop's own
    const auto cut = [&](const Dim& whole, const Dim& size) {
      tiled_.push_back(
          {whole, Dim::variable(id, ceil_div(extent_of(whole), size)), Dim::variable(id + 1, size)});
      id += 2;
      std::erase(walked_, whole);
    };
    const Dim other = walked_[across];
    const Dim last = walked_.back();
    const int64_t across_last = has_vectors() ? 4 : 8;
    // A free size may turn out as small as an image's channels. The patch is then that much longer.
    const auto fitted = [](const Dim& variable, const Dim& size) {
      return extent_of(variable).is_constant() ? size : max(min(extent_of(variable), size), 1);
    };
    const int64_t usual = is_below(extent_of(other), 32) ? 8 : 16;
    const Dim height = fitted(other, usual);
    cut(last, fitted(last, floor_div(usual, height) * across_last));
    cut(other, height);
    walked_.insert(walked_.end(), {tiled_[1].tile, tiled_[0].tile, tiled_[1].within, tiled_[0].within});
  }

  // Gives whether the thread has a position of its own.
  std::string define_outer_variables() {
    writer_.define_variables(walked_, "place.row");
    std::string is_active = "place.is_active";
    for (const auto& [whole, tile, within] : tiled_) {
      const std::string position =
          text("at{} * {} + at{}", tile.as_atom()->id, writer_.size(extent_of(within)), within.as_atom()->id);
      const std::string extent = writer_.size(extent_of(whole));
      writer_.define_variables({whole}, text("min({}, {} - 1)", position, extent));
      is_active += text(" && {} < {}", position, extent);
    }
    return is_active;
  }

  void write(const Setting& setting) {
    const Loop& loop = writer_.loop();
    writer_.line("start_next_kernel();");
    writer_.line(fixed_team != 0 ? text("constexpr int team = {}, spread = 1;", fixed_team)
                                 : text("const int team = chosen_team, spread = {};",
                                        by_columns ? "chosen_spread" : "1"));
    writer_.line(text("const Place<Index> place(block, {}, team, spread, {});", writer_.size(rows),
                      fixed_team == 0 ? "gridDim.y" : "1"));
    const std::string is_active = define_outer_variables();
    for (int64_t step = 0; step < cached_steps_; ++step) {
      writer_.set_suffix(text("_{}", step));
      writer_.define_variables(loop.inner, text("min(place.member + {}, {})", step * fixed_team, steps - 1));
    }
    // Loads go first, so that their latencies overlap; those of constants even overlap the kernel before.
    issue_loads([&](const Instruction& load) { return setting.is_constant(load.buffer); });
    writer_.line("wait_for_earlier_kernels();");
    issue_loads([](const Instruction&) { return true; });
    declare_shared_memory();
    for (int i = 0, turn = 0; i < std::ssize(loop.code); ++i) {
      if (loop.code[i].kind == Kind::Reduce) write_reduction(i, turn++ % 2);
    }
    if (std::ranges::any_of(loop.inner,
                            [&](const Dim& variable) { return mentions_id(loop.offset, variable); })) {
      is_storing_ = true;
      for_each_step([&](const std::string& is_valid) { writer_.store("place.is_active && " + is_valid); });
    } else {
      writer_.store(is_active + " && place.member == 0");
    }
    body_ = writer_.take_body();
  }

  // The writer's own variable for a group of lanes has the id of the one that indices mention.
  static bool mentions_id(const Dim& index, const Dim& variable) {
    bool found = false;
    index.for_each_leaf([&](const AtomPtr& leaf) {
      found = found || (leaf->has_variables && leaf->id == variable.as_atom()->id);
    });
    return found;
  }

  template <class Wanted>
  void issue_loads(const Wanted& wanted) {
    const Loop& loop = writer_.loop();
    for (int i = 0; i < std::ssize(loop.code); ++i) {
      if (!writer_.is_independent_load(i) || !wanted(loop.code[i])) continue;
      if (std::ranges::none_of(
              loop.inner, [&](const Dim& variable) { return mentions_id(loop.code[i].index, variable); })) {
        writer_.values(i);
      } else if (cached_steps_ > 0) {
        for_each_step([&](const std::string&) { writer_.values(i); });
      }
    }
  }

  template <class Body>
  void for_each_step(const Body& body) {
    for (int64_t step = 0; step < cached_steps_; ++step) {
      writer_.set_suffix(text("_{}", step));
      body((step + 1) * fixed_team <= steps.constant()
               ? "true"
               : text("place.member + {} < {}", step * fixed_team, steps));
    }
    if (cached_steps_ > 0) return;
    if (fixed_team == 1) {
      writer_.line("#pragma unroll");
      writer_.open(text("for (Index step = 0; step < {}; ++step)", writer_.size(steps)));
      writer_.define_variables(writer_.loop().inner, "step");
      body("true");
      return writer_.close();
    }
    writer_.open("");
    writer_.line("Index step = place.member;");
    // Single elements need longer rounds to keep as many bytes under way.
    const std::vector<Instruction>& code = writer_.loop().code;
    const auto loads_halves = [](const Instruction& own) {
      return own.kind == Kind::Load && is_half(own.dtype);
    };
    if (lanes_are_inner_ && writer_.width() == 1 && code.size() <= 40)
      write_rounds(std::ranges::any_of(code, loads_halves) ? 16 : 8, true, body);
    write_rounds(round_steps, false, body);
    writer_.close();
  }

  // Rounds of `count` steps, while there are whole ones, or else to the end. Every step of a round is loaded,
  // even past the end, so that their latencies overlap.
  template <class Body>
  void write_rounds(int64_t count, bool only_whole, const Body& body) {
    const Loop& loop = writer_.loop();
    const std::string end = writer_.size(steps);
    const auto step_at = [](int64_t i) { return text("step + {} * place.members", i); };
    writer_.line("#pragma unroll 1");
    writer_.open(
        text("for (; {} < {}; step += {} * place.members)", step_at(only_whole ? count - 1 : 0), end, count));
    for (int64_t i = 0; i < count; ++i) {
      writer_.set_suffix(text("_{}", i));
      writer_.define_variables(loop.inner,
                               only_whole ? step_at(i) : text("min({}, {} - 1)", step_at(i), end));
      // The compiler cannot move a load ahead of an earlier step's store.
      if (is_storing_) {
        for (const int load : streamed_loads()) writer_.values(load);
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      writer_.set_suffix(text("_{}", i));
      body(only_whole ? "true" : text("{} < {}", step_at(i), end));
    }
    writer_.close();
  }

  // The first loads that no two steps or rows share, as many as the registers hold for a round.
  std::vector<int> streamed_loads() const {
    const Loop& loop = writer_.loop();
    std::vector<int> loads;
    for (int i = 0; i < std::ssize(loop.code) && loads.size() < 2; ++i) {
      const auto is_read = [&](const Dim& variable) { return mentions_id(loop.code[i].index, variable); };
      if (writer_.is_independent_load(i) && std::ranges::any_of(loop.inner, is_read) &&
          std::ranges::all_of(loop.outer, is_read))
        loads.push_back(i);
    }
    return loads;
  }

  // However many reductions there are, they share two areas.
  void declare_shared_memory() {
    int64_t reductions = 0;
    int64_t total_bytes = 0;  // of one thread's totals
    for (const Instruction& instruction : writer_.loop().code) {
      if (instruction.kind != Kind::Reduce) continue;
      ++reductions;
      total_bytes =
          std::max(total_bytes, byte_width(instruction.dtype) * (lanes_are_inner_ ? 1 : writer_.width()));
    }
    if (reductions == 0) return;
    writer_.line(text("__shared__ __align__(8) u8 partials[{0}][{1}], block_totals[{0}][{2}];",
                      std::min<int64_t>(reductions, 2), total_bytes * 32 * (by_columns ? 8 : 1),
                      total_bytes * 8));
  }

  void write_reduction(int instruction, int turn) {
    const Instruction& reduce = writer_.loop().code[instruction];
    const std::string neutral = literal(identity(reduce.function, reduce.dtype));
    const int width = writer_.width();
    CodeWriter::Lanes totals;
    for (int lane = 0; lane < width; ++lane)
      totals.push_back(text("total{}[{}]", instruction, lanes_are_inner_ ? 0 : lane));
    writer_.line(text("{} total{}[] = {{{}}};", type_name(reduce.dtype), instruction,
                      join(CodeWriter::Lanes(lanes_are_inner_ ? 1 : width, neutral))));
    // Selecting, unlike branching, keeps the loads of later steps from waiting for this one.
    for_each_step([&](const std::string& is_valid) {
      const CodeWriter::Lanes terms = writer_.values(reduce.operands[0]);
      for (int lane = 0; lane < width; ++lane) {
        writer_.line(text("{1} = op::{2}({1}, {0} ? {3} : {4});", is_valid, totals[lane], reduce.function,
                          terms[lane], neutral));
      }
    });
    writer_.line(
        text("reduce_team<{}>(partials[{}], total{}, {}, team, spread, [](auto a, auto b) {{ return "
             "op::{}(a, b); }});",
             by_columns ? 8 : 1, turn, instruction, neutral, reduce.function));
    if (fixed_team == 0) {
      writer_.line(
          text("reduce_cluster(block_totals[{}], total{}, {}, spread, [](auto a, auto b) {{ return op::{}(a, "
               "b); }});",
               turn, instruction, neutral, reduce.function));
    }
    writer_.supply(instruction, totals);
  }

  struct Tiled {
    Dim whole;
    Dim tile;
    Dim within;
  };

  bool lanes_are_inner_;
  bool is_storing_ = false;  // whether the last pass is being written
  CodeWriter writer_;
  std::vector<Dim> walked_;  // the variables that a team's number stands for
  std::vector<Tiled> tiled_;
  int64_t cached_steps_ = 0;
  std::string body_;
};

class LoopStep : public Step, Part {
 public:
  LoopStep(const Loop& loop, int position, const Setting& setting)
      : code_(lay_out(loop), setting), is_map_(!loop.reduces()), position_(position), setting_(setting) {}

  std::vector<std::string> sources() const override { return {code_.source(false)}; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"generated", [&] { return plan(planner); }}};
  }

  const Part* as_part() const override { return is_map_ ? this : static_cast<const Part*>(nullptr); }

 private:
  std::string includes() const override { return ""; }
  std::string definitions() const override { return code_.as_function(); }
  size_t argument_words() const override { return code_.layout().words(); }

  std::optional<Bound> bind(const Planner& planner) const override {
    const int64_t rows = code_.rows.evaluate(planner.binding);
    if (planner.wide_indices || rows > INT32_MAX / 2) return std::nullopt;
    return Bound{rows,
                 [this, words = code_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
                   code_.layout().fill_addresses(words, frame);
                   return words;
                 }};
  }

  Launch plan(const Planner& planner) const {
    const int64_t rows = code_.rows.evaluate(planner.binding);
    const int64_t steps = code_.steps.evaluate(planner.binding);
    const int64_t processors = setting_.gpu.multiprocessors;
    const Teams teams = code_.fixed_team != 0
                            ? Teams{static_cast<int>(code_.fixed_team)}
                            : choose_teams({rows, steps, code_.by_columns, code_.has_vectors(),
                                            code_.stores_each_step, code_.reread_bytes},
                                           setting_.gpu);
    const int64_t team = teams.size;
    // Small blocks spread a small job over more multiprocessors.
    const int64_t unit = round_up(team * teams.spread, 32);
    const int64_t threads =
        unit * std::clamp<int64_t>(rows * team / unit / processors, 1, std::max<int64_t>(256 / unit, 1));
    const bool is_wide = planner.wide_indices || rows * team > INT32_MAX / 2 || steps > INT32_MAX / 2;
    const std::string source = code_.source(is_wide);
    const Grid grid{code_.is_scattered && rows * steps >= 1 << 20
                        ? planner.kernels.function_with_large_l1(source)
                        : planner.kernels.function(source),
                    ceil_quotient(rows, threads / team), threads, 0, teams.cluster};
    return {[=, this, words = code_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
      code_.layout().fill_addresses(words, frame);
      grid.launch(frame, {words.data(), &teams.size, &teams.spread});
    }};
  }

  LoopCode code_;
  bool is_map_;
  int position_;
  const Setting& setting_;
};

}  // namespace

std::unique_ptr<Step> make_loop_step(const Loop& loop, int position, const Setting& setting) {
  return std::make_unique<LoopStep>(loop, position, setting);
}

}  // namespace castiron::cuda
