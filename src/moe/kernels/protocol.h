#pragma once

// What ranks tell one another, on both back ends.

#include "core/arithmetic.h"
#include "device/types.h"

namespace sparsetile::moe {

inline constexpr int kMaxRanks = 512;
inline constexpr int kMaxExperts = 4096;
/// The numbers that share an FP8 scale.
inline constexpr int kScaleColumns = 128;

/// Where an expert lives. Seats sort by node, then rank, then expert; a negative one is absent.
struct Seat {
  static constexpr int kExpertBits = 13;
  static constexpr int kMemberBits = 9;

  i32 code = -1;

  static constexpr Seat of(int node, int member, int expert) {
    return {(node << kMemberBits | member) << kExpertBits | expert};
  }
  constexpr bool present() const { return code >= 0; }
  /// Tells ranks apart. Like `node`, it is negative for an absent seat.
  constexpr int home() const { return code >> kExpertBits; }
  constexpr int node() const { return home() >> kMemberBits; }
  /// The rank's place in its node.
  constexpr int member() const { return home() & ((1 << kMemberBits) - 1); }
  /// The expert's place in its rank.
  constexpr int expert() const { return code & ((1 << kExpertBits) - 1); }
};

/// What a dispatch carries.
enum class Cargo : u8 { kNothing, kPlain, kFp8 };

/// A token on its way: its numbers, then at `words_at` its scales and its tags.
struct WireRow {
  int number_bytes = 0;
  int scales = 0;
  int tags = 0;

  constexpr int words_at() const { return round_up(number_bytes, 16); }
  constexpr int payload_bytes() const { return number_bytes + 4 * (scales + tags); }
  /// Whole sectors.
  constexpr int stride() const { return round_up(words_at() + 4 * (scales + tags), 32); }
};

enum class Trouble : u8 {
  kNone,
  kRefused,
  kTooManyTokens,
  kOtherCargo,
  kOverflow,
  kWrongRoutes,
  kOtherDispatch,
  // The group does not survive these.
  kTimeout,
  kOutOfOrder,
  kOverlap,
};

/// A trouble and the rank that it is about, in one word so that one store reports it.
struct Fault {
  u64 bits = 0;

  static constexpr Fault of(Trouble trouble, bool in_combine, int rank, i64 value = 0) {
    constexpr i64 kLargest = (i64{1} << 40) - 1;
    return {static_cast<u64>(value < kLargest ? value : kLargest) << 24 |
            static_cast<u64>(rank) << 8 | (in_combine ? 0x80U : 0U) | static_cast<u64>(trouble)};
  }
  constexpr explicit operator bool() const { return bits != 0; }
  constexpr Trouble trouble() const { return static_cast<Trouble>(bits & 0x7F); }
  constexpr bool in_combine() const { return (bits & 0x80) != 0; }
  constexpr int rank() const { return static_cast<int>(bits >> 8 & 0xFFFF); }
  constexpr i64 value() const { return static_cast<i64>(bits >> 24); }
  constexpr bool is_fatal() const { return trouble() >= Trouble::kTimeout; }
};

/// How a rank's rows are divided among its experts.
struct Shelves {
  u32 align = 1;
  /// Of every rank. Unused with `rows_per_expert`.
  u32 capacity = 0;
  u32 rows_per_expert = 0;

  /// The rows from an expert's start to the next one's.
  constexpr u32 span(u32 count) const {
    return rows_per_expert > 0 ? rows_per_expert : round_up(count, align);
  }
  /// What an expert needs of `limit`.
  constexpr u32 need(u32 start, u32 count) const {
    return rows_per_expert > 0 ? count : start + count;
  }
  constexpr u32 limit() const { return rows_per_expert > 0 ? rows_per_expert : capacity; }
};

}  // namespace sparsetile::moe
