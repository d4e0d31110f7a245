#pragma once

// Sums rows with plain loads, for cards without bulk copies and for unaligned rows. Only registers
// hold loads in flight, so a lane issues many before it adds the first.

#include "moe/kernels/reduce_parts.cuh"

namespace sparsetile::moe {

/// A lane's columns of a piece, 16 bytes at a time.
template <Half kType>
struct VectorColumns {
  static constexpr int kVectors = 4;
  static constexpr int kColumns = kVectors * kWarpThreads * kVectorColumns;
  static constexpr bool kHasSteps = false;
  using Loaded = Words4[kVectors];

  VectorSum<kType> sums[kVectors];

  ST_DEVICE static int column(int i) {
    return (i * kWarpThreads + device::lane_index()) * kVectorColumns;
  }

  ST_DEVICE void reset(float start) {
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) sums[i].reset(start);
  }

  ST_DEVICE static void load(const Source& source, const Piece& piece, Loaded& loaded) {
    const u16* const row = static_cast<const u16*>(source.row) + piece.first;
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < piece.columns) loaded[i] = *reinterpret_cast<const Words4*>(row + column(i));
    }
  }

  ST_DEVICE void add(float weight, const Loaded& loaded) {
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) sums[i].add(weight, loaded[i]);
  }

  ST_DEVICE void store(const Target& target, const Piece& piece) const {
    u16* const row = static_cast<u16*>(target.row) + piece.first;
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < piece.columns)
        *reinterpret_cast<Words4*>(row + column(i)) = sums[i].rounded();
    }
  }
};

/// A lane's columns of a piece, one at a time.
template <Half kType>
struct SingleColumns {
  static constexpr int kCount = 32;
  static constexpr int kColumns = kCount * kWarpThreads;
  static constexpr bool kHasSteps = true;
  using Loaded = u16[kCount];

  float sums[kCount];

  template <class Visit>
  ST_DEVICE static void for_each_column(const Piece& piece, i64 step, const Visit& visit) {
    const int left = piece.columns - device::lane_index();
    i64 offset = (piece.first + device::lane_index()) * step;
    ST_UNROLL
    for (int i = 0; i < kCount; ++i, offset += kWarpThreads * step) {
      if (i * kWarpThreads < left) visit(i, offset);
    }
  }

  ST_DEVICE void reset(float start) {
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = start;
  }

  ST_DEVICE static void load(const Source& source, const Piece& piece, Loaded& loaded) {
    const u16* const row = static_cast<const u16*>(source.row);
    for_each_column(piece, source.step, [&](int i, i64 offset) { loaded[i] = row[offset]; });
  }

  ST_DEVICE void add(float weight, const Loaded& loaded) {
    ST_UNROLL
    for (int i = 0; i < kCount; ++i)
      sums[i] = ptx::fma(weight, ptx::widen<kType>(loaded[i]), sums[i]);
  }

  ST_DEVICE void store(const Target& target, const Piece& piece) const {
    u16* const row = static_cast<u16*>(target.row);
    for_each_column(piece, target.step, [&](int i, i64 offset) {
      row[offset] = static_cast<u16>(ptx::pack<kType>(sums[i], 0));
    });
  }
};

/// Loads `kBatch` sources at a time.
template <class Columns, int kBatch>
class PlainSummer {
 public:
  static constexpr int kColumns = Columns::kColumns;
  static constexpr bool kHasSteps = Columns::kHasSteps;

  ST_DEVICE explicit PlainSummer(u8* /*shared*/) {}

  ST_DEVICE void begin(float start) { start_ = start; }

  template <class List>
  ST_DEVICE void sum(List& sources, const Piece& piece, const Target& target) const {
    Columns columns;
    columns.reset(start_);
    // Columns past the piece stay zero.
    typename Columns::Loaded loaded[kBatch] = {};
    ST_NO_UNROLL
    do {
      float weights[kBatch] = {};
      int count = 0;
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (sources.empty()) break;
        const Source source = sources.take();
        Columns::load(source, piece, loaded[i]);
        weights[i] = source.weight;
        ++count;
      }
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) columns.add(weights[i], loaded[i]);
      }
    } while (sources.refill());
    columns.store(target, piece);
  }

  ST_DEVICE void end() const {}

 private:
  float start_ = 0;
};

}  // namespace sparsetile::moe
