#include "backend/cuda/codegen/epilogue_code.hpp"

#include "support/text.hpp"

namespace castiron::cuda {

EpilogueCode::EpilogueCode(const Loop& epilogue, int lanes)
    : writer_(epilogue, epilogue.inner[0], lanes, true) {
  const auto define_variables = [&] {
    writer_.define_variables(writer_.loop().outer, "row");
    writer_.define_variables(writer_.loop().inner, "column");
  };
  define_variables();
  const std::string fields = writer_.fetch_independent_loads();
  const std::string fetch = writer_.take_body();
  define_variables();
  CodeWriter::Lanes sums;
  for (int lane = 0; lane < lanes; ++lane) sums.push_back(text("sums[{}]", lane));
  DType sum_dtype = DType::Float32;
  for (int i = 0; i < std::ssize(epilogue.code); ++i) {
    if (epilogue.code[i].kind != Instruction::Kind::Accumulator) continue;
    writer_.supply(i, sums);
    sum_dtype = epilogue.code[i].dtype;
  }
  writer_.store("true");
  functions_ = text(
      "constexpr int lanes = {};\nstruct Fetched {{\n{}}};\n"
      "__forceinline__ void fetch(const Arguments& args, Index row, Index column, Fetched& fetched) "
      "{{\n{}}}\n"
      "__forceinline__ void finish(const Arguments& args, Index row, Index column, const Fetched& fetched,\n"
      "                            const {}* sums) {{\n{}}}\n",
      lanes, fields, fetch, type_name(sum_dtype), writer_.take_body());
}

}  // namespace castiron::cuda
