// The ops, their attributes, and the table that says what each one is.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/dim.hpp"
#include "ir/function.hpp"
#include "ir/tensor.hpp"

namespace castiron {

// Operands of a pointwise op have its shape: broadcasting and promotion are nodes of their own. Every
// symbolic size is positive, and only a source is ever empty; the builder sees to both.
enum class Op : uint8_t {
  Input,      // Position
  Constant,   // Tensor
  Weight,     // RecipePtr: a constant that a refit can replace, so passes do not read its values
  Sizes,      // Shape: a small integer tensor whose elements are symbolic
  Empty,      // has no elements
  Iota,       // Position: each element is its own position along that axis
  Unary,      // Function
  Binary,     // Function
  Select,     // (condition, if_true, if_false)
  Cast,       //
  Reshape,    //
  Transpose,  // Axes: result axis i is operand axis axes[i]
  Broadcast,  // stretches axes of size 1; the rank stays
  Slice,      // SliceAttributes
  Pad,        // Shape: how much comes before each axis. (x, scalar fill)
  Concat,     // Position: the axis
  Gather,     // GatherAttributes. (data, one integer tensor of the result's shape for each axis of data)
  Reduce,     // ReduceAttributes. Reduced axes stay, with size 1. Here and below, halves sum in float32
  Bitcast,    // the same bits, as another dtype of the same width
  Sequence,   // an Opaque list of its operands. It is gone once the import ends
  Result,     // Position: that result of its operand, whose own value is result 0
  Plugin,     // PluginCallPtr: a user's own kernel
  Scan,       // Function: running results along the middle axis of [outer, length, inner]
  Sort,       // for int32 or int64 [rows, length], the positions of the least [rows, count], stably in order
  Scatter,    // maybe a Function. (data [rows, width], int64 rows [n] that are in range, updates [n, width])
  // RecurrentAttributes. (the input's share of the gates [time, batch, passes, gates * size], weights
  // [passes, gates * size, size], the first state [batch, passes, size], a float32 bias on the state's share
  // [passes, gates * size]; for an LSTM the first float32 memory; maybe int64 lengths [batch], beyond which a
  // state holds). The state at each time, [time, batch, passes, size]; an LSTM's last memory follows as one
  // more.
  Recurrent,
  // RoiAttributes. (image [batch, height, width, channels], [boxes, 4] of each first bin's top, left, height
  // and width in the widened dtype, int64 images [boxes] that are in range) to [boxes, rows, columns,
  // channels].
  RoiAlign,
  // Greedy non-maximum suppression. (float32 boxes [sets, count, 4] as two opposite corners, int32 keys
  // [lists, count], a float32 overlap [1]; maybe int64 groups [sets, count]). Neighbouring lists share a set.
  // Boxes are taken stably in the order of their keys, but never with the key INT32_MAX. One is kept unless
  // its intersection over union with a kept one of its group is above the overlap. The int32 positions
  // [lists, room] of the first that are kept, and then -1.
  Nms,
  MatMul,  // [..., m, k] by [k, n], or by [..., k, n] with the same leading axes
  Conv,    // Window. [batch, space..., channels] by [filters, window..., channels / groups]
  Pool,    // Window. Sums or maxima over [batch, space..., channels]; padding takes no part
  // Composites, each with one decomposition.
  Softmax,    // ReduceAttributes
  LayerNorm,  // NormAttributes, without scale or shift
  RmsNorm,    // NormAttributes
  TopK,       // Function, Maximum or Minimum. As Sort, for float32 of which NaN is the largest
  // AttentionAttributes. (q, k, v) as [batch, heads, length, size]; maybe a float32 bias on the scores; and
  // with it maybe a bool `kept`, false where the bias replaces the score instead of being added to it. For a
  // kernel of halves, lay_out_masks may give the bias their dtype, and add a uint8 MaskTile for each tile.
  Attention,
  // SegmentAttributes. (start, int64 segments [n] that are in range, table [rows, width]; maybe int64 picks
  // [n] below `rows`; and with them maybe weights [n]). For each i in order, row segments[i] of the result
  // takes in table[picks[i]] * weights[i], unless that pick is negative. `start` has the result's shape, or
  // is [1, 1].
  SegmentReduce,
  // (a [..., k], b [n, k], a's zero point [] or [..., 1], b's [] or [n]), of int8 or uint8. The exact int32
  // sums of the products of the operands less their zero points.
  IntegerMatMul,
  // Window. Likewise for the operands of a Conv, whose padding stands for the image's one zero point.
  IntegerConv,
  // BlockAttributes. (float32 a [..., k], uint8 codes [n, bytes], float32 scales [n, blocks]; maybe zero
  // points like the scales). `a` by the transpose of (codes - zero points) * scales, where the codes may run
  // past k.
  QuantizedMatMul,
  // (a [..., k], b [n, k], float32 scales [n], float32 offsets [n]). The sums of the products of codes, times
  // the scales, plus the offsets, as floats. Either `a` is int8 or uint8 and `b` int8, or `a` is
  // float8_e4m3fn and `b` has such bits as uint8.
  ScaledMatMul,
  // Window. Likewise for the operands of a Conv.
  ScaledConv,
  // (rows [count, k], matrices [groups, n, k], int64 ends [groups]). The rows from ends[i - 1], or 0, up to
  // ends[i] by the transpose of matrix i. The last end is `count`, and none is greater.
  GroupedMatMul,
  // [rows..., elements, parts] to [rows..., bins, parts], unscaled. Its Shape is the length, to which the
  // elements are padded with zeros, and the sign of the exponent. With one part a signal is real.
  Fourier,
};

using Axes = std::vector<int>;

struct Position {
  int value = 0;
  bool operator==(const Position&) const = default;
};

struct SliceAttributes {
  Shape starts;
  Extents steps;
  bool operator==(const SliceAttributes&) const = default;
};

struct GatherAttributes {
  // A checked index counts from the end if negative, and is an InputError if out of range. An unchecked one
  // is in range by construction.
  bool checked = true;
  bool operator==(const GatherAttributes&) const = default;
};

struct ReduceAttributes {
  Function function = Function::Add;
  Axes axes;  // ascending
  bool operator==(const ReduceAttributes&) const = default;
};

struct NormAttributes {
  Axes axes;
  double epsilon = 0;
  bool operator==(const NormAttributes&) const = default;
};

// One entry for each spatial axis. The padding after an axis follows from the result's size.
struct Window {
  Extents size;
  Extents strides;
  Extents dilations;
  Shape padding;
  int64_t groups = 1;
  Function function = Function::Add;
  // Whether sums of whole numbers must come out whole, which rules out Winograd's method and the FFT.
  bool is_exact = false;
  bool operator==(const Window&) const = default;
};

struct AttentionAttributes {
  double scale = 1;
  // If causal, a key later than query + causal_offset has `future_bias` in place of the bias operand.
  bool causal = false;
  Dim causal_offset;
  double future_bias = 0;
  // Whether a row has zero weights, and not NaN, when its scores are all minus infinity.
  bool zero_masked_rows = false;
  // Whether every row whose softmax is NaN has.
  bool zero_nan_rows = false;
  // Whether `future_bias` replaces a score. If it is added, a NaN in the score survives.
  bool future_replaces = false;
  // If positive, each scaled score becomes cap * tanh(score / cap) before it meets a mask.
  double cap = 0;
  bool operator==(const AttentionAttributes&) const = default;
};

// What the masks do to a square of scores.
struct MaskTile {
  enum : uint8_t {
    Hidden,  // each bias is minus infinity
    Faint,   // none is above faint_bias()
    Mixed,   //
    Plain,   // they change nothing
  };
  static constexpr int64_t size = 64;

  // An added bias that outweighs any score. In float16 the lowest number does, as larger scores would
  // overflow.
  static constexpr double faint_bias(DType dtype) { return dtype == DType::Float16 ? -65504 : -1e30; }
};

struct RecurrentAttributes {
  // An LSTM's gates are the input, forget, candidate and output. A GRU's are the update, reset and candidate,
  // and it resets after the product. A plain cell has a tanh.
  enum class Cell : uint8_t { Plain, Gru, Lstm };

  Cell cell = Cell::Lstm;
  uint32_t reversed = 0;  // a bit for each pass that runs backwards in time

  int gates() const { return cell == Cell::Plain ? 1 : cell == Cell::Gru ? 3 : 4; }
  size_t lengths_operand() const { return cell == Cell::Lstm ? 5 : 4; }
  bool operator==(const RecurrentAttributes&) const = default;
};

struct RoiAttributes {
  int64_t samples = 0;  // along each side of a bin; if 0, one for each pixel that it spans
  // Of the weighted pixels of all samples, as ONNX has it. Else the mean of the samples.
  bool takes_maximum = false;
  bool operator==(const RoiAttributes&) const = default;
};

struct SegmentAttributes {
  Function function = Function::Add;
  bool is_sorted = false;  // whether the segments are known never to descend
  bool operator==(const SegmentAttributes&) const = default;
};

// How weights are quantized in blocks along the depth of a matmul.
struct BlockAttributes {
  // UInt4, with the first of each pair in the low bits; UInt8; or Float8E4M3FN. Unless it is given, the zero
  // point of integers is the middle of their range.
  DType codes = DType::UInt8;
  int64_t size = 0;  // of a block: a multiple of 8
  // Whether a kernel may round each block of the other operand to 8 bits.
  bool may_round = false;
  // Whether one bfloat16 [n, blocks, 2] takes the place of 4-bit codes' scales and zero points, in half their
  // bytes. It has the values of each block's first and last code.
  bool has_ends = false;
  bool operator==(const BlockAttributes&) const = default;
};

struct PluginCall;
using PluginCallPtr = std::shared_ptr<const PluginCall>;

struct Recipe;
using RecipePtr = std::shared_ptr<const Recipe>;

using Attributes =
    std::variant<std::monostate, Position, Tensor, RecipePtr, Shape, Function, Axes, SliceAttributes,
                 GatherAttributes, ReduceAttributes, NormAttributes, Window, RecurrentAttributes,
                 RoiAttributes, AttentionAttributes, SegmentAttributes, BlockAttributes, PluginCallPtr>;

// As a listing shows them.
std::string describe(const Attributes& attributes);
// Whether they depend on a call's sizes.
bool has_symbols(const Attributes& attributes);

enum class OpClass : uint8_t {
  Source,     // has no operands
  Pointwise,  //
  View,       // each element is one element of its only operand
  Fusible,    // like those above, it is computed inside whichever kernel needs it
  Handle,     // computes nothing
  // The rest are anchors: each is the heart of a kernel of its own.
  External,   // we know only its types, and every back end calls it
  Ordered,    // it walks its operands in a way that no other ops can say, so every back end has a kernel
  Primitive,  // the reference back end runs it as it is; the others decompose it where they have no kernel
  Composite,  // its decomposition defines it
};

struct Node;

struct OpInfo {
  enum class ResultType : uint8_t { OfFirstOperand, Own };

  Op op;
  std::string_view name;
  OpClass kind;
  ResultType result_type;  // which says what a pass gets when it changes the operands' dtype
  bool (*is_well_typed)(const Node& node);
  int results = 1;
};

// A row for each op, in the enum's order. builder/decompose.cpp has their decompositions.
extern const OpInfo op_table[];

inline const OpInfo& info(Op op) { return op_table[static_cast<int>(op)]; }
inline std::string to_string(Op op) { return std::string(info(op).name); }

inline bool is_pointwise(Op op) { return info(op).kind == OpClass::Pointwise; }
inline bool is_view(Op op) { return info(op).kind == OpClass::View; }
inline bool is_ordered(Op op) { return info(op).kind == OpClass::Ordered; }
// Its first operand's rows meet a matrix [n, k] of codes, and its others have something for each of those n.
inline bool is_packed_matmul(Op op) { return op == Op::QuantizedMatMul || op == Op::ScaledMatMul; }
inline bool is_scaled_product(Op op) { return op == Op::ScaledMatMul || op == Op::ScaledConv; }
inline bool is_decomposable(Op op) {
  return info(op).kind == OpClass::Primitive || info(op).kind == OpClass::Composite;
}
inline bool is_anchor(Op op) {
  return info(op).kind == OpClass::External || is_ordered(op) || is_decomposable(op);
}

// Raises InternalError unless the node obeys its op's typing rule. Graph::add calls it on every node, so
// a converter's or a pass's mistake surfaces where it is made.
void verify(const Node& node);

}  // namespace castiron
