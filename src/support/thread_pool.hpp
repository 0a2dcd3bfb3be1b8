#pragma once

#include <cstdint>
#include <memory>

namespace castiron {

// The cores that this process may use, from its affinity and its cgroup's quota.
int available_cores();

// A claim on the process's fork-join pool, for one run. Workers spin only while a team exists, and sleep
// otherwise. If another thread holds the pool, the team is the calling thread alone.
class Team {
 public:
  explicit Team(int threads);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }

  // Calls body(task, member) for each task in [0, tasks), where member < size(). The body must not throw.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) {
    if (tasks == 1 || size_ == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    distribute(tasks, &body, [](const void* erased, int64_t task, int member) {
      (*static_cast<const Body*>(erased))(task, member);
    });
  }

 private:
  class Pool;
  using Invoke = void (*)(const void* body, int64_t task, int member);
  void distribute(int64_t tasks, const void* body, Invoke invoke);

  Pool* pool_ = nullptr;
  int size_ = 1;
  bool awake_ = false;
};

}  // namespace castiron
