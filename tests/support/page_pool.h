#pragma once

// Pages built and read from the documented byte layouts, with none of the library's code for them.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gpu/memory.h"
#include "sparsetile/pages.h"
#include "support/random.h"

namespace sparsetile::test {

enum class Placement : std::uint8_t {
  /// No byte between pages, so they are aligned only if their size is.
  kPacked,
  /// Apart, on 16-byte boundaries.
  kPadded,
  /// Apart, and aligned only for their type.
  kMisaligned,
};

struct PoolShape {
  PageFormat format = PageFormat::kPlain;
  /// Of plain pages.
  DType dtype = DType::kBFloat16;
  std::int64_t width = 576;
  std::int64_t page_size = 64;
  Placement placement = Placement::kPacked;
  /// Of the view: 2 (FP8 only), 3 or 4.
  int rank = 3;
};

std::string to_string(const PoolShape& shape);

/// Every byte starts as poison, which reads as NaN in each format.
class PagePool {
 public:
  PagePool(const PoolShape& shape, std::int64_t pages);

  const PoolShape& shape() const { return shape_; }
  std::int64_t slots() const { return pages_ * shape_.page_size; }
  const std::vector<unsigned char>& memory() const { return memory_; }

  /// What `write_pages` must do.
  void write(std::int64_t slot, std::span<const float> values);
  /// Normal numbers of varying size. `any_scale` chooses scales as another writer might.
  void write_random(std::int64_t slot, Random random, bool any_scale);
  /// Random bits throughout, NaN and extreme scales among them.
  void scramble(Random& random);
  /// What `read_pages` must give.
  std::vector<float> read(std::int64_t slot) const;

  /// The view on a device. On the GPU, it holds what the host has now.
  Pages on(Device device);
  /// Brings back what the GPU holds, if the last view was there.
  void fetch();

 private:
  /// Byte offsets in `memory_`, and the counts that go with them.
  struct Token {
    std::int64_t codes = 0;
    std::int64_t scales = 0;
    std::int64_t tail = 0;
    int groups = 0;
    int group_size = 0;
  };

  Token token(std::int64_t slot) const;
  std::int64_t token_bytes() const;
  DType tail_type() const;
  void write_scale(const Token& token, int group, float scale);
  float read_scale(const Token& token, int group) const;
  void write_tail(const Token& token, std::span<const float> values);

  PoolShape shape_;
  std::int64_t pages_;
  std::int64_t origin_ = 0;
  std::int64_t page_stride_;
  std::vector<unsigned char> memory_;
  gpu::Buffer on_gpu_;
};

}  // namespace sparsetile::test
