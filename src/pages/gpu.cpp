#include "gpu/kernel_list.h"
#include "layout/row_plan.h"
#include "pages/kernels/params.h"
#include "pages/transfer.h"

namespace sparsetile::pages {
namespace {

const gpu::KernelSpec& kernel(bool write) {
  const auto spec = [](const char* name, const char* function) {
    return gpu::KernelSpec{name, "pages/kernels/transfer.cuh", function, "pages::TransferParams",
                           layout::kRowThreads};
  };
  static const gpu::KernelSpec writer = spec("write_pages", "pages::transfer<true>");
  static const gpu::KernelSpec reader = spec("read_pages", "pages::transfer<false>");
  return write ? writer : reader;
}

bool has_aligned_tokens(const Layout& layout) {
  const auto offsets = reinterpret_cast<std::uintptr_t>(layout.data) |
                       static_cast<std::uintptr_t>(layout.page_stride | layout.row_stride);
  return offsets % sizeof(device::Words4) == 0 &&
         (layout.format != PageFormat::kPlain || layout.column_stride == size_of(layout.dtype));
}

}  // namespace

void run_on_gpu(const Transfer& transfer, void* stream) {
  const Layout& pages = transfer.layout;
  layout::RowPlan plan(transfer.rows.shape);
  plan.admit(transfer.rows);
  plan.admit(transfer.slots);
  const TransferParams params{
      .space = plan.space(),
      .slots = plan.view(transfer.slots),
      .rows = plan.view(transfer.rows),
      .slot_type = static_cast<device::Scalar>(transfer.slots.dtype),
      .row_type = static_cast<device::Scalar>(transfer.rows.dtype),
      .data = reinterpret_cast<u8*>(pages.data),
      .slot_count = pages.slots(),
      .page_size = pages.page_size,
      .page_stride = pages.page_stride,
      .row_stride = pages.row_stride,
      .column_stride = pages.column_stride,
      .scales_at = pages.scales_at,
      .scale_stride = pages.scale_stride,
      .format = pages.format == PageFormat::kPlain ? Fp8Format{} : fp8_format(pages.format),
      .aligned = has_aligned_tokens(pages)};
  const gpu::DeviceScope scope(pages.device.index);
  gpu::launch(gpu::load_kernel(kernel(transfer.write), pages.device.index), plan.grid(), &params,
              stream);
}

std::vector<gpu::KernelSpec> tuned_kernels() { return {kernel(true), kernel(false)}; }

}  // namespace sparsetile::pages
