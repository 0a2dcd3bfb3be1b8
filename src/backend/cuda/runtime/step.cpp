#include "backend/cuda/runtime/step.hpp"

#include "support/arithmetic.hpp"
#include "support/error.hpp"

namespace castiron::cuda {

void Grid::launch(const Frame& frame, std::initializer_list<const void*> arguments) const {
  if (blocks > INT32_MAX)
    fail(Fault::Device, "a kernel would need {} blocks, more than CUDA allows. Try a smaller batch.", blocks);
  const auto rows = static_cast<unsigned>(cluster);
  LaunchAttribute attributes[] = {{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}},
                                  {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {1, rows, 1}}};
  const auto first = frame.has_pdl ? 0U : 1U;
  const LaunchConfig config{{static_cast<unsigned>(blocks), rows, 1},
                            {static_cast<unsigned>(threads), 1, 1},
                            static_cast<unsigned>(shared_bytes),
                            frame.stream,
                            attributes + first,
                            (cluster > 1 ? 2U : 1U) - first};
  driver().launch(&config, function, const_cast<void**>(arguments.begin()), nullptr);
}

int64_t threads_to_be_alone(Handle function) {
  int registers = 0;
  driver().get_function_attribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
  const int64_t warps = 4 * (512 / round_up(registers, 8));
  return 32 * (warps / 2 + 1);
}

}  // namespace castiron::cuda
