// Each part has a range of the blocks.
#include "backend/cuda/codegen/joint_step.hpp"

#include <algorithm>

#include "backend/cuda/runtime/tuning.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

// A kernel's arguments may take 4 KB.
constexpr size_t most_words = 512;

template <class Piece>
void undo_all(const std::vector<Piece>& pieces, const Frame& frame) {
  for (const Piece& piece : pieces) {
    if (piece.undo) piece.undo(frame);
  }
}

class JointStep : public Step {
 public:
  JointStep(std::span<const std::unique_ptr<Step>> steps, const Kernel* first)
      : steps_(steps), kernels_(first, steps.size()) {
    std::string includes = "#include \"backend/cuda/codegen/scalar.cuh\"\n";
    std::string definitions;
    std::string fields;
    std::string calls;
    size_t words = steps.size() + 1;
    for (size_t i = 0; i < steps.size(); ++i) {
      const Part& part = *steps[i]->as_part();
      includes += part.includes();
      definitions += text("namespace part{} {{\n{}}}\n", i, part.definitions());
      fields += text("  part{0}::Arguments of{0};\n", i);
      calls += text(
          "  if (blockIdx.x < u32(joint.starts[{1}])) return part{0}::run(joint.of{0}, blockIdx.x - "
          "u32(joint.starts[{0}]));\n",
          i, i + 1);
      words += part.argument_words();
    }
    if (words > most_words) return;
    source_ = text(
        "{}{}struct Joint {{\n  i64 starts[{}];\n{}}};\n"
        "extern \"C\" __global__ void __launch_bounds__({}) kernel(const __grid_constant__ Joint joint) "
        "{{\n{}}}\n",
        includes, definitions, steps.size() + 1, fields, Part::block_threads, calls);
  }

  // An anchor may need its own kernels beside the joint one.
  std::vector<std::string> sources() const override {
    std::vector<std::string> all;
    if (!source_.empty()) all.push_back(source_);
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!source_.empty() && !kernels_[i].anchor) continue;
      for (std::string& source : steps_[i]->sources()) all.push_back(std::move(source));
    }
    return all;
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"joint", [this, &planner] { return plan(planner); }}};
  }

 private:
  Launch plan(const Planner& planner) const {
    std::vector<Part::Bound> parts;
    std::vector<int64_t> starts = {0};
    for (const auto& step : steps_) {
      std::optional<Part::Bound> part = source_.empty() ? std::nullopt : step->as_part()->bind(planner);
      if (!part) return plan_apart(planner);
      starts.push_back(starts.back() + ceil_quotient(part->threads, Part::block_threads));
      parts.push_back(std::move(*part));
    }
    const Grid grid{planner.kernels.function(source_), starts.back(), Part::block_threads};
    return {.enqueue =
                [=](const Frame& frame) {
                  std::vector<int64_t> words = starts;
                  for (const Part::Bound& part : parts)
                    std::ranges::copy(part.prepare(frame), std::back_inserter(words));
                  grid.launch(frame, {words.data()});
                },
            .undo = [=](const Frame& frame) { undo_all(parts, frame); }};
  }

  Launch plan_apart(const Planner& planner) const {
    std::vector<Launch> launches;
    for (size_t i = 0; i < steps_.size(); ++i)
      launches.push_back(first_candidate(steps_[i]->candidates(planner), kernels_[i]));
    return {.enqueue =
                [=](const Frame& frame) {
                  for (const Launch& launch : launches) launch.enqueue(frame);
                },
            .workspace_bytes = std::ranges::max(launches, {}, &Launch::workspace_bytes).workspace_bytes,
            .undo = [=](const Frame& frame) { undo_all(launches, frame); },
            .kernels = std::ssize(launches)};
  }

  std::span<const std::unique_ptr<Step>> steps_;
  std::span<const Kernel> kernels_;
  std::string source_;  // empty if the arguments would not fit
};

}  // namespace

bool can_share_launch(const Kernel& kernel) {
  if (kernel.anchor)
    return kernel.anchor == Op::Scatter && !std::holds_alternative<Function>(kernel.attributes);
  // The part that needs the most registers sets them for all.
  return !kernel.loop.reduces() && kernel.loop.code.size() <= 64;
}

std::unique_ptr<Step> make_joint_step(std::span<const std::unique_ptr<Step>> steps, const Kernel* first) {
  return std::make_unique<JointStep>(steps, first);
}

}  // namespace castiron::cuda
