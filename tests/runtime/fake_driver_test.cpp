// The runtime on machines that we do not have: this program links a stand-in for the driver.

#include "fake_driver.h"

#include <gmock/gmock.h>

#include <future>
#include <iostream>

#include "gpu/cuda/nvrtc.h"
#include "scratch.h"
#include "small_kernels.h"
#include "sparsetile/error.h"

namespace sparsetile::gpu {
namespace {

using test::adding_kernel;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Unlike `info`, it leaves the cards unread, so a test can still change them.
bool has_nvrtc() try {
  nvrtc();
  return true;
} catch (const DeviceError&) {
  return false;
}

/// A process opens the driver and NVRTC once, so each broken machine needs a new one.
void expect_unavailable(void (*break_machine)(), const char* reason) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [&] {
    break_machine();
    const CudaInfo cuda = info().cuda;
    try {
      load_kernel(adding_kernel(1), 0);
    } catch (const Error& error) {
      std::cerr << error.what();
      std::exit(!cuda.available && error.what() == "cuda: " + cuda.reason ? 0 : 1);
    }
  };
  EXPECT_EXIT(report(), testing::ExitedWithCode(0), HasSubstr(reason));
}

TEST(BrokenMachine, NoCard) {
  expect_unavailable([] { fake_driver().init_status = 100; }, "CUDA_ERROR_NO_DEVICE");
}

TEST(BrokenMachine, OldDriver) {
  expect_unavailable([] { fake_driver().version = 11080; }, "runs CUDA 11.8, expected 12.0");
}

TEST(BrokenMachine, OlderCardsOnly) {
  expect_unavailable([] { fake_driver().architectures[0] = 70; },
                     "cuda:0 (Card 0) is an sm_70 card, expected sm_80 (Ampere) or newer");
}

TEST(BrokenMachine, AnUnknownArchitectureIsForced) {
  expect_unavailable([] { setenv("SPARSETILE_ARCH", "ampere", 1); },
                     "SPARSETILE_ARCH is 'ampere', expected sm_80, sm_86");
}

TEST(BrokenMachine, ANewerArchitectureIsForced) {
  const auto force = [] {
    fake_driver().architectures[0] = 86;
    setenv("SPARSETILE_ARCH", "sm_89", 1);
  };
  expect_unavailable(force, "SPARSETILE_ARCH is sm_89, but cuda:0 (Card 0) is an sm_86 card");
}

TEST(BrokenMachine, NvrtcIsOlderThanTheCard) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  expect_unavailable([] { fake_driver().architectures[0] = 990; }, "cannot compile for sm_990");
}

TEST(BrokenMachine, MissingNvrtc) {
  expect_unavailable([] { setenv("SPARSETILE_NVRTC", "/missing/libnvrtc.so.13", 1); },
                     "names no NVRTC library (/missing/libnvrtc.so.13");
}

TEST(BrokenMachine, AnotherLibraryNamedAsNvrtc) {
  expect_unavailable([] { setenv("SPARSETILE_NVRTC", "libm.so.6", 1); }, "is not NVRTC 12.0");
}

/// Prints how an H100 runs as `architecture`, and ends the process.
void run_as(const char* architecture) {
  setenv("SPARSETILE_ARCH", architecture, 1);
  const CardInfo card = info().cuda.cards.at(0);
  std::cerr << card.path << " as " << card.planned_architecture << (card.forced ? ", forced" : "");
  const Kernel& kernel = load_kernel(adding_kernel(1), 0);
  const DeviceScope scope(0);
  const int limit = device_facts(0).shared_bytes;
  launch(kernel, {.shared_bytes = limit, .starts_early = true}, nullptr, nullptr);
  std::cerr << ", " << fake_driver().early_launches << " early; ";
  try {
    launch(kernel, {.shared_bytes = limit + 1}, nullptr, nullptr);
  } catch (const Unsupported& error) {
    std::cerr << error.what();
  }
  std::exit(0);
}

void expect_run_as(const char* architecture, const char* report) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_as(architecture), testing::ExitedWithCode(0), HasSubstr(report));
}

TEST(ForcedCard, HasTheLimitsOfTheOneThatItImitates) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  expect_run_as("sm_89",
                "portable as 89, forced, 0 early; cuda: a launch with 101377 bytes of shared "
                "memory, expected at most 101376 as sm_89");
  expect_run_as("sm_100", "portable as 100, forced, 1 early; cuda: a launch with 232449 bytes");
}

TEST(FakeDriver, InfoListsEveryCard) {
  const CudaInfo cuda = info().cuda;
  EXPECT_EQ(cuda.driver_version, "13.0");
  EXPECT_EQ(cuda.available, !cuda.nvrtc_version.empty());
  ASSERT_EQ(cuda.cards.size(), 2U);
  EXPECT_THAT(cuda.cards[0], testing::FieldsAre("Card 0", 90, 132, std::size_t{80} << 30, true,
                                                "hopper", 90, false));
  EXPECT_THAT(cuda.cards[1],
              testing::FieldsAre("Card 1", 75, 132, std::size_t{80} << 30, false, "", 0, false));
}

TEST(FakeDriver, RefusesOlderAndAbsentCards) {
  EXPECT_THAT([] { load_kernel(adding_kernel(1), 1); },
              ThrowsMessage<Unsupported>(HasSubstr("cuda:1 (Card 1) is an sm_75 card")));
  EXPECT_THAT([] { device_facts(2); }, ThrowsMessage<DeviceError>(HasSubstr("no device cuda:2")));
  EXPECT_THROW(DeviceScope(-1), DeviceError);
}

TEST(FakeDriver, AScopeSwitchesContextsOnlyWhenItMust) {
  {
    const DeviceScope outer(0);
    const DeviceScope same(0);
    EXPECT_EQ(fake_driver().pushed_contexts, 1);
    const DeviceScope other(1);
    EXPECT_EQ(fake_driver().pushed_contexts, 2);
  }
  EXPECT_EQ(fake_driver().pushed_contexts, 0);
}

TEST(FakeDriver, RacingThreadsLoadAKernelOnceAndSpareCaptures) {
  SKIP_WITHOUT_NVRTC();
  const test::ScratchCache scratch{};
  const int loaded_before = fake_driver().loaded_modules;
  std::vector<std::future<const Kernel*>> loads(8);
  for (std::size_t i = 0; i < loads.size(); ++i) {
    const KernelSpec spec = adding_kernel(loaded_before + static_cast<int>(i % 2));
    loads[i] = std::async(std::launch::async, [spec] { return &load_kernel(spec, 0); });
  }
  const Kernel* kernels[] = {loads[0].get(), loads[1].get()};
  EXPECT_NE(kernels[0], kernels[1]);
  for (std::size_t i = 2; i < loads.size(); ++i) EXPECT_EQ(loads[i].get(), kernels[i % 2]);

  EXPECT_EQ(fake_driver().loaded_modules, loaded_before + 2);
  EXPECT_EQ(fake_driver().loads_unsafe_in_capture, 0);
  EXPECT_EQ(fake_driver().dynamic_shared_limit, 232448 - 1024);
  EXPECT_EQ(fake_driver().pushed_contexts, 0);
}

TEST(FakeDriver, AKernelThatFailedToLoadFailsAgain) {
  SKIP_WITHOUT_NVRTC();
  const KernelSpec broken = test::small_kernel("nonsense");
  EXPECT_THROW(load_kernel(broken, 0), DeviceError);
  EXPECT_THROW(load_kernel(broken, 0), DeviceError);
  EXPECT_EQ(fake_driver().pushed_contexts, 0);
}

}  // namespace
}  // namespace sparsetile::gpu
