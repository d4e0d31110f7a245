#pragma once

#include <string_view>

namespace sparsetile::gpu {

/// What the assembler said of a kernel.
struct KernelReport {
  /// For each thread, at launch.
  int registers = 0;
  /// Local memory, which holds spills and arrays that are indexed at run time.
  int stack_bytes = 0;
  /// Spill stores and loads together.
  int spill_bytes = 0;
  /// Whether it added waits for `wgmma` that the source does not have.
  bool serialized_wgmma = false;
};

/// Reads the log of `ptxas -v`.
KernelReport parse_report(std::string_view log);

}  // namespace sparsetile::gpu
