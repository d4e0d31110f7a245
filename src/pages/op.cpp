// write_pages and read_pages: checks the arguments, and picks the back end.

#include <array>

#include "gpu/memory.h"
#include "layout/host_view.h"
#include "pages/transfer.h"

namespace sparsetile {
namespace {

constexpr Checks kWrite("write_pages");
constexpr Checks kRead("read_pages");

pages::Layout describe_slots(const Checks& check, const Pages& pages, const Argument& slots) {
  const pages::Layout layout = pages::describe(check, "pages", pages);
  check.view(slots, {"pages", &pages.data});
  check.integer(slots);
  if (slots->rank() == Dims::kMaxRank) {
    check.fail("slots has shape {}, expected fewer than {} dimensions", to_string(slots->shape),
               Dims::kMaxRank);
  }
  if (layout.device.type != DeviceType::kCpu && layout.dtype == DType::kFloat32) {
    check.fail<Unsupported>("pages is float32, expected bfloat16 or float16 on the GPU");
  }
  return layout;
}

Dims rows_shape(const pages::Layout& layout, const Tensor& slots) {
  Dims shape = with_unit_axis(slots, slots.rank()).shape;
  shape[slots.rank()] = layout.width;
  return shape;
}

void check_values(const Checks& check, const pages::Transfer& transfer, void* stream) {
  const layout::HostView slots(transfer.slots, stream);
  for (std::int64_t entry = 0; entry < element_count(slots->shape); ++entry) {
    const std::int64_t slot =
        load_integer(slots->data, slots->dtype, offset_of(slots->shape, slots->strides, entry));
    if (slot < -1 || slot >= transfer.layout.slots()) {
      check.fail("slots holds {} at entry {}, expected -1 or one of {} slots", slot, entry,
                 transfer.layout.slots());
    }
  }
}

void run(const Pages& pages, const Tensor& slots, const Tensor& rows, bool write, void* stream) {
  const Checks& check = write ? kWrite : kRead;
  const Argument named_pages{"pages", &pages.data};
  const Argument named_slots{"slots", &slots};
  const Argument named_rows{"rows", &rows};
  const pages::Transfer transfer{describe_slots(check, pages, named_slots), slots, rows, write};
  check.view(named_rows, named_pages);
  if (write && pages.format != PageFormat::kPlain) {
    check.floating(named_rows);
  } else {
    check.dtype(named_rows, transfer.layout.dtype);
  }
  check.shape(named_rows, rows_shape(transfer.layout, slots));
  check.memory(std::array{named_slots, write ? named_rows : named_pages},
               std::array{write ? named_pages : named_rows});
  if (element_count(rows.shape) == 0) return;
  const bool checking = checks_values();
  if (checking) check_values(check, transfer, stream);
  if (rows.device.type == DeviceType::kCpu) {
    pages::run_on_cpu(transfer);
    return;
  }
  pages::run_on_gpu(transfer, stream);
  if (checking) gpu::synchronize(rows.device.index, stream);
}

}  // namespace

void write_pages(const Pages& pages, const Tensor& slots, const Tensor& rows,
                 const Context& context) {
  run(pages, slots, rows, true, context.stream);
}

void read_pages(const Pages& pages, const Tensor& slots, const Tensor& rows,
                const Context& context) {
  run(pages, slots, rows, false, context.stream);
}

Dims read_pages_out_shape(const Pages& pages, const Tensor& slots) {
  return rows_shape(describe_slots(kRead, pages, {"slots", &slots}), slots);
}

}  // namespace sparsetile
