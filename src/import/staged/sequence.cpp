#include "import/staged/sequence.hpp"

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"

namespace castiron {
namespace {

constexpr int64_t longest_plain_sequence = 256;

const Data& items_of(const DatumPtr& datum) {
  if (!datum || datum->kind != Datum::Kind::Sequence)
    fail(Fault::Model, "expected a sequence, but found {}", datum ? "a tensor" : "an empty optional");
  return datum->items;
}

// Positions run to `end`, which is the length or one less.
int64_t counted_from_front(int64_t position, int64_t length, int64_t end) {
  if (position < -length || position > end)
    fail(Fault::Input, "position {} is out of range for a sequence of {} tensors", position, length);
  return position < 0 ? position + length : position;
}

// What an op does at one position of a list, be it of values or of data.
enum class Edit : uint8_t { Pick, Insert, Erase, Replace };

template <class Item>
std::vector<Item> edited(Edit edit, const std::vector<Item>& items, std::optional<int64_t> position,
                         const Item& item) {
  const int64_t end = std::ssize(items) - (edit == Edit::Insert ? 0 : 1);
  const int64_t at = counted_from_front(position.value_or(end), std::ssize(items), end);
  if (edit == Edit::Pick) return {items[at]};
  std::vector<Item> result(items.begin(), items.begin() + at);
  if (edit != Edit::Erase) result.push_back(item);
  result.insert(result.end(), items.begin() + at + (edit == Edit::Insert ? 0 : 1), items.end());
  return result;
}

Value edit_sequence(const Call& call, Edit edit, Value sequence, Value position, Value item) {
  if (item && item.dtype() == DType::Opaque) fail(Fault::Unsupported, "a sequence can hold only tensors");
  if (position && !is_integer(position.dtype()))
    fail(Fault::Model, "a position must be an integer, not {}", position->type);
  if (position) position = reshape(position, {});
  const auto known = position ? uniform_value(position) : std::nullopt;
  if (sequence.is(Op::Sequence) && (known || !position)) {
    call.skip_suspension();
    const auto items =
        edited(edit, sequence->inputs, known ? std::optional(known->integer()) : std::nullopt, item);
    return edit == Edit::Pick ? items[0] : make_sequence(call.graph(), items);
  }
  const auto action = [edit, has_position = bool(position)](Host& host, const Data& data) -> Data {
    const auto at = has_position ? std::optional(host.read(data[1]).at(0).integer()) : std::nullopt;
    Data items = edited(edit, items_of(data[0]), at, data.back());
    return edit == Edit::Pick ? items : Data{sequence_datum(std::move(items))};
  };
  std::vector<Value> arguments = {sequence, position, item};
  std::erase(arguments, Value());
  return call.suspend({arguments, {}, action})[0];
}

// The items end to end along their first axis, or along a new one.
DatumPtr join_items(Host& host, const Data& items, bool stack) {
  if (items.empty()) fail(Fault::Input, "cannot join a sequence that is empty");
  const Array& first = items[0]->array;
  Extents shape = first.shape;
  if (stack) shape.insert(shape.begin(), 0);
  if (shape.empty()) fail(Fault::Model, "cannot concatenate scalars");
  shape[0] = 0;
  for (const DatumPtr& item : items) {
    const Array& own = item->array;
    if (own.dtype != first.dtype || own.shape.size() != first.shape.size() ||
        !std::equal(shape.begin() + 1, shape.end(), own.shape.begin() + (stack ? 0 : 1))) {
      fail(Fault::Input, "cannot join {}{} and {}{}", first.dtype, first.shape, own.dtype, own.shape);
    }
    shape[0] += stack ? 1 : own.shape[0];
  }
  return host.join(items, std::move(shape));
}

}  // namespace

Value make_sequence(Graph& graph, std::vector<Value> items) {
  for (const Value item : items) {
    if (item.dtype() == DType::Opaque) fail(Fault::Unsupported, "a sequence can hold only tensors");
  }
  return graph.add(Op::Sequence, std::move(items), {}, {DType::Opaque, {}});
}

Value unstack(const Call& call, Value x) {
  if (x.rank() == 0) fail(Fault::Model, "cannot unstack {}, which has no axes", x->type);
  if (x.size(0).is_constant() && x.size(0).constant() <= longest_plain_sequence) {
    call.skip_suspension();
    std::vector<Value> items;
    for (int64_t i = 0; i < x.size(0).constant(); ++i)
      items.push_back(squeeze(slice_exactly(x, 0, i, 1), {0}));
    return make_sequence(call.graph(), std::move(items));
  }
  const auto action = [](Host& /*host*/, const Data& data) {
    Data items;
    for (int64_t i = 0; i < data[0]->array.shape[0]; ++i) items.push_back(slice_datum(data[0], i));
    return Data{sequence_datum(std::move(items))};
  };
  return call.suspend({{x}, {}, action})[0];
}

Value sequence_length(const Call& call, Value sequence) {
  if (sequence.is(Op::Sequence)) {
    call.skip_suspension();
    return size_scalar(call.graph(), std::ssize(sequence->inputs));
  }
  const auto action = [](Host& /*host*/, const Data& data) {
    return Data{
        host_datum(Tensor::filled(Scalar::from_integer(DType::Int64, std::ssize(items_of(data[0])))))};
  };
  return call.suspend({{sequence}, {}, action})[0];
}

Value sequence_at(const Call& call, Value sequence, Value position) {
  return edit_sequence(call, Edit::Pick, sequence, position, {});
}

Value sequence_insert(const Call& call, Value sequence, Value item, Value position) {
  return edit_sequence(call, Edit::Insert, sequence, position, item);
}

Value sequence_erase(const Call& call, Value sequence, Value position) {
  return edit_sequence(call, Edit::Erase, sequence, position, {});
}

Value sequence_replace(const Call& call, Value sequence, Value item, Value position) {
  return edit_sequence(call, Edit::Replace, sequence, position, item);
}

Value sequence_join(const Call& call, Value sequence, int64_t axis, bool stack) {
  if (sequence.is(Op::Sequence) && !sequence->inputs.empty()) {
    call.skip_suspension();
    std::vector<Value> items = sequence->inputs;
    const int along = normalise_axis(axis, items[0].rank() + (stack ? 1 : 0));
    for (Value& item : items) item = stack && item.rank() >= along ? unsqueeze(item, {along}) : item;
    return concat(std::move(items), along);
  }
  const auto moved_axis = [axis](Value x) { return normalise_axis(axis, x.rank()); };
  const Routine bring_forward = make_routine(call, 1, 1, [=](const Call& step) {
    return std::vector{move_axis(step.input(0), moved_axis(step.input(0)), 0)};
  });
  const auto action = [=](Host& host, const Data& data) {
    Data items = items_of(data[0]);
    for (DatumPtr& item : items) item = stack || axis == 0 ? item : host.call(bring_forward, {item})[0];
    return Data{join_items(host, items, stack)};
  };
  const Value joined = call.suspend({{sequence}, {}, action})[0];
  return move_axis(joined, 0, moved_axis(joined));
}

}  // namespace castiron
