#pragma once

#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/backend.hpp"

namespace castiron {

// The runners of one executable: as many as have been in use at once. A thread gets back the runner that it
// used last if it can, and an error in a queued run reaches the thread that queued it and no other.
class RunnerPool {
 public:
  explicit RunnerPool(const Executable& executable) : executable_(executable) {}

  template <class Use>
  void with_runner(const Use& use) {
    use_and_put_back(take(), use);
  }

  // Waits for the calling thread's queued runs, and raises the first error among them.
  void synchronize();

 private:
  struct Idle {
    std::thread::id owner;
    std::unique_ptr<Runner> runner;
  };

  template <class Use>
  void use_and_put_back(std::unique_ptr<Runner> runner, const Use& use) {
    try {
      use(*runner);
    } catch (...) {
      put_back(std::move(runner));
      throw;
    }
    put_back(std::move(runner));
  }

  std::unique_ptr<Runner> take();
  void put_back(std::unique_ptr<Runner> runner);

  const Executable& executable_;
  std::mutex mutex_;
  std::vector<Idle> idle_;
  std::map<std::thread::id, std::exception_ptr> errors_;
};

}  // namespace castiron
