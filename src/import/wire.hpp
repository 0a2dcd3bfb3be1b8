// Protobuf fields, read with their wire types checked: protozero itself only asserts them.
#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>
#include <string>
#include <vector>

#include "support/utf8.hpp"

namespace castiron {

class Message {
 public:
  explicit Message(protozero::data_view bytes) : reader_(bytes) {}

  // Moves to the next field, which must then be read or skipped. Gives its number, or 0 at the end.
  uint32_t next() { return reader_.next() ? reader_.tag() : 0; }
  void skip() { reader_.skip(); }

  protozero::data_view bytes() { return expect(Wire::length_delimited).get_view(); }
  std::string string() { return as_utf8(std::string(bytes())); }
  int64_t integer() { return expect(Wire::varint).get_int64(); }
  float single() { return expect(Wire::fixed32).get_float(); }
  double real() { return expect(Wire::fixed64).get_double(); }

  // A repeated field may come packed, or one element at a time.
  void append_integers(std::vector<int64_t>& to) {
    if (!is_packed()) return to.push_back(integer());
    for (const int64_t value : reader_.get_packed_int64()) to.push_back(value);
  }
  void append_singles(std::vector<double>& to) {
    if (!is_packed()) return to.push_back(single());
    for (const float value : reader_.get_packed_float()) to.push_back(value);
  }
  void append_doubles(std::vector<double>& to) {
    if (!is_packed()) return to.push_back(real());
    for (const double value : reader_.get_packed_double()) to.push_back(value);
  }

 private:
  using Wire = protozero::pbf_wire_type;

  bool is_packed() const { return reader_.wire_type() == Wire::length_delimited; }

  protozero::pbf_reader& expect(Wire type) {
    if (reader_.wire_type() != type) throw protozero::unknown_pbf_wire_type_exception();
    return reader_;
  }

  protozero::pbf_reader reader_;
};

// A key and its value.
inline std::pair<std::string, std::string> read_entry(Message message) {
  std::pair<std::string, std::string> entry;
  while (const uint32_t field = message.next()) (field == 1 ? entry.first : entry.second) = message.string();
  return entry;
}

}  // namespace castiron
