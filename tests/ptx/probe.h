#pragma once

// Runs the kernels of probes.cuh on device 0: a card, or the host model.

#include <gtest/gtest.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "gpu/launch.h"
#include "gpu/memory.h"
#include "params.h"

namespace sparsetile::probe {

using Words = std::vector<u32>;

/// Every probe that an architecture has.
std::vector<gpu::KernelSpec> kernels(int architecture);

/// The one that device 0 is planned as.
int architecture();

/// The probe that calls `function`.
gpu::KernelSpec kernel(std::string_view function);

Params with_args(const std::vector<int>& args);

gpu::Buffer upload(const Words& words);
Words download(const gpu::Buffer& buffer);

/// Launches with a copy of `in`, and gives the `out_words` of output, which start as zeros.
Words run(const gpu::KernelSpec& spec, const gpu::Grid& grid, const Words& in, int out_words,
          const Params& arguments = {});

Words random_words(int count);

/// The 16-bit numbers in an array of words.
u16 half_at(const Words& words, std::int64_t index);
void set_half(Words& words, std::int64_t index, u16 bits);

/// The index, among a slab's 16-bit numbers, of a row and column.
constexpr int slab_index(int row, int column) {
  return row * 64 + (column / 8 ^ row % 8) * 8 + column % 8;
}

/// The index of an element of a [64, columns] product, among each thread's accumulators in turn.
constexpr int accumulator_index(int row, int column, int columns) {
  const int thread = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
  return thread * columns / 2 + column / 8 * 4 + row % 16 / 8 * 2 + column % 2;
}

/// Skips without a card, or fails if SPARSETILE_REQUIRE_GPU is 1.
class OnDevice : public testing::Test {
 protected:
  void SetUp() override;
};

/// Also skips on other cards.
class OnHopper : public OnDevice {
 protected:
  void SetUp() override;
};

}  // namespace sparsetile::probe
