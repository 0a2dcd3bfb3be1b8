#include "engine/runner_pool.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace castiron {

std::unique_ptr<Runner> RunnerPool::take() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return executable_.make_runner();
  auto found = std::ranges::find(idle_, std::this_thread::get_id(), &Idle::owner);
  if (found == idle_.end()) {
    found = idle_.begin();
    try {
      found->runner->synchronize();
    } catch (const Error&) {
      errors_.emplace(found->owner, std::current_exception());
    }
  }
  std::unique_ptr<Runner> runner = std::move(found->runner);
  idle_.erase(found);
  return runner;
}

void RunnerPool::put_back(std::unique_ptr<Runner> runner) {
  const std::lock_guard lock(mutex_);
  idle_.push_back({std::this_thread::get_id(), std::move(runner)});
}

void RunnerPool::synchronize() {
  std::unique_lock lock(mutex_);
  if (auto earlier = errors_.extract(std::this_thread::get_id())) std::rethrow_exception(earlier.mapped());
  const auto found = std::ranges::find(idle_, std::this_thread::get_id(), &Idle::owner);
  if (found == idle_.end()) return;
  std::unique_ptr<Runner> runner = std::move(found->runner);
  idle_.erase(found);
  lock.unlock();
  use_and_put_back(std::move(runner), [](Runner& own) { own.synchronize(); });
}

}  // namespace castiron
