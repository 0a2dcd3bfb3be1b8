#include "import/model.hpp"

#include "import/file_kind.hpp"
#include "import/iron/file.hpp"
#include "import/onnx/notes.hpp"
#include "import/onnx/reader.hpp"
#include "import/tensorflow/reader.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

[[noreturn]] void needs_framework(FileKind kind, const std::string& subject) {
  fail(Fault::Unsupported,
       "{} is {}, which only its own framework can open, from a path. Make an engine file of it with "
       "`castiron build MODEL -o model.iron`, and load that.",
       subject, description_of(kind));
}

}  // namespace

Model read_model_file(const std::string& path) {
  const FoundModel found = find_model(path);
  switch (found.kind) {
    case FileKind::Iron: return iron::read_file(found.path);
    case FileKind::GraphDef: return {tensorflow::read_file(found.path)};
    // The ONNX reader can best say what is wrong with the rest, such as that it is truncated.
    case FileKind::Unknown:
    case FileKind::Onnx:
      return {onnx::read_file(found.path), onnx::read_notes(MappedFile(found.path).bytes())};
    default: needs_framework(found.kind, quote(found.path));
  }
}

Model read_model_bytes(std::span<const std::byte> bytes) {
  const std::string subject = "the model";
  switch (const FileKind kind = identify(bytes, subject)) {
    case FileKind::Iron: return iron::read_bytes(bytes);
    case FileKind::GraphDef: return {tensorflow::read_bytes(bytes)};
    case FileKind::Unknown:
    case FileKind::Onnx: return {onnx::read_bytes(bytes), onnx::read_notes(bytes)};
    default: needs_framework(kind, subject);
  }
}

}  // namespace castiron
