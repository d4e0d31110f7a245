#include "bench/limits.h"

namespace sparsetile::cli {

double CardRates::gather_rate(std::int64_t table_bytes) const {
  std::int64_t measured_table_bytes = std::int64_t{32768} * 1152;
  for (const double rate : gathered_bytes) {
    if (table_bytes <= measured_table_bytes) return rate;
    measured_table_bytes *= 2;
  }
  return read_bytes;
}

std::optional<CardRates> rates_of(std::string_view card_name) {
  if (card_name != "NVIDIA H100 80GB HBM3") return std::nullopt;
  return CardRates{.matmul_flops = 795e12,
                   .fp8_matmul_flops = 1510e12,
                   .copied_bytes = 3.02e12,
                   .read_bytes = 3.11e12,
                   .gathered_bytes = {7.5e12, 4.9e12, 3.7e12},
                   .multiprocessor_bytes = 140e9,
                   .empty_graph_seconds = 4.6e-6};
}

}  // namespace sparsetile::cli
