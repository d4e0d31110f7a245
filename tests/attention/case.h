#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sparsetile/mask.h"
#include "support/array.h"

namespace sparsetile::test::attn {

enum class Storage : std::uint8_t { kRows, kPages, kE4m3Pages };

/// What decides the kernel that a call compiles. All else about a case is random.
struct Key {
  DType dtype = DType::kBFloat16;
  std::int64_t head_dim = 128;
  std::int64_t value_dim = 128;
  bool aligned = true;
  bool softcap = false;
  bool mask_function = false;
  bool score_function = false;
  Storage storage = Storage::kRows;
  /// Pages hold keys that the call rotates.
  bool rotated = false;

  bool paged() const { return storage != Storage::kRows; }
  constexpr Key in(Storage other, bool with_rotation = false) const {
    Key key = *this;
    key.storage = other;
    key.rotated = with_rotation;
    return key;
  }
};

inline constexpr Key kPlain{};
inline constexpr Key kSmall{DType::kFloat16, 64, 64};
inline constexpr Key kMasked{.mask_function = true};
inline constexpr Key kScored{DType::kFloat16, 64, 64, true, true, true, true};

/// With kPagedKeys, all that the host model compiles.
inline constexpr std::array kKeys{kPlain,
                                  kSmall,
                                  kMasked,
                                  kScored,
                                  Key{DType::kBFloat16, 192, 128},
                                  Key{DType::kBFloat16, 256, 256},
                                  Key{DType::kBFloat16, 576, 320},
                                  Key{DType::kFloat16, 72, 48, true, true},
                                  Key{DType::kBFloat16, 100, 100, false}};

inline constexpr Key kPaged = kPlain.in(Storage::kPages);
inline constexpr Key kPagedE4m3 = kSmall.in(Storage::kE4m3Pages);
inline constexpr Key kPagedScored = kScored.in(Storage::kPages);
inline constexpr Key kPagedRotated = kPlain.in(Storage::kPages, true);
inline constexpr Key kPagedOdd = Key{DType::kBFloat16, 100, 100, false}.in(Storage::kPages);

inline constexpr std::array kPagedKeys{kPaged, kPagedE4m3, kPagedScored, kPagedRotated, kPagedOdd};

/// Other libraries' tiles did not divide these.
inline constexpr std::array kAwkwardHeadSizes{48,  72,  96,  100, 120, 144, 160, 168,
                                              192, 200, 216, 224, 240, 320, 576};

enum class Masking : std::uint8_t {
  kNone,
  /// The call is given the function.
  kFunction,
  /// A BlockMask from the function.
  kBuilt,
  /// A BlockMask from random blocks, with the function if the key has one.
  kBlocks,
};

enum class Offset : std::uint8_t { kDefault, kNumber, kTensor };

struct Case {
  std::uint64_t seed = 0;
  Key key{};
  /// `q` is flat, and so are keys that are not paged.
  bool ragged = false;
  /// Of each sequence. In the dense form, all have the queries of the first.
  std::vector<std::int64_t> queries{1};
  std::vector<std::int64_t> keys{1};
  /// Rows that belong to no sequence. In the dense form, there are only keys.
  std::int64_t padding = 0;
  /// Starts, lengths and offsets hold some values that must be clamped.
  bool wild = false;
  std::int64_t kv_heads = 1;
  std::int64_t group_heads = 1;

  bool causal = false;
  std::optional<std::int64_t> window{};
  std::optional<float> scale{};
  bool sink = false;
  Offset offset = Offset::kDefault;
  Masking masking = Masking::kNone;
  BlockSize block{};
  /// Of the random blocks, how many in eight are visited.
  int visited_eighths = 4;
  bool batch_invariant = false;

  std::int64_t page_size = 16;
  /// A page lies in memory as `[Hkv, page_size, D]`.
  bool head_major = false;
  /// Some pages within the lengths do not exist.
  bool holes = false;

  std::array<Layout, 3> qkv_layouts{};
  Layout out_layout = Layout::kContiguous;
  Layout options_layout = Layout::kContiguous;

  std::int64_t batch() const { return std::ssize(keys); }
  std::int64_t heads() const { return kv_heads * group_heads; }
};

/// Not paged.
Key random_key(std::uint64_t seed, bool may_be_float32);
Case random_case(const Key& key, std::uint64_t seed);

/// One sequence, with nothing optional.
Case plain_case(const Key& key, std::int64_t queries, std::int64_t keys);

std::string to_string(const Case& spec);

}  // namespace sparsetile::test::attn
