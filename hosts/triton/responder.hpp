#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace castiron::triton {

// Threads that send one run's responses while the instance goes on to its next run. A run's responses all go
// before any of the next one's.
class Responder {
 public:
  Responder() = default;
  ~Responder();
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;

  // Waits for the earlier ones, and starts `respond(0)` to `respond(count - 1)`, which must not throw.
  void start(size_t count, std::function<void(size_t)> respond);
  void wait();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable is_idle_;
  std::function<void(size_t)> respond_;
  size_t count_ = 0;
  size_t started_ = 0;
  size_t finished_ = 0;
  bool is_ending_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace castiron::triton
