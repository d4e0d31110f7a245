#include "layout/host_view.h"

#include "core/overlap.h"
#include "gpu/memory.h"

namespace sparsetile::layout {

HostView::HostView(const Tensor& tensor, void* stream) : view_(tensor) {
  const ByteRange range = byte_range(tensor);
  if (tensor.device.type == DeviceType::kCpu || range.size() == 0) return;
  copy_.resize(range.size());
  gpu::copy_to_host(tensor.device.index, copy_.data(),
                    static_cast<const std::byte*>(tensor.data) + range.begin, copy_.size(), stream);
  view_.data = copy_.data() - range.begin;
  view_.device = {};
}

}  // namespace sparsetile::layout
