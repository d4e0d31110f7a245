#pragma once

#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include "gpu/architecture.h"
#include "gpu/cuda/driver.h"
#include "gpu/launch.h"

namespace sparsetile::gpu {

struct Card {
  /// The driver's own number for it.
  int handle = 0;
  std::string name;
  std::size_t memory_bytes = 0;
  /// As the driver reports it.
  DeviceFacts real;
  /// As plans see it, unless there is a refusal.
  DeviceFacts planned;
  /// Why calls cannot use it.
  std::exception_ptr refusal;

  Target target() const { return {planned.architecture, real.architecture}; }
};

/// Every visible card, supported or not. Creates no context. Throws as `driver` does.
const std::vector<Card>& cards();

/// Lets this thread make, while some stream is being captured, the calls that would fail the
/// capture because a graph cannot replay them. Set-up happens once, so it needs no replay.
class SetUpScope {
 public:
  SetUpScope() { driver().exchange_capture_mode(&mode_); }
  ~SetUpScope() { driver().exchange_capture_mode.status(&mode_); }
  SetUpScope(const SetUpScope&) = delete;
  SetUpScope& operator=(const SetUpScope&) = delete;

 private:
  CaptureMode mode_ = CaptureMode::kRelaxed;
};

/// Frees a handle for a destructor. A failure is dropped: it means that the context has failed,
/// which the next call reports, or that the process is ending.
void release(int device, DriverCall<void*> Driver::*destroy, void* handle) noexcept;

}  // namespace sparsetile::gpu
