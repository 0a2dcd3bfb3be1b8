#include "backend/cuda/kernels/provider.hpp"

#include "backend/providers.hpp"

namespace castiron::cuda {
namespace {

constexpr const KernelProvider* all_providers[] = {
#define CASTIRON_PROVIDER(name) &(name),
#include "backend/cuda/kernels/providers.def"
#undef CASTIRON_PROVIDER
};

// Only the usual step's kernels are compiled ahead. Later ones serve the sizes that it does not, and tuning.
class StepWithFallbacks : public Step {
 public:
  StepWithFallbacks(const Providers& providers, const Kernel& kernel, const Setting& setting) {
    for (const KernelProvider* provider : providers) steps_.push_back(provider->make(kernel, setting));
  }

  std::vector<std::string> sources() const override {
    std::vector<std::string> all;
    for (const auto& step : steps_) {
      for (std::string& source : step->sources()) all.push_back(std::move(source));
      if (step->serves_most_sizes()) break;
    }
    return all;
  }

  const Part* as_part() const override { return steps_.front()->as_part(); }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    std::vector<Candidate> all;
    for (const auto& step : steps_) {
      for (Candidate& candidate : step->candidates(planner)) all.push_back(std::move(candidate));
    }
    return all;
  }

 private:
  std::vector<std::unique_ptr<Step>> steps_;
};

}  // namespace

Providers accepting(const Node& node, const DeviceModel& gpu) {
  return providers_for<KernelProvider>(all_providers, node, gpu);
}

Providers serving(const Node& node, const Kernel& kernel, const Setting& setting) {
  Providers providers = accepting(node, setting.gpu);
  if (kernel.undo_log != Instruction::none)
    std::erase_if(providers, [](const KernelProvider* one) {
      return one != &direct_scatter && one != &claiming_scatter && one != &scatter;
    });
  std::erase_if(providers, [&](const KernelProvider* one) {
    return one->suits != nullptr && !one->suits(kernel, setting);
  });
  const WeightLayout::Order order = providers.at(0)->weights.order;
  std::erase_if(providers, [&](const KernelProvider* one) {
    return one->weights.order != order && !one->weights.is_preference;
  });
  return providers;
}

std::unique_ptr<Step> make_step_of(const Providers& providers, const Kernel& kernel, const Setting& setting) {
  return std::make_unique<StepWithFallbacks>(providers, kernel, setting);
}

}  // namespace castiron::cuda
