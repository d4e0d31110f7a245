#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace sparsetile::cli {

/// The time that some work takes at the hardware's measured rate.
struct Limit {
  double seconds = 0;
  /// The resource that sets it.
  std::string_view bound;
};

inline Limit slower(const Limit& a, const Limit& b) { return b.seconds > a.seconds ? b : a; }
inline Limit faster(const Limit& a, const Limit& b) { return b.seconds < a.seconds ? b : a; }

/// Rates measured on one model of card, a second.
struct CardRates {
  double matmul_flops = 0;
  double fp8_matmul_flops = 0;
  double copied_bytes = 0;
  double read_bytes = 0;
  /// Random 1,152-byte rows gathered into shared memory from 32K, 64K and 128K rows.
  double gathered_bytes[3] = {};
  /// What one multiprocessor streams, at four reads to a write, while most others are idle.
  double multiprocessor_bytes = 0;
  double empty_graph_seconds = 0;

  /// The rate of gathering random rows from a table of that size.
  double gather_rate(std::int64_t table_bytes) const;
};

/// Nothing for a card whose rates have not been measured.
std::optional<CardRates> rates_of(std::string_view card_name);

}  // namespace sparsetile::cli
