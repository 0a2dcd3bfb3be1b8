#include "support/log.hpp"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace castiron {
namespace {

LogSink& sink() {
  static LogSink current = [](LogLevel, const std::string& message) {
    std::fprintf(stderr, "castiron: %s\n", message.c_str());
  };
  return current;
}

LogLevel requested_level() {
  const char* variable = std::getenv("CASTIRON_LOG");
  const std::string_view name = variable != nullptr ? variable : "";
  if (name == "info") return LogLevel::Info;
  if (name == "debug") return LogLevel::Debug;
  if (name == "graph") return LogLevel::Graph;
  return LogLevel::Warning;
}

}  // namespace

void set_log_sink(LogSink new_sink) { sink() = std::move(new_sink); }

bool logs(LogLevel level) {
  static const LogLevel requested = requested_level();
  return level <= requested;
}

void write_log(LogLevel level, const std::string& message) { sink()(level, message); }

}  // namespace castiron
