#include "support/backend.h"

#include <cstdlib>

#include "gpu/launch.h"
#include "sparsetile/error.h"

namespace sparsetile::test {
namespace {

constexpr int kCpuProcessors = 4;
/// No card has so few multiprocessors.
constexpr int kModelProcessors = 8;

/// Empty when the GPU works.
std::string why_no_gpu() {
  try {
    gpu::device_facts(0);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Backend backend) {
  return stream << (backend == Backend::kCpu ? "Cpu" : "Gpu");
}

void BackendTest::SetUp() {
  if (!on_gpu()) return;
  const std::string reason = why_no_gpu();
  if (reason.empty()) return;
  const char* required = std::getenv("SPARSETILE_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << reason;
  GTEST_SKIP() << reason;
}

std::int64_t BackendTest::processors() {
  return on_gpu() ? gpu::device_facts(0).multiprocessors : kCpuProcessors;
}

int BackendTest::seeds(int few, int many) {
  return on_gpu() && processors() <= kModelProcessors ? few : many;
}

}  // namespace sparsetile::test
