#include "support/cancel.hpp"

#include <utility>

namespace castiron {
namespace {

thread_local CancelWatch* innermost = nullptr;

}  // namespace

CancelWatch::CancelWatch() : outer_(std::exchange(innermost, this)) {}

CancelWatch::~CancelWatch() { innermost = outer_; }

void check_cancelled() {
  if (innermost != nullptr) innermost->poll();
}

}  // namespace castiron
