#include "hosts/triton/batch.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <set>
#include <tuple>

#include "hosts/triton/status.hpp"

namespace castiron::triton {
namespace {

using Sizes = std::span<const int64_t>;

bool is_padded(const Port& port, size_t axis, const Config& config) {
  return axis > 0 && !config.pad_axis.empty() && port.shape && axis < port.shape->size() &&
         (*port.shape)[axis].name == config.pad_axis;
}

Shape resized(Shape shape, const Port& port, const Config& config, int64_t rows, int64_t length) {
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = axis == 0 ? rows : is_padded(port, axis, config) ? length : shape[axis];
  return shape;
}

size_t row_bytes(Sizes shape, size_t element) {
  return std::accumulate(shape.begin() + 1, shape.end(), element, std::multiplies<>());
}

// Copies the corner that two dense tensors have in common.
void copy_corner(std::byte* to, Sizes to_shape, const std::byte* from, Sizes from_shape, size_t element) {
  const auto count = static_cast<size_t>(std::min(to_shape[0], from_shape[0]));
  const size_t to_step = row_bytes(to_shape, element);
  const size_t from_step = row_bytes(from_shape, element);
  if (count == 0 || to_step == 0 || from_step == 0) return;
  if (std::ranges::equal(to_shape.subspan(1), from_shape.subspan(1)))
    return static_cast<void>(std::memcpy(to, from, count * to_step));
  for (size_t i = 0; i < count; ++i)
    copy_corner(to + i * to_step, to_shape.subspan(1), from + i * from_step, from_shape.subspan(1), element);
}

// A request whose inputs disagree in their sizes runs alone, since padding would hide its mistake.
Member member_for(Request* request, const Config& config) {
  if (!config.has_rows || config.has_state) return {request};
  std::set<int64_t> rows;
  std::set<int64_t> lengths;
  std::vector<int64_t> key;
  for (size_t position = 0; position < config.inputs.size(); ++position) {
    const std::optional<Input>& input = request->inputs()[position];
    key.push_back(input ? 1 : 0);
    if (!input) continue;
    const Port& port = config.inputs[position];
    const Shape& shape = input->shape();
    if (shape.size() != port.shape->size()) return {request};
    rows.insert(shape[0]);
    for (size_t axis = 1; axis < shape.size(); ++axis) {
      if (is_padded(port, axis, config)) {
        lengths.insert(shape[axis]);
      } else {
        key.push_back(shape[axis]);
      }
    }
  }
  if (rows.size() != 1 || lengths.size() > 1 || rows.contains(0) || lengths.contains(0)) return {request};
  return {request, *rows.begin(), lengths.empty() ? 0 : *lengths.begin(), std::move(key)};
}

}  // namespace

std::vector<Batch> form_batches(const std::vector<Request*>& requests, const Config& config,
                                int64_t free_padding) {
  std::vector<Member> members;
  for (Request* request : requests) members.push_back(member_for(request, config));
  std::ranges::stable_sort(members, {},
                           [](const Member& member) { return std::tie(member.key, member.length); });
  std::vector<Batch> batches;
  int64_t rows = 0;
  int64_t useful = 0;
  for (Member& member : members) {
    rows += member.rows;
    useful += member.rows * member.length;
    const bool joins = !batches.empty() && !member.key.empty() && member.key == batches.back()[0].key &&
                       rows * member.length <= useful + useful / 4 + free_padding;
    if (!joins) {
      batches.emplace_back();
      rows = member.rows;
      useful = member.rows * member.length;
    }
    batches.back().push_back(std::move(member));
  }
  return batches;
}

int64_t rows_of(std::span<const Member> batch) {
  int64_t rows = 0;
  for (const Member& member : batch) rows += member.rows;
  return rows;
}

View merge_input(std::span<const Member> batch, const Config& config, size_t position, int64_t length,
                 Staging& staging) {
  const Port& port = config.inputs[position];
  const Shape shape =
      resized(batch[0].request->inputs()[position]->shape(), port, config, rows_of(batch), length);
  const size_t element = castiron_dtype_size(port.dtype);
  const size_t size = byte_size_of(port.dtype, shape);
  std::byte* const merged = staging.allocate(size);
  std::fill_n(merged, size, std::byte{0});
  std::byte* next = merged;
  for (const Member& member : batch) {
    const View own = member.request->inputs()[position]->view_for(host);
    copy_corner(next, shape, static_cast<const std::byte*>(own.data), own.shape, element);
    next += member.rows * row_bytes(shape, element);
  }
  return {merged, port.dtype, shape};
}

void check_output(const View& merged, const Port& port, const Config& config, int64_t rows, int64_t length) {
  if (merged.shape.empty() || merged.shape != resized(merged.shape, port, config, rows, length))
    refuse("output '" + port.name + "' does not have the rows and the length of the inputs");
  if (length == 0) return;
  // Any other free axis might hold padding, which could not be cut off.
  const auto is_known = [&](const Axis& axis) {
    const auto has_it = [&](const Port& input) {
      return std::ranges::count(*input.shape, axis.name, &Axis::name) > 0;
    };
    return axis.size >= 0 || (!axis.name.empty() && std::ranges::any_of(config.inputs, has_it));
  };
  if (!port.shape || port.shape->empty() ||
      !std::all_of(port.shape->begin() + 1, port.shape->end(), is_known))
    refuse("output '" + port.name + "' has an axis that may depend on the padding");
}

void deal_output(const View& merged, const Port& port, const Config& config, const Member& member,
                 int64_t first_row) {
  const Shape shape = resized(merged.shape, port, config, member.rows, member.length);
  const size_t element = castiron_dtype_size(merged.dtype);
  const auto* from =
      static_cast<const std::byte*>(merged.data) + first_row * row_bytes(merged.shape, element);
  const Buffer buffer = member.request->add_output(port.name, merged.dtype, shape, host);
  if (buffer.device == host) return copy_corner(buffer.data, shape, from, merged.shape, element);
  std::vector<std::byte> dense(buffer.size);
  copy_corner(dense.data(), shape, from, merged.shape, element);
  buffer.write(dense.data());
}

}  // namespace castiron::triton
