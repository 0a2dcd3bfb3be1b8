#pragma once

#include <list>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.hpp"

namespace castiron {

// One caller's own runners, and its latest calls. A call that comes again is not bound again, so it allocates
// nothing. It serves one thread at a time, and the engine must outlive it.
class Context {
 public:
  explicit Context(Engine& engine) : engine_(engine) {}

  // The result is valid until the next one.
  const Engine::Call& bind(const Arguments& inputs, uintptr_t stream);
  // Of the call that was bound last.
  void run(std::span<const Array> outputs);
  // A call in stages holds its results, and their memory goes back in order on its stream. So this must come
  // before the stream is destroyed. The call cannot be run after it.
  void drop_results();
  // Runs that call on zeros, so that whatever a first run makes is there. `devices` has one for each output.
  void warm_up(std::span<const int> devices);
  void synchronize();

 private:
  struct OwnRunner {
    VariantPtr variant;
    std::unique_ptr<Runner> runner;
  };
  struct Entry {
    Engine::Call call;
    std::shared_ptr<OwnRunner> own;  // null unless the call is one executable's work
  };

  std::shared_ptr<OwnRunner> runner_for(const Engine::Call& call) const;

  Engine& engine_;
  uintptr_t stream_ = 0;
  std::list<Entry> entries_;  // the latest first
};

}  // namespace castiron
