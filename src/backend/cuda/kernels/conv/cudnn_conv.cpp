// Convolutions through cuDNN's graph interface.
#include <algorithm>
#include <functional>

#include "backend/cuda/kernels/matmul/library_step.hpp"
#include "backend/geometry.hpp"

namespace castiron::cuda {
namespace {

constexpr int64_t scratch_limit = int64_t{256} << 20;
enum Role : int64_t { Input = 1, Filters, Result };

class Descriptor {
 public:
  explicit Descriptor(int kind) {
    Handle created = nullptr;
    dnn().create_descriptor(kind, &created);
    handle_ = Owned(created, [](Handle held) { dnn().destroy_descriptor.status(held); });
  }

  Handle get() const { return handle_.get(); }

  template <class T>
  Descriptor& set(int attribute, int type, const T& value) {
    dnn().set(get(), attribute, type, 1, &value);
    return *this;
  }
  Descriptor& set(int attribute, const Extents& numbers, int type = CUDNN_TYPE_INT64) {
    dnn().set(get(), attribute, type, std::ssize(numbers), numbers.data());
    return *this;
  }
  // Keeps the part alive.
  Descriptor& link(int attribute, const Descriptor& part) {
    parts_.push_back(part);
    return set(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }
  bool try_finish() const { return dnn().finalise.status(get()) == 0; }
  Descriptor& finish() {
    dnn().finalise(get());
    return *this;
  }

  template <class T>
  std::vector<T> read(int attribute, int type, std::vector<T> room) const {
    int64_t count = 0;
    dnn().get(get(), attribute, type, std::ssize(room), &count, room.data());
    room.resize(std::min(count, std::ssize(room)));
    return room;
  }

 private:
  std::vector<Descriptor> parts_;
  Owned handle_;
};

// cuDNN lists sizes with the channels second, whatever the layout.
Descriptor channels_last(Role role, DType dtype, int64_t count, const Extents& space, int64_t channels) {
  const int type = dtype == DType::Float32   ? CUDNN_DATA_FLOAT
                   : dtype == DType::Float16 ? CUDNN_DATA_HALF
                                             : CUDNN_DATA_BFLOAT16;
  Extents sizes = {count};
  sizes.insert(sizes.end(), space.begin(), space.end());
  sizes.push_back(channels);
  Extents strides = dense_strides(sizes);
  for (Extents* list : {&sizes, &strides}) std::rotate(list->begin() + 1, list->end() - 1, list->end());
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {role})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {16})
      .finish();
}

Descriptor operation_graph(const Geometry& conv, DType dtype, Handle library) {
  // Most engines want equal padding at both ends, which gives the same result whenever it gives the same
  // size.
  using Axis = Geometry::Axis;
  const auto after = [](const Axis& axis) {
    return std::clamp(axis.padding, axis.padding_after(), axis.padding_after() + axis.stride - 1);
  };
  const std::vector<Axis> axes = conv.axes();
  const auto each = [&](const auto& field) {
    Extents list;
    for (const Axis& axis : axes) list.push_back(std::invoke(field, axis));
    return list;
  };
  const Descriptor window =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
          .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {std::ssize(axes)})
          .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, each(&Axis::padding))
          .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, each(after))
          .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, each(&Axis::dilation))
          .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, each(&Axis::stride))
          .finish();
  const Descriptor operation =
      Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
          .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                channels_last(Input, dtype, conv.batch, each(&Axis::input), conv.channels))
          .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                channels_last(Filters, dtype, conv.filters, each(&Axis::size), conv.channels / conv.groups))
          .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                channels_last(Result, dtype, conv.batch, each(&Axis::output), conv.filters))
          .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, window)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F)
          .finish();
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, library)
      .finish();
}

// For float32, cuDNN's tensor-core engines round to TF32.
std::vector<int> unwanted_notes(const Kernel& kernel, const Setting& setting) {
  std::vector<int> notes = {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
                            CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
                            CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
  if (!is_half(kernel.dtype) && !setting.options.allow_tf32)
    notes.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  if (std::get<Window>(kernel.attributes).is_exact)
    notes.insert(notes.end(), {CUDNN_NUMERICAL_NOTE_FFT, CUDNN_NUMERICAL_NOTE_WINOGRAD});
  return notes;
}

// An engine that compiles at run time would stall a new shape.
bool is_acceptable(const Descriptor& configuration, const std::vector<int>& unwanted) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  configuration.read<Handle>(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, {engine.get()});
  const auto is_unwanted = [&](int note) { return std::ranges::count(unwanted, note) > 0; };
  return std::ranges::none_of(
             engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::vector<int>(16)),
             is_unwanted) &&
         std::ranges::count(
             engine.read(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, std::vector<int>(16)),
             CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

int64_t scratch_of(const Descriptor& plan) {
  return plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, Extents(1)).at(0);
}

std::optional<Descriptor> choose_plan(const Descriptor& graph, Handle library,
                                      const std::vector<int>& unwanted) {
  for (const int mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (!heuristic.try_finish()) continue;
    std::vector<Descriptor> configurations;
    std::vector<Handle> handles(48);
    for (Handle& handle : handles)
      handle = configurations.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
    const size_t count =
        heuristic.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles).size();
    for (const Descriptor& configuration : std::span(configurations).first(count)) {
      if (!is_acceptable(configuration, unwanted)) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, library)
          .link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
      if (plan.try_finish() && (mode == CUDNN_HEUR_MODE_FALLBACK || scratch_of(plan) <= scratch_limit))
        return plan;
    }
  }
  return std::nullopt;
}

class CudnnConv : public LibraryStep {
 public:
  CudnnConv(const Kernel& anchor, const Setting& given) : LibraryStep(anchor, given, false) {}

 private:
  Launch plan(const Planner& planner, const std::optional<View>& /*bias*/,
              const std::optional<View>& /*residual*/, Destination destination) const override;
};

Launch CudnnConv::plan(const Planner& planner, const std::optional<View>& /*bias*/,
                       const std::optional<View>& /*residual*/, Destination destination) const {
  if (!planner.dnn_handle) {
    planner.dnn_handle = make_library_handle(planner.device, dnn().create, dnn().destroy);
  }
  const Owned library = planner.dnn_handle;
  const Descriptor graph = operation_graph(Geometry(kernel, planner.binding), kernel.dtype, library.get());
  const auto plan = choose_plan(graph, library.get(), unwanted_notes(kernel, setting));
  if (!plan) return {};
  return {[this, destination, library, graph, chosen = *plan](const Frame& frame) {
            const auto address = [&](int buffer) { return static_cast<int64_t>(frame.buffers[buffer]); };
            const Descriptor arguments =
                Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                    .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {Input, Filters, Result})
                    .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                         {address(kernel.operands[0].buffer), address(kernel.operands[1].buffer),
                          address(destination.buffer)},
                         CUDNN_TYPE_VOID_PTR)
                    .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                         frame.workspace() + destination.scratch_offset)
                    .finish();
            dnn().set_stream(library.get(), frame.stream);
            dnn().execute(library.get(), chosen.get(), arguments.get());
          },
          destination.scratch_offset + scratch_of(*plan)};
}

bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  if (!(is_image_conv(node) || is_volume_conv(node)) || widened(node.type.dtype) != DType::Float32)
    return false;
  const auto& window = node.get<Window>();
  const auto is_padding = [](const Dim& amount) { return is_nonnegative(amount) == true; };
  // cuDNN takes groups with a long window, as in a speech model's positions, far slower than a batched matmul
  // does; and groups of one channel far slower than a depthwise convolution of repeated channels.
  const Shape& filters = node.inputs[1].shape();
  const bool is_better_repeated = is_image_conv(node) && window.groups > 1 && filters.back() == 1 &&
                                  filters[0].divisor() % 8 == 0 && checked_product(window.strides) <= 4;
  return !is_better_repeated && !is_depthwise(filters, window) &&
         std::ranges::all_of(window.padding, is_padding) &&
         (window.groups == 1 || std::ranges::max(window.size) < 32);
}

}  // namespace

const KernelProvider cudnn_conv{.contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
                                .weights = {WeightLayout::Order::DepthLast},
                                .accepts = accepts,
                                .make = make_step<CudnnConv>};

}  // namespace castiron::cuda
