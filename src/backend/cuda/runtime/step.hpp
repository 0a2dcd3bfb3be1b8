// One kernel of a program, as the GPU runs it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/codegen/params.hpp"
#include "backend/cuda/cuda.hpp"
#include "backend/cuda/driver/kernel_store.hpp"
#include "schedule/program.hpp"

namespace castiron::cuda {

// The addresses of one run. The last buffer is a workspace that every step may use.
struct Frame {
  std::span<const Address> buffers;
  Handle stream = nullptr;
  Address fault = 0;
  bool has_pdl = false;
  bool is_trial = false;  // the kernel is being timed on leftovers, so it must change nothing in place

  Address workspace() const { return buffers.back(); }
};

// A step with its sizes bound and its implementation chosen.
struct Launch {
  std::function<void(const Frame&)> enqueue;
  int64_t workspace_bytes = 0;
  std::function<void(const Frame&)> undo;  // takes back what it has written in place; may be empty
  bool is_capturable = true;
  int64_t kernels = 1;  // roughly how many it launches
};

// A way to run a step. Building it may compile or query a library, and gives no enqueue if that refuses.
struct Candidate {
  std::string name;
  std::function<Launch()> build;
};

// What steps know of the program and the GPU.
struct Setting {
  const Program& program;
  const CudaOptions& options;
  const DeviceModel& gpu;

  int position_of(const Kernel& kernel) const { return static_cast<int>(&kernel - program.kernels.data()); }
  int workspace_buffer() const { return static_cast<int>(program.buffers.size()); }
  bool is_constant(int buffer) const {
    return buffer < workspace_buffer() && program.buffers[buffer].kind == Buffer::Kind::Constant;
  }
};

// What a step plans with. Library handles belong to one runner, and are made when first needed.
struct Planner {
  const Binding& binding;
  const Device& device;
  KernelStore& kernels;
  bool wide_indices;  // whether some buffer is too large for 32-bit offsets
  Owned& blas_handle;
  Owned& dnn_handle;
};

// A step's work as a device function, `run(const Arguments&, u32 block)`, whose threads never wait for
// another warp. Several such can share a launch.
class Part {
 public:
  static constexpr int64_t block_threads = 256;

  struct Bound {
    int64_t threads;
    // Gives the Arguments as words. It may first enqueue other work.
    std::function<std::vector<int64_t>(const Frame&)> prepare;
    std::function<void(const Frame&)> undo;  // as in a Launch
  };

  virtual ~Part() = default;

  // The definitions go in a namespace of their own, after the includes.
  virtual std::string includes() const = 0;
  virtual std::string definitions() const = 0;
  virtual size_t argument_words() const = 0;
  // Nothing if these sizes need the step's other kernels.
  virtual std::optional<Bound> bind(const Planner& planner) const = 0;
};

class Step {
 public:
  virtual ~Step() = default;

  // The kernels that plans usually need, so that they can be compiled ahead of them.
  virtual std::vector<std::string> sources() const = 0;
  // The most promising first. They are valid while the planner is.
  virtual std::vector<Candidate> candidates(const Planner& planner) const = 0;
  // If not, the next provider's kernels are compiled ahead too.
  virtual bool serves_most_sizes() const { return true; }
  virtual const Part* as_part() const { return nullptr; }
};

// One of our own kernels, with its launch sizes.
struct Grid {
  Handle function = nullptr;
  int64_t blocks = 1;
  int64_t threads = 1;
  int64_t shared_bytes = 0;
  int64_t cluster = 1;  // blocks along y, which form a cluster

  // With PDL a kernel may start before the one ahead of it ends, so each must call
  // wait_for_earlier_kernels() before it touches anything but constants.
  void launch(const Frame& frame, std::initializer_list<const void*> arguments) const;
};

// Blocks that start early go wherever there is room, even two to a multiprocessor while others have none.
// With this many threads, a block takes over half of the registers, until its idle warps end and make way for
// the next kernel.
int64_t threads_to_be_alone(Handle function);

// Bytes from the start of its buffer.
inline int64_t byte_offset(const View& view, DType dtype, const Binding& binding) {
  return view.offset.evaluate(binding) * byte_width(dtype);
}

}  // namespace castiron::cuda
