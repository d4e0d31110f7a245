#include <algorithm>
#include <array>

#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "probe.h"

namespace sparsetile::probe {
namespace {

using PtxCopies = OnDevice;

TEST_F(PtxCopies, MbarrierPhasesHandOverCopiesAndZeros) {
  constexpr int kRounds = 7;
  const Words in = random_words(kRounds * 128);
  Words expected = in;
  for (int chunk = 0; chunk < kRounds * 32; chunk += 3) std::fill_n(&expected[chunk * 4], 4, 0);
  for (const int words_a_copy : {0, 1, 2}) {
    const Params arguments = with_args({kRounds, words_a_copy});
    EXPECT_EQ(run(kernel("handover"), {1, 528}, in, kRounds * 128, arguments), expected);
  }
  // A lane now reads only some of its bytes.
  for (int byte = 0; byte < kRounds * 512; ++byte) {
    if (byte % 16 >= byte / 16 % 32 % 17) expected[byte / 4] &= ~(0xFFU << byte % 4 * 8);
  }
  EXPECT_EQ(run(kernel("handover"), {1, 528}, in, kRounds * 128, with_args({kRounds, 3})),
            expected);
}

TEST_F(PtxCopies, AThreadWaitsForItsOwnCopies) {
  constexpr int kBlocks = 16;  // so that the model draws several schedules
  const Words in = random_words(384);
  EXPECT_EQ(run(kernel("own_copies"), {kBlocks, 1536}, in, 384), in);
}

TEST_F(PtxCopies, OnlyTheChosenLanesStore) {
  const Words in = random_words(128);
  Words expected = in;
  for (int first = 0; first < 128; first += 4) {
    if (in[first] % 2 == 0) std::fill_n(&expected[first], 4, 0);
  }
  EXPECT_EQ(run(kernel("chosen_stores"), {1, 0}, in, 128), expected);
}

using PtxBulkCopies = OnHopper;

TEST_F(PtxBulkCopies, MoveRunsOfAnyLengthBothWays) {
  constexpr int kRuns = 5;
  for (const int words : {4, 132, 4096}) {
    const Words in = random_words(kRuns * words);
    Words expected(in.size());
    std::ranges::transform(in, expected.begin(), scramble);
    expected.push_back(expected.front());
    EXPECT_EQ(run(kernel("bulk_copies"), {1, words * 4 + 8}, in, kRuns * words + 1,
                  with_args({kRuns, words})),
              expected);
  }
}

struct BoxCase {
  const char* name;
  Dims box;
  std::array<int, 5> origin;
  /// The row of the slab at which the box lies.
  int first_row = 0;
  gpu::Swizzle swizzle = gpu::Swizzle::k128Bytes;
};

/// A tensor whose strides leave gaps and are out of order, and a slab, both full of random bits.
class PtxTensorCopies : public OnHopper {
 protected:
  static constexpr int kSlabWords = kSlabBytes / 4;

  static std::vector<BoxCase> cases() {
    return {{"inside", {1, 1, 1, 8, 64}, {1, 2, 1, 3, 8}},
            {"past the last column", {1, 1, 1, 12, 64}, {0, 1, 0, 0, 64}},
            {"past every edge, 60 rows", {2, 3, 2, 5, 64}, {1, 1, 1, 10, 64}},
            {"wholly outside", {1, 1, 1, 3, 64}, {0, 3, 0, 0, 0}},
            {"from row 5 of a swizzle pattern", {1, 2, 1, 7, 64}, {0, 0, 1, 9, 0}, 5},
            {"not swizzled", {1, 2, 1, 3, 24}, {1, 1, 0, 11, 88}, 1, gpu::Swizzle::kNone}};
  }

  /// Calls `visit(in_slab, in_tensor)` with each element's indices; the second is -1 outside.
  template <class Visit>
  void for_each_element(const BoxCase& test, const Visit& visit) const {
    for (int element = 0; element < element_count(test.box); ++element) {
      std::int64_t index = 0;
      bool inside = true;
      for (int axis = 4, rest = element; axis >= 0; rest /= test.box[axis--]) {
        const std::int64_t at = test.origin[axis] + rest % test.box[axis];
        inside = inside && at >= 0 && at < shape_[axis];
        index += at * strides_[axis];
      }
      const int plain = test.first_row * 64 + element;
      visit(test.swizzle == gpu::Swizzle::kNone ? plain : slab_index(plain / 64, plain % 64),
            inside ? index : -1);
    }
  }

  /// Gives the slab afterwards.
  Words copy(const BoxCase& test, const gpu::Buffer& memory, bool store) const {
    const gpu::DeviceScope scope(0);
    std::vector<int> args(test.origin.begin(), test.origin.end());
    args.insert(args.end(),
                {test.first_row * 128, static_cast<int>(element_count(test.box)) * 2, store});
    Params params = with_args(args);
    const Tensor tensor{memory.data(), DType::kBFloat16, shape_, strides_, {DeviceType::kCuda, 0}};
    params.map = gpu::make_tensor_map(tensor, test.box, test.swizzle);
    return run(kernel("tensor_copy"), {1, kSlabBytes + 8}, slab_, kSlabWords, params);
  }

  Dims shape_{2, 3, 2, 13, 104};
  Dims strides_{10000, 1600, 4800, 120, 1};
  Words tensor_ = random_words(10000);
  Words slab_ = random_words(kSlabWords);
};

TEST_F(PtxTensorCopies, LoadsFillTheOutsideWithZeros) {
  std::vector<BoxCase> loads = cases();
  loads.push_back({"before the first edges", {2, 2, 1, 7, 64}, {-1, 0, 1, -2, -16}});
  const gpu::Buffer memory = upload(tensor_);
  for (const BoxCase& test : loads) {
    Words expected = slab_;
    for_each_element(test, [&](int in_slab, std::int64_t in_tensor) {
      set_half(expected, in_slab, in_tensor < 0 ? 0 : half_at(tensor_, in_tensor));
    });
    EXPECT_EQ(copy(test, memory, false), expected) << test.name;
  }
}

TEST_F(PtxTensorCopies, StoresDropTheOutside) {
  for (const BoxCase& test : cases()) {
    Words expected = tensor_;
    for_each_element(test, [&](int in_slab, std::int64_t in_tensor) {
      if (in_tensor >= 0) set_half(expected, in_tensor, half_at(slab_, in_slab));
    });
    const gpu::Buffer memory = upload(tensor_);
    copy(test, memory, true);
    EXPECT_EQ(download(memory), expected) << test.name;
  }
}

}  // namespace
}  // namespace sparsetile::probe
