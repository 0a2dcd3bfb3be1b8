#include "hosts/triton/responder.hpp"

#include <algorithm>
#include <utility>

namespace castiron::triton {
namespace {

constexpr size_t most_threads = 8;

}  // namespace

Responder::~Responder() {
  wait();
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Responder::start(size_t count, std::function<void(size_t)> respond) {
  while (threads_.size() < std::min(count, most_threads)) threads_.emplace_back([this] { serve(); });
  wait();
  {
    const std::lock_guard lock(mutex_);
    respond_ = std::move(respond);
    count_ = count;
    started_ = finished_ = 0;
  }
  count == 1 ? has_work_.notify_one() : has_work_.notify_all();
}

void Responder::wait() {
  std::unique_lock lock(mutex_);
  is_idle_.wait(lock, [&] { return finished_ == count_; });
}

void Responder::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return started_ < count_ || is_ending_; });
    if (is_ending_) return;
    const size_t position = started_++;
    lock.unlock();
    respond_(position);
    lock.lock();
    if (++finished_ < count_) continue;
    respond_ = nullptr;  // and with it the run's outputs
    is_idle_.notify_one();
  }
}

}  // namespace castiron::triton
