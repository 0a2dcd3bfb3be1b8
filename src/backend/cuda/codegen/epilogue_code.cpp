#include "backend/cuda/codegen/epilogue_code.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace castiron::cuda {

EpilogueCode::EpilogueCode(const Loop& epilogue, int lanes)
    : writer_(epilogue, epilogue.inner[0], lanes, true) {
  const auto define_variables = [&] {
    writer_.define_variables(writer_.loop().outer, "row");
    writer_.define_variables(writer_.loop().inner, "column");
  };
  std::vector<int> by_column;
  std::vector<int> by_row;
  for (int i = 0; i < std::ssize(epilogue.code); ++i) {
    if (!writer_.is_independent_load(i)) continue;
    const auto varies = [&](const Dim& row) { return epilogue.code[i].index.mentions(row); };
    (std::ranges::any_of(epilogue.outer, varies) ? by_row : by_column).push_back(i);
  }
  writer_.define_variables(writer_.loop().inner, "column");
  const std::string column_fields = writer_.fetch(by_column, "fetched.by_column");
  const std::string fetch_by_column = writer_.take_body();
  define_variables();
  const std::string row_fields = writer_.fetch(by_row, "fetched.by_row");
  const std::string fetch_by_row = writer_.take_body();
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
      "constexpr int lanes = {};\nstruct ByColumn {{\n{}}};\nstruct ByRow {{\n{}}};\n"
      "struct Fetched {{\n  ByColumn by_column;\n  ByRow by_row;\n}};\n"
      "__forceinline__ void fetch_by_column(const Arguments& args, Index column, Fetched& fetched) {{\n{}}}\n"
      "__forceinline__ void fetch_by_row(const Arguments& args, Index row, Index column, Fetched& fetched) "
      "{{\n{}}}\n"
      "__forceinline__ void fetch(const Arguments& args, Index row, Index column, Fetched& fetched) {{\n"
      "  fetch_by_column(args, column, fetched), fetch_by_row(args, row, column, fetched);\n}}\n"
      "__forceinline__ void finish(const Arguments& args, Index row, Index column, const Fetched& fetched,\n"
      "                            const {}* sums) {{\n{}}}\n",
      lanes, column_fields, row_fields, fetch_by_column, fetch_by_row, type_name(sum_dtype),
      writer_.take_body());
}

}  // namespace castiron::cuda
