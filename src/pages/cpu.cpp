#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/rows.h"
#include "cpu/threads.h"
#include "pages/codec.h"
#include "pages/transfer.h"

namespace sparsetile::pages {
namespace {

/// A decode step's few tokens are not worth waking threads for.
constexpr std::int64_t kTaskTokens = 128;
constexpr int kWidest = kFp8V32.width;

/// Steps count bytes.
void copy_numbers(const void* from, std::int64_t from_step, void* to, std::int64_t to_step,
                  std::int64_t count, int bytes) {
  if (from_step == bytes && to_step == bytes) {
    std::memcpy(to, from, count * bytes);
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<std::byte*>(to) + i * to_step,
                static_cast<const std::byte*>(from) + i * from_step, bytes);
  }
}

class TokenMover {
 public:
  explicit TokenMover(const Transfer& transfer)
      : transfer_(transfer),
        layout_(transfer.layout),
        bytes_(size_of(transfer.rows.dtype)),
        step_(layout_.width > 1 ? transfer.rows.strides.back() * bytes_ : bytes_) {}

  void move(std::int64_t token) const {
    const Tensor& slots = transfer_.slots;
    const Tensor& rows = transfer_.rows;
    const std::int64_t slot =
        load_integer(slots.data, slots.dtype, offset_of(slots.shape, slots.strides, token));
    void* row = cpu::address_of(rows, offset_of(slots.shape, rows.strides, token));
    if (slot >= 0 && slot < layout_.slots()) {
      transfer_.write ? write(row, slot) : read(slot, row);
    } else if (!transfer_.write) {
      const float zero = 0;
      copy_numbers(&zero, 0, row, step_, layout_.width, bytes_);
    }
  }

 private:
  void write(const void* row, std::int64_t slot) const {
    if (layout_.format == PageFormat::kPlain) {
      copy_numbers(row, step_, layout_.row(slot), layout_.column_stride, layout_.width, bytes_);
      return;
    }
    std::array<float, kWidest> values{};
    cpu::load_row(kernels_, cpu::RowFormat::of(transfer_.rows), row, values.data());
    encode_row(fp8_format(layout_.format), values.data(), layout_.row(slot), layout_.scales(slot));
  }

  void read(std::int64_t slot, void* row) const {
    if (layout_.format == PageFormat::kPlain) {
      copy_numbers(layout_.row(slot), layout_.column_stride, row, step_, layout_.width, bytes_);
      return;
    }
    std::array<std::uint16_t, kWidest> values{};
    decode_row(kernels_, fp8_format(layout_.format), layout_.row(slot), layout_.scales(slot),
               values.data());
    copy_numbers(values.data(), bytes_, row, step_, layout_.width, bytes_);
  }

  const Transfer& transfer_;
  const Layout& layout_;
  const cpu::Kernels& kernels_ = cpu::current_kernels();
  int bytes_;
  std::int64_t step_;
};

}  // namespace

void run_on_cpu(const Transfer& transfer) {
  const TokenMover mover(transfer);
  const std::int64_t tokens = element_count(transfer.slots.shape);
  cpu::parallel_for(ceil_div(tokens, kTaskTokens), cpu::thread_count(),
                    [&](std::int64_t task, int /*worker*/) {
                      const std::int64_t end = std::min(tokens, (task + 1) * kTaskTokens);
                      for (std::int64_t i = task * kTaskTokens; i < end; ++i) mover.move(i);
                    });
}

}  // namespace sparsetile::pages
