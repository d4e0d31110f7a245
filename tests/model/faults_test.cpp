// The model must pass a right kernel on every schedule, and catch each planted fault.

#include "faults.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <string>

#include "../ptx/probe.h"
#include "core/half.h"
#include "model.h"
#include "sparsetile/error.h"

namespace sparsetile::probe {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;

constexpr int kSchedules = 40;

gpu::KernelSpec faulty_kernel(const std::string& name, int threads) {
  return {name, "../tests/model/faults.cuh", "probe::" + name, "probe::Params", threads};
}

class ModelFaults : public testing::Test {
 protected:
  static constexpr int kRows = 200;
  static constexpr int kTiles = 6;

  ModelFaults() {
    for (int i = 0; i < kRows * 64; ++i) {
      set_half(rows_, i, float_to_bfloat16(static_cast<float>(value(i))));
    }
    for (u32& index : indices_) index %= kRows;
    for (int m = 0; m < 64; ++m) {
      for (int n = 0; n < 64; ++n) {
        int sum = 0;
        for (int i = 0; i < kTiles * 64; ++i) {
          sum += value(slab_index(m, i % 64)) * value(indices_[i / 64 * 64 + n] * 64 + i % 64);
        }
        expected_[accumulator_index(m, n, 64)] = std::bit_cast<u32>(static_cast<float>(sum));
      }
    }
  }

  int value(u32 index) const { return static_cast<int>(random_[index] % 15) - 7; }

  /// "right", "wrong" or the error's message.
  std::string outcome(Fault fault) const {
    Words out(kRingOutputWords);
    out.insert(out.end(), indices_.begin(), indices_.end());
    const gpu::Buffer rows = upload(rows_);
    const gpu::Buffer output = upload(out);
    Params params = with_args({static_cast<int>(fault), kTiles});
    params.in = static_cast<const u32*>(rows.data());
    params.out = static_cast<u32*>(output.data());
    const gpu::DeviceScope scope(0);
    try {
      gpu::launch(gpu::load_kernel(faulty_kernel("ring", 256), 0), {1, kRingBytes + 32}, &params,
                  nullptr);
    } catch (const DeviceError& error) {
      return error.what();
    }
    out = download(output);
    return std::equal(expected_.begin(), expected_.end(), out.begin()) ? "right" : "wrong";
  }

  std::vector<std::string> outcomes(Fault fault) const {
    std::vector<std::string> all(kSchedules);
    for (int seed = 0; seed < kSchedules; ++seed) {
      model::set_seed(seed);
      all[seed] = outcome(fault);
    }
    RecordProperty("caught", static_cast<int>(kSchedules - std::ranges::count(all, "right")));
    return all;
  }

 private:
  Words random_ = random_words(kRows * 64);
  Words rows_ = Words(kRows * 32);
  Words indices_ = random_words(kTiles * 64);
  Words expected_ = Words(kRingOutputWords);
};

TEST_F(ModelFaults, NoFaultIsRightOnEverySchedule) {
  EXPECT_THAT(outcomes(Fault::kNone), Each("right"));
}

TEST_F(ModelFaults, DroppedMbarrierWait) {
  EXPECT_THAT(outcomes(Fault::kDroppedWait), Contains(testing::Ne("right")));
}

TEST_F(ModelFaults, WrongPhase) {
  EXPECT_THAT(outcomes(Fault::kWrongPhase),
              Contains(AllOf(HasSubstr("deadlock"), HasSubstr("waiting for the mbarrier at offset"),
                             HasSubstr("faults.cuh:"), HasSubstr("SPARSETILE_MODEL_SEED="))));
}

TEST_F(ModelFaults, WrongSwizzle) { EXPECT_THAT(outcomes(Fault::kWrongSwizzle), Each("wrong")); }

TEST_F(ModelFaults, StageReleasedEarly) {
  EXPECT_THAT(outcomes(Fault::kEarlyRelease), Contains("wrong"));
}

TEST_F(ModelFaults, DroppedWgmmaWait) {
  EXPECT_THAT(outcomes(Fault::kDroppedWgmmaWait), Contains("wrong"));
}

TEST_F(ModelFaults, ReadPastTheIndexList) {
  EXPECT_DEATH(outcome(Fault::kReadPastList), "heap-buffer-overflow.*faults.cuh");
}

TEST_F(ModelFaults, ASeedRepeatsItsSchedule) {
  EXPECT_EQ(outcomes(Fault::kWrongPhase), outcomes(Fault::kWrongPhase));
}

/// Several blocks, so that the schedules vary.
u32 commit(Misuse misuse) {
  return run(faulty_kernel("misuse", 384), {kSchedules, 1024}, Words(4), 1,
             with_args({static_cast<int>(misuse)}))[0];
}

TEST(ModelRules, SharedMemoryStartsAsNaNInEveryType) {
  const u32 word = commit(Misuse::kUnwrittenShared);
  EXPECT_THAT(std::bit_cast<float>(word), testing::IsNan());
  EXPECT_THAT(bfloat16_to_float(word & 0xFFFF), testing::IsNan());
  EXPECT_THAT(float16_to_float(word >> 16), testing::IsNan());
}

TEST(ModelRules, TheSanitizersSeePointersIntoSharedMemory) {
  EXPECT_DEATH(commit(Misuse::kReadPastShared), "use-after-poison.*faults.cuh");
  EXPECT_DEATH(commit(Misuse::kMisalignedPointer), "misaligned address");
}

TEST(ModelRules, ABrokenRuleIsNamed) {
  const std::vector<std::pair<Misuse, const char*>> cases = {
      {Misuse::kCopyPastBuffer, "16 bytes at offset 16 lie outside a device buffer of 16"},
      {Misuse::kCopyPastShared, "lie outside the 1024 bytes of shared memory"},
      {Misuse::kMisalignedCopy, "shared offset 8 is not aligned to 16 bytes"},
      {Misuse::kExitDuringCopy, "exits with copies in flight"},
      {Misuse::kUninitialisedMbarrier, "is not initialised"},
      {Misuse::kLonelyBarrier, "waiting for barrier 3 of 128 threads at faults.cuh:"},
      {Misuse::kDivergentWarp, "the lanes of a warp diverge"},
      {Misuse::kTooManyRegisters, "waiting for 64 more registers, of which the pool has 56"},
      {Misuse::kUnmodelledDescriptor, "only the 128-byte swizzle"}};
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { commit(entry.first); },
                testing::ThrowsMessage<DeviceError>(HasSubstr(entry.second)));
  }
}

}  // namespace
}  // namespace sparsetile::probe
