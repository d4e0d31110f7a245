#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

#include "sparsetile/tensor.h"
#include "support/scoped_variable.h"

namespace sparsetile::test {

/// The GPU is a card or the host model, whichever the executable links.
enum class Backend : std::uint8_t { kCpu, kGpu };

std::ostream& operator<<(std::ostream& stream, Backend backend);

/// Skips on the GPU when there is none, or fails under SPARSETILE_REQUIRE_GPU=1.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;

  static bool on_gpu() { return GetParam() == Backend::kGpu; }
  static Device device() { return {on_gpu() ? DeviceType::kCuda : DeviceType::kCpu, 0}; }

  /// What sizes scale with: the GPU's multiprocessors, and a like figure on the CPU.
  static std::int64_t processors();

  /// How many seeds a property test takes. The host model is slow, and gets `few`.
  static int seeds(int few, int many);
};

/// Whether `call` throws an `ErrorType` whose message starts with the operation and holds `text`.
template <class ErrorType, class Call>
testing::AssertionResult refuses(const Call& call, std::string_view operation,
                                 std::string_view text) {
  try {
    call();
  } catch (const ErrorType& error) {
    const std::string_view message = error.what();
    if (message.starts_with(operation) && message.find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << '"' << message << "\" lacks \"" << text << '"';
  }
  return testing::AssertionFailure() << "no error, expected \"" << text << '"';
}

}  // namespace sparsetile::test

/// Names the tests `Suite.Test/Cpu` and `Suite.Test/Gpu`.
#define SPARSETILE_TEST_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), testing::PrintToStringParamName())
