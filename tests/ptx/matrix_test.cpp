#include <bit>

#include "core/fp8.h"
#include "core/half.h"
#include "probe.h"

namespace sparsetile::probe {
namespace {

class PtxMatrixMoves : public OnDevice {
 protected:
  /// The index in shared memory of a matrix's element.
  static int in_shared(int matrix, int row, int column) {
    return 5 * (8 * matrix + row) % 32 * 8 + column;
  }

  /// Its index in the registers, which are four for each lane.
  static int in_registers(int matrix, int row, int column) {
    return (4 * row + column / 2) * 8 + 2 * matrix + column % 2;
  }

  static void check(Move move, int matrices) {
    const Words in = random_words(128);
    Words expected = in;
    const bool loads = move == kLoad || move == kTransposedLoad;
    const bool transposed = move == kTransposedLoad || move == kTransposedStore;
    for (int element = 0; element < matrices * 64; ++element) {
      const int matrix = element / 64;
      const int row = element / 8 % 8;
      const int column = element % 8;
      const int shared = in_shared(matrix, row, column);
      const int held =
          transposed ? in_registers(matrix, column, row) : in_registers(matrix, row, column);
      set_half(expected, loads ? held : shared, half_at(in, loads ? shared : held));
    }
    EXPECT_EQ(run(kernel("matrices"), {1, 512}, in, 128, with_args({move, matrices})), expected);
  }
};

TEST_F(PtxMatrixMoves, Load) {
  check(kLoad, 4);
  check(kLoad, 2);
}
TEST_F(PtxMatrixMoves, TransposedLoad) {
  check(kTransposedLoad, 4);
  check(kTransposedLoad, 2);
}
TEST_F(PtxMatrixMoves, Store) { check(kStore, 4); }
TEST_F(PtxMatrixMoves, TransposedStore) { check(kTransposedStore, 2); }

/// Products of a [64, 64] and a [64, 256] matrix of small integers, which float32 sums exactly.
class Products {
 protected:
  int a(int m, int k) const { return static_cast<int>(random_[m * 64 + k] % 31) - 15; }
  int b(int k, int n) const { return a(64 + n, k); }

  Words slabs(DType type, Source a_source, Source b_source) const {
    Words words(kProductBytes / 4);
    for (int outer = 0; outer < 320; ++outer) {
      const bool mn_major = (outer < 64 ? a_source : b_source) == kMNMajor;
      for (int k = 0; k < 64; ++k) {
        const auto value = static_cast<float>(outer < 64 ? a(outer, k) : b(k, outer - 64));
        const int index = mn_major ? slab_index(k, outer % 64) : slab_index(outer % 64, k);
        set_half(words, outer / 64 * 64 * 64 + index,
                 type == DType::kBFloat16 ? float_to_bfloat16(value) : float_to_float16(value));
      }
    }
    return words;
  }

  /// Each thread's accumulators in turn, for `columns` columns of B.
  std::vector<float> fragments(int first_column, int columns) const {
    std::vector<float> values(64 * columns);
    for (int m = 0; m < 64; ++m) {
      for (int n = 0; n < columns; ++n) {
        int sum = 0;
        for (int k = 0; k < 64; ++k) sum += a(m, k) * b(k, first_column + n);
        values[accumulator_index(m, n, columns)] = static_cast<float>(sum);
      }
    }
    return values;
  }

  static std::vector<float> as_floats(const Words& words) {
    std::vector<float> values;
    for (const u32 word : words) values.push_back(std::bit_cast<float>(word));
    return values;
  }

  /// Slabs of e4m3 numbers: 64 rows of A, then 136 of B, all 128 deep.
  Words e4m3_slabs() const {
    Words words(kProductBytes / 4);
    for (int row = 0; row < 200; ++row) {
      for (int k = 0; k < 128; k += 2) {
        set_half(words, slab_index(row, k / 2),
                 float_to_e4m3(small(row, k)) | float_to_e4m3(small(row, k + 1)) << 8);
      }
    }
    return words;
  }

  std::vector<float> e4m3_fragments(int columns) const {
    std::vector<float> values(64 * columns);
    for (int m = 0; m < 64; ++m) {
      for (int n = 0; n < columns; ++n) {
        int sum = 0;
        for (int k = 0; k < 128; ++k) sum += small(m, k) * small(64 + n, k);
        values[accumulator_index(m, n, columns)] = static_cast<float>(sum);
      }
    }
    return values;
  }

 private:
  /// Numbers from -4 to 4 keep every sum within the bits that the card holds.
  int small(int row, int k) const { return static_cast<int>(random_[row * 128 + k] % 9) - 4; }

  Words random_ = random_words(200 * 128);
};

class PtxWarpProducts : public OnDevice, protected Products {
 protected:
  static std::vector<float> multiply(const Words& in, Source a, Source b, WarpProduct form) {
    return as_floats(
        run(kernel("warp_products"), {1, kProductBytes}, in, 64 * 128, with_args({a, b, form})));
  }
};

TEST_F(PtxWarpProducts, FromSharedMemory) {
  for (const Source b : {kKMajor, kMNMajor}) {
    const Words in = slabs(DType::kBFloat16, kKMajor, b);
    EXPECT_EQ(multiply(in, kKMajor, b, kBFloat16FromShared), fragments(0, 128));
  }
}

TEST_F(PtxWarpProducts, FromRegisters) {
  const Words in = slabs(DType::kFloat16, kMNMajor, kMNMajor);
  EXPECT_EQ(multiply(in, kMNMajor, kMNMajor, kFloat16FromRegisters), fragments(0, 128));
}

TEST_F(PtxWarpProducts, E4m3) {
  if (architecture() < gpu::kAda) GTEST_SKIP() << "the card has no FP8 instructions";
  EXPECT_EQ(multiply(e4m3_slabs(), kKMajor, kKMajor, kE4m3FromRegisters), e4m3_fragments(128));
}

class PtxWgmma : public OnHopper, protected Products {
 protected:
  void check(Source a_source, Source b_source, const std::vector<int>& widths) const {
    for (const auto& [type, function] :
         {std::pair{DType::kBFloat16, "product<device::Half::kBFloat16>"},
          std::pair{DType::kFloat16, "product<device::Half::kFloat16>"}}) {
      for (const int columns : widths) {
        const Words out = run(kernel(function), {1, kProductBytes}, slabs(type, a_source, b_source),
                              64 * columns, with_args({a_source, b_source, columns}));
        EXPECT_EQ(as_floats(out), fragments(0, columns)) << function << ", N = " << columns;
      }
    }
  }
};

TEST_F(PtxWgmma, KMajorByKMajor) { check(kKMajor, kKMajor, {8, 16, 24, 32, 64, 128}); }
TEST_F(PtxWgmma, MNMajorByKMajor) { check(kMNMajor, kKMajor, {8, 16, 24, 32, 64}); }
TEST_F(PtxWgmma, KMajorByMNMajor) { check(kKMajor, kMNMajor, {64, 128, 192}); }
TEST_F(PtxWgmma, RegistersByMNMajor) { check(kRegisters, kMNMajor, {64, 128, 192, 256}); }
TEST_F(PtxWgmma, RegistersByKMajor) { check(kRegisters, kKMajor, {64, 128}); }

TEST_F(PtxWgmma, E4m3) {
  for (const int columns : {72, 128, 136}) {
    const gpu::KernelSpec spec = kernel("e4m3_product<" + std::to_string(columns) + ">");
    EXPECT_EQ(as_floats(run(spec, {1, kProductBytes}, e4m3_slabs(), 64 * columns)),
              e4m3_fragments(columns));
  }
}

TEST_F(PtxWgmma, GroupsFinishInOrder) {
  std::vector<float> expected = fragments(0, 64);
  const std::vector<float> newer = fragments(64, 64);
  expected.insert(expected.end(), newer.begin(), newer.end());
  const Words in = slabs(DType::kBFloat16, kKMajor, kKMajor);
  EXPECT_EQ(as_floats(run(kernel("two_products"), {1, kProductBytes}, in, 2 * 64 * 64)), expected);
}

}  // namespace
}  // namespace sparsetile::probe
