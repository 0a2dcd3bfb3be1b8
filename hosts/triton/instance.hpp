#pragma once

#include <chrono>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "hosts/triton/batch.hpp"
#include "hosts/triton/executor.hpp"
#include "hosts/triton/responder.hpp"

namespace castiron::triton {

// Runs an engine. Triton gives all the requests of a sequence to the same one.
class Instance : public Executor {
 public:
  Instance(InstanceHandle* handle, Model& model);

  void execute(std::span<RequestHandle* const> handles) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Session {
    Context context;
    Clock::time_point last_use;
  };

  void finish(Request& request, Status* error, const Times& times);
  void run_batch(std::span<const Member> batch);
  std::vector<View> run_merged(std::span<const Member> batch, Staging& staging, Times& times);
  void run_alone(const Member& member);
  void run_in(Context& context, Request& request, Times& times) const;
  void run_in_session(Request& request, Times& times);
  void forget_idle_sessions();
  void report_batch(int64_t rows, const Times& times) const;

  InstanceHandle* handle_;
  const Config& config_;
  Engine engine_;
  int device_;
  Context context_;
  int64_t longest_ = 0;  // that the model has taken
  std::map<std::string, Session> sessions_;
  Clock::time_point next_sweep_;
  bool has_company_ = false;              // whether several requests came together
  std::vector<Request> latest_requests_;  // the responder may still be at work on them
  Responder responder_;
};

}  // namespace castiron::triton
