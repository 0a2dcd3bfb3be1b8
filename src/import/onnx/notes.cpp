// Field numbers are those of onnx.proto.
#include "import/onnx/notes.hpp"

#include "import/wire.hpp"
#include "support/log.hpp"

namespace castiron::onnx {
namespace {

void read_graph_notes(Message graph, Notes& notes) {
  while (const uint32_t field = graph.next()) {
    switch (field) {
      case 2: notes.provenance["name"] = graph.string(); break;
      case 10: notes.provenance["graph_description"] = graph.string(); break;
      default: graph.skip();
    }
  }
}

}  // namespace

Notes read_notes(std::span<const std::byte> model) {
  Notes notes;
  try {
    Message message({reinterpret_cast<const char*>(model.data()), model.size()});
    while (const uint32_t field = message.next()) {
      switch (field) {
        case 2: notes.provenance["producer"] = message.string(); break;
        case 4: notes.provenance["domain"] = message.string(); break;
        case 5: notes.provenance["version"] = std::to_string(message.integer()); break;
        case 6: notes.provenance["description"] = message.string(); break;
        case 7: read_graph_notes(Message(message.bytes()), notes); break;
        case 14: notes.metadata.insert(read_entry(Message(message.bytes()))); break;
        default: message.skip();
      }
    }
  } catch (const protozero::exception&) {
    log_message(LogLevel::Info, "the model's metadata is damaged, and is left out");
  }
  return notes;
}

}  // namespace castiron::onnx
