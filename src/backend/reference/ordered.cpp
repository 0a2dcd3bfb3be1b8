// The ops that are defined by a walk through their operands, rather than element by element.
#include <algorithm>
#include <numeric>

#include "backend/reference/operations.hpp"
#include "ir/box.hpp"
#include "support/cancel_meter.hpp"

namespace castiron::reference {
namespace {

void scan(Function function, const Tensor& x, Tensor& result) {
  const int64_t length = x.shape()[1];
  const int64_t inner = x.shape()[2];
  const DType wide = is_float(x.dtype()) ? DType::Float64 : x.dtype();
  CancelMeter meter;
  for (int64_t line = 0; line < x.count() / length; ++line) {
    Scalar total;
    for (int64_t step = 0; step < length; ++step) {
      const int64_t offset = (line / inner * length + step) * inner + line % inner;
      total = step == 0 ? x.at(offset).cast(wide) : compute(function, total, x.at(offset).cast(wide));
      result.set(offset, total.cast(x.dtype()));
      meter.add(1);
    }
  }
}

void sort(const Tensor& keys, Tensor& result) {
  const int64_t length = keys.shape()[1];
  const int64_t count = result.shape()[1];
  CancelMeter meter;
  for (int64_t row = 0; row < keys.shape()[0]; ++row) {
    std::vector<int64_t> positions(length);
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::stable_sort(positions, {}, [&](int64_t i) {
      meter.add(1);
      return keys.at(row * length + i).integer();
    });
    for (int64_t i = 0; i < count; ++i)
      result.set(row * count + i, Scalar::from_integer(DType::Int64, positions[i]));
  }
}

void suppress(const std::vector<Tensor>& operands, Tensor& result) {
  const Tensor& keys = operands[1];
  const int64_t lists = keys.shape()[0];
  const int64_t count = keys.shape()[1];
  const int64_t room = result.shape()[1];
  Tensor order(DType::Int64, keys.shape());
  sort(keys, order);
  CancelMeter meter;
  for (int64_t list = 0; list < lists; ++list) {
    const int64_t first = list / (lists / operands[0].shape()[0]) * count;
    const auto* corners = reinterpret_cast<const float*>(operands[0].data()) + 4 * first;
    const auto group_of = [&](int64_t box) {
      return operands.size() > 3 ? operands[3].at(first + box).integer() : 0;
    };
    Extents kept;
    for (int64_t i = 0; i < count && std::ssize(kept) < room; ++i) {
      const int64_t box = order.at(list * count + i).integer();
      const auto hides = [&](int64_t better) {
        meter.add(1);
        return group_of(better) == group_of(box) &&
               intersection_over_union(Box(corners + 4 * box), Box(corners + 4 * better)) >
                   operands[2].at(0).real();
      };
      if (keys.at(list * count + box).integer() != INT32_MAX && std::ranges::none_of(kept, hides))
        kept.push_back(box);
    }
    kept.resize(room, -1);
    for (int64_t i = 0; i < room; ++i)
      result.set(list * room + i, Scalar::from_integer(DType::Int32, kept[i]));
  }
}

void scatter(const Function* function, const Tensor& rows, const Tensor& updates, Tensor& result) {
  const int64_t width = updates.shape()[1];
  CancelMeter meter;
  for (int64_t i = 0; i < updates.count(); ++i) {
    meter.add(1);
    const int64_t offset = rows.at(i / width).integer() * width + i % width;
    result.set(offset,
               function != nullptr ? compute(*function, result.at(offset), updates.at(i)) : updates.at(i));
  }
}

}  // namespace

void evaluate_ordered(const Node& node, const std::vector<Tensor>& operands, Tensor& result) {
  if (node.op == Op::Scan) return scan(node.get<Function>(), operands[0], result);
  if (node.op == Op::Sort) return sort(operands[0], result);
  if (node.op == Op::Nms) return suppress(operands, result);
  if (node.op == Op::Recurrent) return evaluate_recurrent(node.get<RecurrentAttributes>(), operands, result);
  if (node.op == Op::RoiAlign) return evaluate_roi_align(node.get<RoiAttributes>(), operands, result);
  result = operands[0].copy();
  scatter(std::get_if<Function>(&node.attributes), operands[1], operands[2], result);
}

}  // namespace castiron::reference
