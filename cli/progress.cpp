#include "progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

namespace sparsetile::cli {

Progress::Progress(std::string subject)
    : subject_(std::move(subject)),
      reporter_([this](const std::stop_token& stop) { report(stop); }) {}

void Progress::set_stage(std::string stage) {
  const std::scoped_lock lock(mutex_);
  stage_ = std::move(stage);
}

void Progress::report(const std::stop_token& stop) {
  constexpr const char* kClearLine = "\r\x1b[K";
  const bool terminal = ::isatty(STDERR_FILENO) != 0;
  const std::chrono::seconds period(terminal ? 1 : 3);
  std::chrono::seconds elapsed(0);
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
    elapsed += period;
    const std::string line = fmt::format("{}{}: {} ({} s){}", terminal ? kClearLine : "", subject_,
                                         stage_, elapsed.count(), terminal ? "" : "\n");
    std::fputs(line.c_str(), stderr);
  }
  if (terminal && elapsed.count() > 0) std::fputs(kClearLine, stderr);
}

}  // namespace sparsetile::cli
