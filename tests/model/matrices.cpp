// 16-bit numbers, ldmatrix, stmatrix, mma.sync and wgmma.

#include <algorithm>
#include <cmath>

#include "block.h"
#include "core/fp8.h"
#include "core/half.h"

namespace sparsetile::model {
namespace {

using device::Half;

constexpr int kWarpRows = 16;
constexpr int kDepth = 16;
constexpr int kE4m3Depth = 32;
constexpr int kMaxColumns = 256;

/// An operand as float32, indexed by the summed dimension and then by the other.
using Panel = std::array<std::array<float, kMaxColumns>, kE4m3Depth>;

/// The value of every bit pattern.
const float* values_of(Half type) {
  static const auto tables = [] {
    std::array<std::vector<float>, 2> values;
    for (u32 bits = 0; bits < 0x10000; ++bits) {
      values[0].push_back(bfloat16_to_float(bits));
      values[1].push_back(float16_to_float(bits));
    }
    return values;
  }();
  return tables[type == Half::kBFloat16 ? 0 : 1].data();
}

const float* e4m3_values() {
  static const auto values = [] {
    std::array<float, 256> table{};
    for (int bits = 0; bits < 256; ++bits) table[bits] = e4m3_to_float(bits);
    return table;
  }();
  return values.data();
}

struct Descriptor {
  u32 start;
  u32 leading_offset;
  u32 stride_offset;
};

Descriptor decode(u64 bits) {
  constexpr u64 kOffsetFields = 0x3FFF'3FFF'3FFF;
  constexpr u64 kSwizzle128 = u64{1} << 62;
  if ((bits & ~kOffsetFields) != kSwizzle128) {
    fault("wgmma: descriptor {:#018x}: only the 128-byte swizzle without a base offset is modelled",
          bits);
  }
  const auto field = [&](int shift) { return static_cast<u32>(bits >> shift & 0x3FFF) << 4; };
  const Descriptor descriptor{field(0), field(16), field(32)};
  if (descriptor.start % 1024 >= 128) {
    fault("wgmma: descriptor {:#018x} starts past the first row of a swizzle pattern", bits);
  }
  return descriptor;
}

/// Reads rows (of A) or columns (of B) `first` to `first + count`, by the canonical layouts.
void read_operand(const Operand& operand, Half type, u32 first, u32 count, Panel& panel) {
  const Block& block = running_block();
  const Descriptor at = decode(operand.descriptor);
  const float* values = values_of(type);
  const auto chunk_at = [&](u32 offset) {
    return reinterpret_cast<const u16*>(
        block.shared("wgmma", swizzled(at.start + offset), kChunkBytes, kChunkBytes));
  };
  if (operand.k_major) {
    for (u32 mn = first; mn < first + count; ++mn) {
      for (u32 k = 0; k < kDepth; k += 8) {
        const u16* chunk = chunk_at(mn / 8 * at.stride_offset + mn % 8 * 128 + k * 2);
        for (u32 i = 0; i < 8; ++i) panel[k + i][mn - first] = values[chunk[i]];
      }
    }
    return;
  }
  for (u32 k = 0; k < kDepth; ++k) {
    for (u32 mn = first; mn < first + count; mn += 8) {
      const u16* chunk = chunk_at(mn / 64 * at.leading_offset + mn % 64 * 2 +
                                  k / 8 * at.stride_offset + k % 8 * 128);
      for (u32 i = 0; i < 8; ++i) panel[k][mn - first + i] = values[chunk[i]];
    }
  }
}

/// As read_operand, for e4m3 numbers, which are always K-major.
void read_e4m3_operand(const Operand& operand, u32 first, u32 count, Panel& panel) {
  const float* values = e4m3_values();
  const Block& block = running_block();
  const Descriptor at = decode(operand.descriptor);
  for (u32 mn = first; mn < first + count; ++mn) {
    for (u32 k = 0; k < kE4m3Depth; k += kChunkBytes) {
      const u32 address = swizzled(at.start + mn / 8 * at.stride_offset + mn % 8 * 128 + k);
      const u8* chunk = block.shared("wgmma", address, kChunkBytes, kChunkBytes);
      for (u32 i = 0; i < kChunkBytes; ++i) panel[k + i][mn - first] = values[chunk[i]];
    }
  }
}

/// Spreads a register over the summed dimension, along which it is the `word`th.
void unpack(u32 bits, Half type, bool e4m3, int word, int mn, Panel& panel) {
  if (e4m3) {
    for (int i = 0; i < 4; ++i) panel[4 * word + i][mn] = e4m3_values()[bits >> 8 * i & 0xFF];
  } else {
    for (int i = 0; i < 2; ++i) panel[2 * word + i][mn] = values_of(type)[bits >> 16 * i & 0xFFFF];
  }
}

// In A and in the accumulators, register or pair p of lane l is in row l / 4 + 8 * (p % 2), of
// which it is number 4 * (p / 2) + l % 4.
void read_a_registers(Half type, bool e4m3, int lane, const u32* registers, Panel& a) {
  for (int p = 0; p < 4; ++p) {
    unpack(registers[p], type, e4m3, 4 * (p / 2) + lane % 4, lane / 4 + 8 * (p % 2), a);
  }
}

/// Sixteen rows of a * b, into each lane's accumulators.
void multiply_panels(const Panel& a, const Panel& b, int columns, bool e4m3, bool accumulate,
                     const std::array<float*, kLanes>& accumulators) {
  for (int row = 0; row < kWarpRows; ++row) {
    std::array<float, kMaxColumns> sums;
    for (int column = 0; column < columns; ++column) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += a[k][row] * b[k][column];
      sums[column] = sum;
    }
    for (int k = kDepth; e4m3 && k < kE4m3Depth; ++k) {
      for (int column = 0; column < columns; ++column) sums[column] += a[k][row] * b[k][column];
    }
    for (int column = 0; column < columns; column += 2) {
      float* pair = accumulators[row % 8 * 4 + column % 8 / 2] + (column / 8 * 4) + (row / 8 * 2);
      for (int i = 0; i < 2; ++i) pair[i] = sums[column + i] + (accumulate ? pair[i] : 0.0F);
    }
  }
}

void multiply(const Product& product, int warp_in_group) {
  const WgmmaForm& form = product.form;
  static Panel a;
  static Panel b;
  const auto read = [&](const Operand& operand, u32 first, u32 count, Panel& panel) {
    if (form.e4m3) {
      read_e4m3_operand(operand, first, count, panel);
    } else {
      read_operand(operand, form.type, first, count, panel);
    }
  };
  if (product.a_in_registers) {
    for (int lane = 0; lane < kLanes; ++lane) {
      read_a_registers(form.type, form.e4m3, lane, product.a_registers[lane].data(), a);
    }
  } else {
    read(form.a, warp_in_group * kWarpRows, kWarpRows, a);
  }
  read(form.b, 0, form.columns, b);
  multiply_panels(a, b, form.columns, form.e4m3, form.accumulate, product.accumulators);
}

/// Carries out, in order, the running warp's products of the groups before `end_group`.
void finish_products(int end_group) {
  Block& block = running_block();
  std::deque<Product>& products = block.warp().products;
  for (; !products.empty() && products.front().group < end_group; products.pop_front()) {
    multiply(products.front(), block.warp_index() % kWarpgroupWarps);
  }
}

u16* matrix_row(u32 address) {
  return reinterpret_cast<u16*>(
      running_block().shared("matrix move", address, kChunkBytes, kChunkBytes));
}

/// A warp-wide move of 8 x 8 matrices: `move(in_shared, in_register)` for each element.
template <class Move>
void move_matrices(const char* instruction, u32 row_address, u32* matrices, int count,
                   bool transposed, const Move& move) {
  struct Operands {
    u32 row_address;
    u16* halves;
  } mine{row_address, reinterpret_cast<u16*>(matrices)};
  as_warp(instruction, mine, [&](auto lane) {
    for (int source = 0; source < 8 * count; ++source) {
      u16* row = matrix_row(lane(source).row_address);
      for (int column = 0; column < 8; ++column) {
        const int element = transposed ? column * 8 + source % 8 : source % 8 * 8 + column;
        move(row[column], lane(element / 2).halves[source / 8 * 2 + element % 2]);
      }
    }
  });
}

/// Reads mma.sync's B from one lane's registers. Register 2 * j + p holds column 8 * j + lane / 4.
void read_b_registers(const MmaForm& form, int lane, const u32* registers, Panel& b) {
  for (int i = 0; i < form.columns / 4; ++i) {
    unpack(registers[i], form.type, form.e4m3, i % 2 * 4 + lane % 4, i / 2 * 8 + lane / 4, b);
  }
}

/// As read_b_registers, with the matrix rows that one lane gives ldmatrix.
void read_b_rows(const MmaForm& form, int lane, const u32* addresses, Panel& b) {
  const float* values = values_of(form.type);
  const int k = lane / 8 % 2 * 8;
  for (int i = 0; i < form.columns / 16; ++i) {
    const u16* row = matrix_row(addresses[i]);
    const int column = 16 * i + lane / 16 * 8;
    if (form.b_transposed) {
      for (int j = 0; j < 8; ++j) b[k + lane % 8][column + j] = values[row[j]];
    } else {
      for (int j = 0; j < 8; ++j) b[k + j][column + lane % 8] = values[row[j]];
    }
  }
}

}  // namespace

float widen(Half type, u16 bits) { return values_of(type)[bits]; }

u16 narrow(Half type, float value) {
  if (std::isnan(value)) return 0x7FFF;
  return type == Half::kBFloat16 ? float_to_bfloat16(value) : float_to_float16(value);
}

void load_matrices(u32* matrices, int count, u32 row_address, bool transposed) {
  move_matrices("its warp, at ldmatrix", row_address, matrices, count, transposed,
                [](u16 in_shared, u16& in_register) { in_register = in_shared; });
}

void store_matrices(u32 row_address, const u32* matrices, int count, bool transposed) {
  std::array<u32, 4> registers{};
  std::copy_n(matrices, count, registers.begin());
  move_matrices("its warp, at stmatrix", row_address, registers.data(), count, transposed,
                [](u16& in_shared, u16 in_register) { in_shared = in_register; });
}

void mma(const MmaForm& form, float* accumulators, const u32* a, const u32* b) {
  struct Operands {
    float* accumulators;
    const u32* a;
    const u32* b;
  } mine{accumulators, a, b};
  as_warp("its warp, at mma.sync", mine, [&](auto lane) {
    if (form.columns > kMaxColumns) fault("mma: {} columns at once are not modelled", form.columns);
    static Panel a_panel;
    static Panel b_panel;
    const auto read_b = form.b_in_shared ? read_b_rows : read_b_registers;
    for (int i = 0; i < kLanes; ++i) read_b(form, i, lane(i).b, b_panel);
    for (int tile = 0; tile < form.tiles; ++tile) {
      std::array<float*, kLanes> targets{};
      for (int i = 0; i < kLanes; ++i) {
        read_a_registers(form.type, form.e4m3, i, lane(i).a + (tile * 4), a_panel);
        targets[i] = lane(i).accumulators + (tile * form.columns / 2);
      }
      multiply_panels(a_panel, b_panel, form.columns, form.e4m3, true, targets);
    }
  });
}

void wgmma(const WgmmaForm& form, float* accumulators, const u32* a_registers) {
  struct Operands {
    const WgmmaForm& form;
    float* accumulators;
    const u32* a_registers;
  } mine{form, accumulators, a_registers};
  as_warp("its warp, at wgmma", mine, [&](auto lane) {
    if (form.columns % 8 != 0 || form.columns > kMaxColumns) {
      fault("wgmma: there is no N of {}", form.columns);
    }
    Block& block = running_block();
    Warp& warp = block.warp();
    Product& product = warp.products.emplace_back();
    product.form = form;
    product.a_in_registers = a_registers != nullptr;
    product.group = warp.committed_groups;
    for (int i = 0; i < kLanes; ++i) {
      if (lane(i).form != form) fault("wgmma: the lanes of a warp pass different operands");
      product.accumulators[i] = lane(i).accumulators;
      if (!product.a_in_registers) continue;
      std::copy_n(lane(i).a_registers, 4, product.a_registers[i].begin());
    }
    warp.unawaited_groups = product.group + 1;
    if (block.scheduler.product_completes_now()) finish_products(product.group + 1);
  });
}

void wgmma_commit() {
  int nothing = 0;
  as_warp("its warp, at wgmma_commit", nothing,
          [](auto /*lane*/) { ++running_block().warp().committed_groups; });
}

void wgmma_wait(int pending_groups) {
  as_warp("its warp, at wgmma_wait", pending_groups, [&](auto /*lane*/) {
    Block& block = running_block();
    Warp& warp = block.warp();
    const int end_group = warp.committed_groups - pending_groups;
    if (!warp.products.empty()) block.scheduler.await_engine();
    finish_products(end_group);
    if (warp.unawaited_groups <= end_group) warp.unawaited_groups = 0;
  });
}

}  // namespace sparsetile::model
