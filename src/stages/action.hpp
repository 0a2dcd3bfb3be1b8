// The work that the host does between two stages. Each action is plain data, since it outlives the graph that
// it was made for, and each has a `perform` that turns its arguments into its results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "stages/datum.hpp"

namespace castiron {

struct SourceGraph;

// Code that can be called between stages. It takes its declared inputs, then the names that it captures.
using Routine = std::shared_ptr<const SourceGraph>;

// A loop's body takes the iteration's number, the state, a slice of each scanned value, and its captures. It
// gives whether to go on, the new state, and what is collected.
struct Iterations {
  int64_t count;
  size_t states;
  size_t scanned;
};

// What the engine does for an Action.
class Host {
 public:
  virtual ~Host() = default;

  // A tensor's elements, on the host.
  virtual Tensor read(const DatumPtr& tensor) = 0;
  // The bytes of the parts, end to end, as one tensor whose first axis is free.
  virtual DatumPtr join(const Data& parts, Extents shape) = 0;
  virtual Data call(const Routine& routine, const Data& arguments) = 0;
  // Runs a whole loop from its first iteration's arguments, and gives the last state and the stacked
  // collections. It does and gives nothing unless all iterations are plainly the same kernels on the same
  // shapes.
  virtual std::optional<Data> repeat(const Routine& body, const Data& first,
                                     const Iterations& iterations) = 0;
  // How often the engine has asked for this counter before, since `epoch` last changed.
  virtual uint64_t count(const std::string& counter, uint64_t epoch) = 0;
};

struct CallRoutine {
  Routine routine;
};

// Its arguments are the limit, whether to start, the state, the scanned values and the captures. It gives
// what was collected only if there was an iteration.
struct RunLoop {
  Routine body;
  size_t states;
  size_t scanned;
  size_t collected;
};

// Its arguments are the sequence, maybe a position, and maybe an item.
struct EditSequence {
  enum class Edit : uint8_t { Pick, Insert, Erase, Replace };

  Edit edit;
  bool has_position;
};

// Its arguments are a tensor, and maybe a sequence whose items come before its slices.
struct Unstack {};
struct SequenceLength {};

// Along the items' first axis, or a new one.
struct JoinSequence {
  bool stacks;
  Routine bring_forward;  // if not null, each item goes through it first
};

struct MakeEmptyOptional {};
struct HasElement {};
struct GetElement {};

// Soft non-maximum suppression of one list. Its arguments are the boxes, the scores, the limit, the most
// overlap, the least score and the variance. It gives the kept boxes' positions, and their last scores.
struct SoftNms {};

// From int64 [slices, width], the first positions, the inverse and the counts.
struct FindUnique {
  bool sorted;
};

// Gives the number that tells one draw of a random op from the next.
struct DrawNonce {
  std::string dialect;
  std::optional<std::string> counter;  // of a seeded op
};

// The first elements of its arguments go where a word of the message is "".
struct FailAssertion {
  std::vector<std::string> message;
  int64_t most_elements;
};

// One of TensorFlow's ops on tensor lists, whose inputs are its arguments.
struct TensorListOp {
  // clang-format off
  enum class Kind : uint8_t {
    Empty, Reserve, FromTensor, GetItem, SetItem, Gather, Concat, Stack, PushBack, PopBack, Scatter, ScatterWithLength,
    ScatterIntoList, Resize, Length,
  };
  // clang-format on

  Kind kind;
  DType dtype;
  bool grows = false;            // whether SetItem may lengthen the list
  int64_t expected_length = -1;  // of Stack, if it knows one
};

using Action =
    std::variant<CallRoutine, RunLoop, EditSequence, Unstack, SequenceLength, JoinSequence, MakeEmptyOptional,
                 HasElement, GetElement, SoftNms, FindUnique, DrawNonce, FailAssertion, TensorListOp>;

Data perform(const CallRoutine& action, Host& host, const Data& arguments);
Data perform(const RunLoop& action, Host& host, const Data& arguments);
Data perform(const EditSequence& action, Host& host, const Data& arguments);
Data perform(const Unstack& action, Host& host, const Data& arguments);
Data perform(const SequenceLength& action, Host& host, const Data& arguments);
Data perform(const JoinSequence& action, Host& host, const Data& arguments);
Data perform(const MakeEmptyOptional& action, Host& host, const Data& arguments);
Data perform(const HasElement& action, Host& host, const Data& arguments);
Data perform(const GetElement& action, Host& host, const Data& arguments);
Data perform(const SoftNms& action, Host& host, const Data& arguments);
Data perform(const FindUnique& action, Host& host, const Data& arguments);
Data perform(const DrawNonce& action, Host& host, const Data& arguments);
Data perform(const FailAssertion& action, Host& host, const Data& arguments);
Data perform(const TensorListOp& action, Host& host, const Data& arguments);

}  // namespace castiron
