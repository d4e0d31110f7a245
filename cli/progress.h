#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

namespace sparsetile::cli {

/// Says on standard error what is under way, once the work has taken a while. A terminal gets one
/// line that is rewritten and cleared at the end; a log gets a line every few seconds.
class Progress {
 public:
  explicit Progress(std::string subject);

  void set_stage(std::string stage);

 private:
  void report(const std::stop_token& stop);

  std::string subject_;
  std::string stage_;
  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::jthread reporter_;
};

}  // namespace sparsetile::cli
