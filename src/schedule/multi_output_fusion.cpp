#include "schedule/multi_output_fusion.hpp"

#include <algorithm>
#include <utility>

#include "schedule/loop_pieces.hpp"
#include "support/cancel.hpp"

namespace castiron {
namespace {

using Kind = Instruction::Kind;
constexpr int none = Instruction::none;

// Beyond these, a kernel would run short of registers.
constexpr size_t longest_guest = 32;
constexpr int most_stores = 2;
// Each piece of a map costs a pass over all of its code.
constexpr size_t longest_concatenation = 256;
// In elements. Rows that are not so aligned would be stored one element at a time.
constexpr int64_t row_alignment = 8;

// The map's variables in the order in which they number the elements that it loads, if it loads each once.
std::optional<std::vector<Dim>> dense_order(const Loop& map, const Dim& index, const Dim& count) {
  const auto [strides, rest] = split_linear(index, map.outer);
  std::vector<Dim> order;
  Dim size = 1;
  while (order.size() < map.outer.size()) {
    const auto next = std::ranges::find(strides, size);
    if (next == strides.end()) return std::nullopt;
    order.insert(order.begin(), map.outer[next - strides.begin()]);
    size = size * extent_of(order.front());
  }
  return rest == 0 && size == count && !order.empty() ? std::optional(order) : std::nullopt;
}

// Whether accesses at this index stay whole vectors if the variables are walked in that order.
bool keeps_rows(const Dim& index, const std::vector<Dim>& order, bool may_repeat) {
  const auto [strides, rest] = split_linear(index, order);
  if (rest.has_variables()) return false;
  const bool has_whole_rows = order.size() == 1 || extent_of(order.back()).divisor() % row_alignment == 0;
  if (strides.back() == 0) return may_repeat && has_whole_rows;
  return has_whole_rows && strides.back() == 1 &&
         has_aligned_rows({none, rest, order, strides}, row_alignment);
}

// A guest is the loop that a host takes in. These are its variables, and their values in the host.
struct Mapping {
  std::vector<Dim> variables;
  Index values;

  Dim operator()(const Dim& index) const {
    return recombine(index.substitute([&](const Atom& leaf) -> std::optional<Dim> {
      for (size_t i = 0; leaf.kind == Atom::Kind::Variable && i < variables.size(); ++i) {
        if (variables[i].as_atom()->id == leaf.id) return values[i];
      }
      return std::nullopt;
    }));
  }
};

// For a map that loads each of the host's `count` results once, at `index`.
std::optional<Mapping> by_elements(const Loop& map, const Loop& host, const Dim& index, const Dim& count) {
  const auto order = dense_order(map, index, count);
  if (!order || !keeps_rows(map.offset, *order, false)) return std::nullopt;
  for (const Instruction& own : map.code) {
    if (own.kind == Kind::Load && !keeps_rows(own.index, *order, true)) return std::nullopt;
  }
  Index values = unflatten(host.offset, extents_of(*order));
  return is_intricate(values) ? std::nullopt : std::optional(Mapping{*order, std::move(values)});
}

bool has_one_result_a_row(const Loop& loop) {
  return loop.reduces() && std::ranges::none_of(loop.inner, [&](const Dim& variable) {
           return loop.offset.mentions(variable);
         });
}

// For a reduction over the same rows as the host's, as a variance is after its mean.
std::optional<Mapping> by_rows(const Loop& reduction, const Loop& host, const Dim& index) {
  if (!has_one_result_a_row(reduction) || !has_one_result_a_row(host) ||
      extents_of(reduction.outer) != extents_of(host.outer) ||
      extents_of(reduction.inner) != extents_of(host.inner) ||
      reduces_columns(reduction) != reduces_columns(host))
    return std::nullopt;
  const Mapping mapping{reduction.variables(), host.variables()};
  return mapping(index) == host.offset ? std::optional(mapping) : std::nullopt;
}

// Makes the first Store the loop's own, and drops the result that it had.
void promote_store(Kernel& kernel) {
  Loop& loop = kernel.loop;
  const auto first = std::ranges::find(loop.code, Kind::Store, &Instruction::kind);
  kernel.result.buffer = loop.buffer = first->buffer;
  loop.dtype = first->dtype;
  loop.offset = first->index;
  int result = first->operands[0];
  for (auto store = std::next(first); store != loop.code.end(); ++store) {
    if (store->kind == Kind::Store)
      store->operands[1] = std::exchange(result, static_cast<int>(store - loop.code.begin()));
  }
  loop.keep_only(result);
}

class OutputFuser {
 public:
  OutputFuser(const std::vector<Buffer>& buffers, const std::function<bool(const Kernel&)>& runs_its_loop)
      : buffers_(buffers),
        runs_its_loop_(runs_its_loop),
        last_writers_(buffers.size(), none),
        writers_(buffers.size()) {}

  void add(Kernel kernel) {
    check_cancelled();
    if (kernel.anchor || !is_between_kernels(kernel)) return keep(std::move(kernel));
    if (const auto host = host_for(kernel.loop)) return join(*host, kernel, kernel.loop);
    if (kernel.loop.code.size() > longest_concatenation) return keep(std::move(kernel));
    const std::vector<Loop> pieces = cut_at_seams(kernel.loop);
    const auto has_elements = [](const Loop& piece) {
      return is_nonnegative(iteration_count(piece.outer) - 1) == true;
    };
    if (pieces.size() == 1 || !std::ranges::all_of(pieces, has_elements)) return keep(std::move(kernel));
    std::vector<std::optional<Host>> hosts;
    for (const Loop& piece : pieces) hosts.push_back(host_for(piece));
    // There must not come to be more kernels.
    if (std::ranges::count_if(hosts, std::logical_not()) > 1) return keep(std::move(kernel));
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (const std::optional<Host>& host = hosts[i]) {
        join(*host, kernel, pieces[i]);
      } else {
        keep({.loop = pieces[i], .origins = kernel.origins, .nodes = kernel.nodes});
      }
    }
  }

  std::vector<Kernel> finish() && {
    std::vector<bool> is_read(buffers_.size());
    for (const Kernel& kernel : kernels_) {
      for (const int buffer : kernel.buffers_read()) is_read[buffer] = true;
    }
    for (Kernel& kernel : kernels_) {
      const Loop& loop = kernel.loop;
      if (loop.own_result() != loop.result() && !is_read[loop.buffer] && is_temporary(loop.buffer))
        promote_store(kernel);
    }
    return std::move(kernels_);
  }

 private:
  struct Host {
    int position;
    Mapping mapping;
  };

  bool is_temporary(int buffer) const { return buffers_[buffer].kind == Buffer::Kind::Temporary; }

  // Kernels that touch the caller's arrays stay where they are, since a CUDA graph may have to leave them
  // out.
  bool is_between_kernels(const Kernel& kernel) const {
    return is_temporary(kernel.loop.buffer) && std::ranges::all_of(kernel.buffers_read(), [&](int buffer) {
             return is_temporary(buffer) || buffers_[buffer].kind == Buffer::Kind::Constant;
           });
  }

  // The last kernel that the loop waits for, if that can take it.
  std::optional<Host> host_for(const Loop& guest) const {
    if (guest.code.size() > longest_guest) return std::nullopt;
    const Instruction* latest = nullptr;
    for (const Instruction& own : guest.code) {
      if (own.kind == Kind::Bind || own.kind == Kind::Check || own.kind == Kind::Inside) return std::nullopt;
      if (own.kind == Kind::Load &&
          (latest == nullptr || last_writers_[own.buffer] > last_writers_[latest->buffer]))
        latest = &own;
    }
    if (latest == nullptr || writers_[latest->buffer] != 1) return std::nullopt;
    const int position = last_writers_[latest->buffer];
    const Kernel& host = kernels_[position];
    const auto can_follow = [&](const Instruction& own) {
      return own.kind != Kind::Load || last_writers_[own.buffer] < position ||
             (own.buffer == host.loop.buffer && own.dtype == host.loop.dtype && own.index == latest->index);
    };
    if ((host.anchor && !runs_its_loop_(host)) || !std::ranges::all_of(guest.code, can_follow) ||
        std::ranges::count(host.loop.code, Kind::Store, &Instruction::kind) >= most_stores)
      return std::nullopt;
    const std::optional<Mapping> mapping =
        guest.reduces() ? by_rows(guest, host.loop, latest->index)
                        : by_elements(guest, host.loop, latest->index, buffers_[latest->buffer].count);
    return mapping ? std::optional(Host{position, *mapping}) : std::nullopt;
  }

  void join(const Host& host, const Kernel& source, Loop guest) {
    Kernel& kernel = kernels_[host.position];
    Loop& loop = kernel.loop;
    guest.for_each_index([&](Dim& index) { index = host.mapping(index); });
    const int last = loop.result();
    const int unrounded = loop.own_result();
    const auto append = [&](Instruction instruction) {
      loop.code.push_back(std::move(instruction));
      return loop.result();
    };
    // The guest sees what it would have loaded.
    const int loaded = is_half(loop.dtype) ? append({Kind::Cast, loop.dtype, {unrounded}}) : unrounded;
    std::vector<int> slots;
    for (Instruction& own : guest.code) {
      for (int& operand : own.operands) operand = slots[operand];
      if (own.guard != none) own.guard = slots[own.guard];
      slots.push_back(own.kind == Kind::Load && own.buffer == loop.buffer ? loaded : append(std::move(own)));
    }
    const int stored = slots.back() == loaded && guest.dtype == loop.dtype ? unrounded : slots.back();
    loop.keep_only(append({.kind = Kind::Store,
                           .dtype = guest.dtype,
                           .operands = {stored, last},
                           .buffer = guest.buffer,
                           .index = guest.offset}));
    note_write(guest.buffer, host.position);
    kernel.nodes.insert(kernel.nodes.end(), source.nodes.begin(), source.nodes.end());
    for (const std::string& origin : source.origins) {
      if (std::ranges::count(kernel.origins, origin) == 0) kernel.origins.push_back(origin);
    }
  }

  void note_write(int buffer, int position) {
    last_writers_[buffer] = std::max(last_writers_[buffer], position);
    ++writers_[buffer];
  }

  void keep(Kernel kernel) {
    for (const int buffer : kernel.buffers_written()) note_write(buffer, static_cast<int>(kernels_.size()));
    kernels_.push_back(std::move(kernel));
  }

  const std::vector<Buffer>& buffers_;
  const std::function<bool(const Kernel&)>& runs_its_loop_;
  std::vector<Kernel> kernels_;
  // By buffer.
  std::vector<int> last_writers_;
  std::vector<int> writers_;
};

}  // namespace

void fuse_outputs(Program& program, const std::function<bool(const Kernel&)>& runs_its_loop) {
  OutputFuser fuser(program.buffers, runs_its_loop);
  for (Kernel& kernel : program.kernels) fuser.add(std::move(kernel));
  program.kernels = std::move(fuser).finish();
}

}  // namespace castiron
