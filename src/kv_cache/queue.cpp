#include "kv_cache/queue.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"
#include "gpu/kernel_list.h"
#include "kv_cache/kernels/prepare.h"

namespace sparsetile::kv {
namespace {

gpu::KernelSpec prepare_kernel() {
  return {"prepare_step", "kv_cache/kernels/upkeep.cuh", "kv::prepare_step", "kv::PrepareParams",
          kThreads};
}

gpu::KernelSpec copy_kernel() {
  return {"copy_slots", "kv_cache/kernels/upkeep.cuh", "kv::copy_slots", "kv::CopyParams",
          kThreads};
}

void prepare_on_cpu(const PrepareParams& params) {
  constexpr Team kAlone{0, 1};
  for (i32 b = 0; b < params.count; ++b) {
    const Entry entry = reinterpret_cast<const Entry*>(params.message)[b];
    patch_pages(params, entry, b, kAlone);
    write_tables(params, entry, b, kAlone);
  }
  write_absent(params, kAlone);
}

void copy_on_cpu(const CopyParams& params) {
  for (int pool = 0; pool < kPools; ++pool) {
    const Pool& from = params.from[pool];
    const Pool& to = params.to[pool];
    for (i32 layer = 0; layer < params.layers; ++layer) {
      for (const Copy& copy : std::span(params.copies, params.count)) {
        std::memcpy(to.data + layer * to.layer_bytes + copy.to * to.slot_bytes,
                    from.data + layer * from.layer_bytes + copy.from * from.slot_bytes,
                    copy.slots * from.slot_bytes);
      }
    }
  }
}

}  // namespace

std::vector<gpu::KernelSpec> tuned_kernels() { return {prepare_kernel(), copy_kernel()}; }

Outbox::Outbox(Device device) : device_(device) {
  if (device.type == DeviceType::kCpu) return;
  const gpu::DeviceScope scope(device.index);
  prepare_ = &gpu::load_kernel(prepare_kernel(), device.index);
  copy_ = &gpu::load_kernel(copy_kernel(), device.index);
  staging_.emplace(device.index);
}

Queue::Queue(const Checks& check, Outbox& outbox, void* stream) : outbox_(outbox), stream_(stream) {
  if (outbox.device_.type == DeviceType::kCpu) return;
  scope_.emplace(outbox.device_.index);
  if (gpu::is_capturing(stream)) {
    check.fail("the stream is being captured, expected only attend within a graph");
  }
}

i32* Queue::reserve(std::int64_t words) {
  const std::size_t bytes = words * sizeof(i32);
  if (outbox_.staging_) return static_cast<i32*>(outbox_.staging_->reserve(bytes));
  std::vector<device::Words4>& message = outbox_.on_host_;
  message.resize(std::max(message.size(), ceil_div(bytes, sizeof(device::Words4))));
  return reinterpret_cast<i32*>(message.data());
}

void Queue::send() {
  if (outbox_.staging_) outbox_.staging_->send(stream_);
}

void Queue::prepare(const PrepareParams& params) const {
  if (!on_gpu()) return prepare_on_cpu(params);
  gpu::launch(*outbox_.prepare_, {params.count + 1, sizeof(Entry)}, &params, stream_);
}

void Queue::copy(const CopyParams& params) const {
  if (params.count == 0) return;
  if (!on_gpu()) return copy_on_cpu(params);
  const std::int64_t runs = params.in_order ? 1 : params.count;
  gpu::launch(*outbox_.copy_, {runs * params.layers * kPools}, &params, stream_);
}

void Queue::move(const rope::Move& move) const {
  if (!on_gpu()) return rope::move_on_cpu(move, {});
  rope::move_on_gpu(move, {}, outbox_.device_.index, stream_);
}

}  // namespace sparsetile::kv
