#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend.h"
#include "bench/workload.h"
#include "sparsetile/attention.h"
#include "sparsetile/mla.h"

// The commands print their results and throw their errors. main.cpp holds every flag.

namespace sparsetile::cli {

struct BenchOptions {
  /// None means all.
  std::vector<std::string> cases;
  std::optional<std::string> json_path;
  std::optional<int> replays;
  Overrides overrides;
};

struct RunOptions {
  /// Safetensors files, and `name=file.npy`.
  std::vector<std::string> inputs;
  std::string output;
  std::optional<DType> dtype;
};

struct SparseMlaFlags {
  /// The scalar options; tensors come from the inputs.
  SparseMlaOptions options;
  bool max_logits = false;
};

struct AttentionFlags {
  /// The scalar options; tensors come from the inputs.
  AttentionOptions options;
  BlockSize block;
};

struct SelectTokensFlags {
  std::int64_t top_k = 2048;
  /// 0 takes it from the shape of the pages.
  std::int64_t page_size = 0;
};

struct ReduceRowsFlags {
  std::optional<std::int64_t> max_sms;
};

/// The benchmark's cases, separated by commas.
std::string case_names();

void bench(const BenchOptions& options, DeviceChoice device);
void demo(DeviceChoice device);
void run_sparse_mla(const RunOptions& options, const SparseMlaFlags& flags, DeviceChoice device);
void run_attention(const RunOptions& options, const AttentionFlags& flags, DeviceChoice device);
void run_select_tokens(const RunOptions& options, const SelectTokensFlags& flags,
                       DeviceChoice device);
void run_reduce_rows(const RunOptions& options, const ReduceRowsFlags& flags, DeviceChoice device);
void print_info();
void precompile_kernels(const std::string& architecture);

}  // namespace sparsetile::cli
