#include "support/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <thread>

#include "support/arithmetic.hpp"

namespace castiron {
namespace {

// Waits a moment inside a spin loop, and now and then lets a descheduled team member have the core.
void relax(int& spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (++spins % 1024 == 0) std::this_thread::yield();
}

int64_t cgroup_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_quotient(quota, period) : CPU_SETSIZE;
}

}  // namespace

int available_cores() {
  cpu_set_t allowed;
  const int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min(cores, cgroup_cores()));
}

class Team::Pool {
 public:
  // The pool is never destroyed. A forked child has none of its threads, so it starts a new one.
  static Pool& shared() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  bool claim() { return !claimed_.exchange(true, std::memory_order_acquire); }

  void release() {
    members_ = 0;
    claimed_.store(false, std::memory_order_release);
  }

  void wake(int members) {
    const std::lock_guard lock(mutex_);
    for (; started_ < members; ++started_) std::thread([this, member = started_] { work(member); }).detach();
    members_ = members;
    wake_.notify_all();
  }

  // The caller works too, and waits only for members that joined, so one that is still waking costs nothing.
  void run(int64_t tasks, const void* body, Invoke invoke) {
    tasks_ = tasks;
    body_ = body;
    invoke_ = invoke;
    next_task_ = 0;
    open_job_ = ++jobs_;
    take_tasks(0);
    open_job_ = 0;
    for (int spins = 0; inside_ != 0;) relax(spins);
  }

 private:
  void take_tasks(int member) {
    for (int64_t task = next_task_++; task < tasks_; task = next_task_++) invoke_(body_, task, member);
  }

  void work(int member) {
    uint64_t finished = 0;
    for (int spins = 0;; relax(spins)) {
      if (member >= members_) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return member < members_; });
      }
      const uint64_t job = open_job_;
      if (job == 0 || job == finished) continue;
      ++inside_;
      if (open_job_ == job && member < members_) take_tasks(member);
      --inside_;
      finished = job;
    }
  }

  std::atomic<bool> claimed_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  int started_ = 1;
  uint64_t jobs_ = 0;
  int64_t tasks_ = 0;
  const void* body_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(64) std::atomic<int> members_ = 0;
  std::atomic<uint64_t> open_job_ = 0;
  alignas(64) std::atomic<int64_t> next_task_ = 0;
  std::atomic<int> inside_ = 0;
};

Team::Team(int threads) {
  if (threads > 1 && Pool::shared().claim()) {
    pool_ = &Pool::shared();
    size_ = threads;
  }
}

Team::~Team() {
  if (pool_ != nullptr) pool_->release();
}

void Team::distribute(int64_t tasks, const void* body, Invoke invoke) {
  if (!awake_) pool_->wake(size_);
  awake_ = true;
  pool_->run(tasks, body, invoke);
}

}  // namespace castiron
