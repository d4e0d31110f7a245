// write_pages and read_pages, against pages built from the documented layouts.

#include "sparsetile/pages.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "core/tensor.h"
#include "pages/random_cases.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/array.h"
#include "support/backend.h"
#include "support/page_pool.h"

namespace sparsetile::test {
namespace {

using enum PageFormat;

class Paging : public BackendTest {
 protected:
  static bool is_present(const PagePool& pool, std::int64_t slot) {
    return slot >= 0 && slot < pool.slots();
  }

  static testing::AssertionResult writes_right(const PoolShape& shape, std::int64_t pages,
                                               Array& slots, Array& rows) {
    PagePool pool(shape, pages);
    PagePool expected(shape, pages);
    for (std::int64_t i = 0; i < slots.size(); ++i) {
      const std::int64_t slot = slots.get_integer(i);
      if (is_present(pool, slot)) expected.write(slot, rows.row(i));
    }
    write_pages(pool.on(device()), slots.on(device()), rows.on(device()));
    pool.fetch();
    const auto [actual, wanted] = std::ranges::mismatch(pool.memory(), expected.memory());
    if (actual == pool.memory().end()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "byte " << actual - pool.memory().begin() << " is "
                                       << +*actual << ", expected " << +*wanted << "\n"
                                       << to_string(shape);
  }
};

TEST_P(Paging, WritesTheDocumentedBytes) {
  for (int seed = 0; seed < seeds(40, 120) && !HasFailure(); ++seed) {
    Random random(seed);
    const PoolShape shape =
        random_pool_shape(kFormats.begin()[seed % kFormats.size()], random, !on_gpu());
    const std::int64_t pages = 1 + 200 / shape.page_size;
    PagePool pool(shape, pages);
    Array slots = random_slots(pool, random, seeds(20, 300));
    const DType dtype = shape.format == kPlain
                            ? shape.dtype
                            : random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
    Array rows(dtype, read_pages_out_shape(pool.on(device()), slots.on(device())),
               input_layout(random));
    fill_rows(rows, random);
    EXPECT_TRUE(writes_right(shape, pages, slots, rows)) << ", seed " << seed;
  }
}

TEST_P(Paging, ScalesStepExactlyWhereTheRuleSays) {
  std::vector<float> largest{0, 1e-30F, 448e-4F, 3e38F};
  for (const float edge : {448 * 0x1p-14F, 448 * 0x1p-13F, 448.0F, 448 * 0x1p100F}) {
    largest.insert(largest.end(),
                   {std::nextafter(edge, 0.0F), edge, std::nextafter(edge, kInfinity)});
  }
  const std::int64_t count = std::ssize(largest);
  for (const PageFormat format : {kFp8V32, kFp8V4, kFp8Index}) {
    const PoolShape shape{.format = format, .width = fp8_width(format), .page_size = count};
    Array slots(DType::kInt32, {count}, Layout::kContiguous);
    Array rows(DType::kFloat32, {count, shape.width}, Layout::kContiguous);
    for (std::int64_t row = 0; row < count; ++row) {
      slots.set_integer(row, row);
      for (std::int64_t i = 0; i < shape.width; ++i) {
        rows.set(row * shape.width + i, largest[row] * (static_cast<float>(i % 64 - 32) / 32));
      }
    }
    EXPECT_TRUE(writes_right(shape, 1, slots, rows));
  }
}

TEST_P(Paging, ReadsAnyBytes) {
  const auto same = [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  };
  for (int seed = 0; seed < seeds(40, 120) && !HasFailure(); ++seed) {
    Random random(seed + 1000);
    const PoolShape shape =
        random_pool_shape(kFormats.begin()[seed % kFormats.size()], random, !on_gpu());
    PagePool pool(shape, 1 + 200 / shape.page_size);
    pool.scramble(random);
    Array slots = random_slots(pool, random, seeds(20, 300));
    const Pages pages = pool.on(device());
    const Tensor slots_view = slots.on(device());
    Array rows(shape.dtype, read_pages_out_shape(pages, slots_view), result_layout(random),
               Array::Role::kResult);
    read_pages(pages, slots_view, rows.on(device()));
    rows.fetch();
    EXPECT_TRUE(rows.is_poison_outside()) << "seed " << seed;
    for (std::int64_t i = 0; i < slots.size(); ++i) {
      const std::int64_t slot = slots.get_integer(i);
      const auto expected =
          is_present(pool, slot) ? pool.read(slot) : std::vector<float>(shape.width);
      ASSERT_TRUE(std::ranges::equal(rows.row(i), expected, same))
          << "slot " << slot << ", " << to_string(shape) << ", seed " << seed;
    }
  }
}

TEST_P(Paging, PlainPagesTakeAnyStrides) {
  for (const Layout layout : {Layout::kTransposed, Layout::kReversed, Layout::kSpacedColumns,
                              Layout::kColumnMajor, Layout::kReversedColumns}) {
    Array data(DType::kBFloat16, {3, 4, 16}, layout, Array::Role::kResult);
    Array slots(DType::kInt32, {1}, Layout::kContiguous);
    Array rows(DType::kBFloat16, {1, 16}, Layout::kContiguous);
    Array back(DType::kBFloat16, {1, 16}, Layout::kContiguous);
    slots.set_integer(0, 6);
    rows.set_normal_row(0, Random(1));
    const Pages pages{data.on(device())};
    const Tensor slots_view = slots.on(device());
    write_pages(pages, slots_view, rows.on(device()));
    read_pages(pages, slots_view, back.on(device()));
    data.fetch();
    back.fetch();
    EXPECT_EQ(data.row(6), rows.row(0)) << to_string(layout);
    EXPECT_EQ(back.row(0), rows.row(0)) << to_string(layout);
    EXPECT_TRUE(data.is_poison_outside());
  }
}

TEST_P(Paging, InfinityAndNaNComeBack) {
  PagePool pool({.format = kFp8V32}, 1);
  Array slots(DType::kInt32, {1}, Layout::kContiguous);
  Array rows(DType::kBFloat16, {1, 576}, Layout::kContiguous);
  rows.set_row(0, std::vector<float>(576, 1));
  rows.set(0, -kInfinity);
  rows.set(128, kNaN);
  write_pages(pool.on(device()), slots.on(device()), rows.on(device()));
  pool.fetch();
  const std::vector<float> values = pool.read(0);
  EXPECT_EQ(values[0], -kInfinity);
  EXPECT_TRUE(std::isnan(values[128]));
  EXPECT_EQ(values[256], 1);
}

struct Arguments {
  Pages pages;
  Tensor slots;
  Tensor rows;
};

/// Both operations refuse, and neither changes a page or a row.
void expect_refused(Device device, std::string_view text,
                    const std::function<void(Arguments&)>& spoil, std::int64_t slot = 1) {
  PagePool pool({.format = kFp8V4, .width = 512, .page_size = 4, .rank = 2}, 2);
  Array slots(DType::kInt64, {2}, Layout::kContiguous);
  Array rows(DType::kBFloat16, {2, 512}, Layout::kContiguous);
  slots.set_integer(1, slot);
  Random random(1);
  rows.fill_normal(random);
  const auto pages_before = pool.memory();
  const auto rows_before = rows.bytes();
  Arguments a{pool.on(device), slots.on(device), rows.on(device)};
  spoil(a);
  EXPECT_TRUE(refuses<InvalidArgument>([&] { write_pages(a.pages, a.slots, a.rows); },
                                       "write_pages: ", text));
  EXPECT_TRUE(refuses<InvalidArgument>([&] { read_pages(a.pages, a.slots, a.rows); },
                                       "read_pages: ", text));
  pool.fetch();
  rows.fetch();
  EXPECT_TRUE(pool.memory() == pages_before && rows.bytes() == rows_before) << text;
}

TEST_P(Paging, BadCallsChangeNothing) {
  const auto refused = std::bind_front(expect_refused, device());
  const auto reshape = [](Arguments& a, const Dims& shape) {
    a.pages.data = Tensor::contiguous(a.pages.data.data, DType::kUInt8, shape, device());
  };
  const std::vector<std::pair<const char*, std::function<void(Arguments&)>>> spoilers{
      {"format code 9", [](Arguments& a) { a.pages.format = static_cast<PageFormat>(9); }},
      {"expected at least 2920 bytes for each fp8_v4 page of 5 tokens",
       [](Arguments& a) { a.pages.page_size = 5; }},
      {"has no page size", [](Arguments& a) { a.pages.page_size = 0; }},
      {"page size -1", [](Arguments& a) { a.pages.page_size = -1; }},
      {"expected [num_pages, page_size, D]", [](Arguments& a) { a.pages.format = kPlain; }},
      {"expected uint8 or float8", [](Arguments& a) { a.pages.data.dtype = DType::kBFloat16; }},
      {"to be contiguous", [](Arguments& a) { a.pages.data.strides[1] = 2; }},
      {"expected 584 bytes a token",
       [&](Arguments& a) {
         reshape(a, {2, 4, 1, 576});
       }},
      {"expected [num_pages, bytes]",
       [&](Arguments& a) {
         reshape(a, {1, 4, 2, 584});
       }},
      {"page size 4, expected 2",
       [&](Arguments& a) {
         reshape(a, {4, 2, 584});
       }},
      {"pages has null data", [](Arguments& a) { a.pages.data.data = nullptr; }},
      {"slots is uint8", [](Arguments& a) { a.slots.dtype = DType::kUInt8; }},
      {"slots is on cuda:7",
       [](Arguments& a) {
         a.slots.device = {DeviceType::kCuda, 7};
       }},
      {"rows is float8_e4m3fn", [](Arguments& a) { a.rows.dtype = DType::kFloat8E4M3; }},
      {"rows has shape [2, 448], expected [2, 512]", [](Arguments& a) { a.rows.shape[1] = 448; }},
      {"overlaps", [](Arguments& a) { a.rows.data = a.pages.data.data; }}};
  for (const auto& [text, spoil] : spoilers) refused(text, spoil, 1);

  const ScopedVariable checking("SPARSETILE_CHECK", "1");
  refused(
      "slots holds 8 at entry 1", [](Arguments&) {}, 8);
  refused(
      "slots holds -2 at entry 1", [](Arguments&) {}, -2);
}

SPARSETILE_TEST_ON(Paging, Backend::kCpu, Backend::kGpu);

TEST(PageBytes, CountsRowsAndScales) {
  EXPECT_EQ(page_bytes(kFp8V32, 64), 64 * 656);
  EXPECT_EQ(page_bytes(kFp8V4, 3), 3 * 576 + 3 * 8);
  EXPECT_EQ(page_bytes(kFp8Index, 1), 128 + 4);
  EXPECT_THROW(page_bytes(kPlain, 64), InvalidArgument);
  EXPECT_THROW(page_bytes(kFp8V4, 0), InvalidArgument);
  EXPECT_THROW(page_bytes(static_cast<PageFormat>(4), 1), InvalidArgument);
}

}  // namespace
}  // namespace sparsetile::test
