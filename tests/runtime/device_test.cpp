// The runtime on a real card.

#include <gtest/gtest.h>

#include <cstdint>
#include <future>
#include <vector>

#include "gpu/memory.h"
#include "gpu/timing.h"
#include "small_kernels.h"
#include "sparsetile/error.h"

namespace sparsetile::gpu {
namespace {

constexpr int kDevice = 0;
constexpr std::uint32_t kThreads = 128;

class GpuRuntime : public testing::Test {
 protected:
  void SetUp() override {
    if (const CudaInfo cuda = info().cuda; !cuda.available) {
      const char* required = std::getenv("SPARSETILE_REQUIRE_GPU");
      ASSERT_STRNE(required, "1") << cuda.reason;
      GTEST_SKIP() << cuda.reason;
    }
    counter_ = Buffer(kDevice, sizeof(std::uint32_t));
    fill_bytes(kDevice, counter_.data(), 0, counter_.bytes());
  }

  /// Each test has its own amount, so that it is the first to load its kernel.
  void add(int amount, void* stream, const Grid& grid = {}) const {
    const Kernel& kernel = load_kernel(test::adding_kernel(amount), kDevice);
    const DeviceScope scope(kDevice);
    void* words = counter_.data();
    launch(kernel, grid, static_cast<const void*>(&words), stream);
  }

  std::uint32_t count() const {
    std::uint32_t value = 0;
    copy_to_host(kDevice, &value, counter_.data(), sizeof(value));
    return value;
  }

  Buffer counter_;
};

TEST_F(GpuRuntime, LaunchesWithAllTheSharedMemory) {
  const std::uint32_t start = 5;
  copy_to_device(kDevice, counter_.data(), &start, sizeof(start));
  add(1, nullptr, {.blocks = 3, .shared_bytes = device_facts(kDevice).shared_bytes});
  add(1, nullptr, {.blocks = 0});
  EXPECT_EQ(count(), start + 3 * kThreads);
}

TEST_F(GpuRuntime, LoadsAKernelDuringCapture) {
  const Stream stream(kDevice);
  const Graph graph(stream, [&](void* captured) {
    zero_words(counter_.data(), 1, captured);
    add(2, captured);
  });
  EXPECT_EQ(count(), 0U);
  graph.replay(stream);
  graph.replay(stream);
  EXPECT_EQ(count(), 2 * kThreads);
}

TEST_F(GpuRuntime, AStreamOutlivesAFailedCapture) {
  const Stream stream(kDevice);
  EXPECT_THROW(Graph(stream, [](void*) { throw InvalidArgument("refused"); }), InvalidArgument);
  add(3, stream.handle());
  EXPECT_EQ(count(), 3 * kThreads);
}

TEST_F(GpuRuntime, LaunchesFromThreadsThatHaveNoContext) {
  std::vector<std::future<void>> threads(8);
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] { add(4, nullptr); });
  }
  for (std::future<void>& thread : threads) thread.get();
  EXPECT_EQ(count(), threads.size() * 4 * kThreads);
}

TEST_F(GpuRuntime, TimingReplaysTheWorkAfterOneWarmUp) {
  const Enqueue work = [&](void* stream) { add(5, stream); };
  EXPECT_GT(median_seconds(kDevice, work, 3), 0.0);
  EXPECT_EQ(count(), (1 + 3) * 5 * kThreads);
}

TEST_F(GpuRuntime, RunningOutOfMemoryIsAnError) {
  EXPECT_THROW(Buffer(kDevice, std::size_t{1} << 46), DeviceError);
  EXPECT_EQ(count(), 0U);
}

}  // namespace
}  // namespace sparsetile::gpu
