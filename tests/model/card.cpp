// The library's driver layer, for one pretend card. Work is done by the time it is queued.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "block.h"
#include "compiler.h"
#include "core/errors.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "gpu/architecture.h"
#include "gpu/memory.h"
#include "gpu/tensor_map.h"
#include "model.h"
#include "sparsetile/runtime.h"
#include "tensor_layout.h"

namespace sparsetile {

class gpu::Kernel {
 public:
  KernelSpec spec;
  model::EntryPoint entry;
};

namespace {

u64 number_from_environment(const char* name, u64 otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

struct Card {
  std::mutex mutex;
  /// Sizes by address.
  std::map<std::uintptr_t, std::size_t, std::greater<>> buffers;
  std::map<gpu::KernelSpec, gpu::Kernel> kernels;
  std::mt19937_64 random{model::environment_seed()};
};

Card& card() {
  static Card instance;
  return instance;
}

thread_local int open_scopes = 0;

void require_scope(std::string_view operation) {
  if (open_scopes == 0) fail<DeviceError>(operation, "no DeviceScope is open");
}

/// Checks a host call's device memory.
void check_range(std::string_view operation, int device, const void* address, std::size_t bytes) {
  gpu::device_facts(device);
  const std::scoped_lock lock(card().mutex);
  if (bytes != 0) model::check_global(operation, address, bytes);
}

}  // namespace

std::uint64_t model::environment_seed() {
  return number_from_environment("SPARSETILE_MODEL_SEED", 0);
}

void model::set_seed(std::uint64_t seed) {
  const std::scoped_lock lock(card().mutex);
  card().random.seed(seed);
}

void model::check_global(std::string_view instruction, const void* address, std::size_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const auto below = card().buffers.lower_bound(start);
  if (below == card().buffers.end()) fault("{}: {} lies in no device buffer", instruction, address);
  const std::size_t offset = start - below->first;
  if (offset > below->second || bytes > below->second - offset) {
    fault("{}: {} bytes at offset {} lie outside a device buffer of {}", instruction, bytes, offset,
          below->second);
  }
}

Info info() {
  const gpu::DeviceFacts& facts = gpu::device_facts(0);
  Info result;
  result.cuda.available = true;
  result.cuda.cards.push_back({"Host model", gpu::kHopper, facts.multiprocessors, 0, true,
                               std::string(gpu::path_name(facts.architecture)), facts.architecture,
                               !facts.is_hopper()});
  return result;
}

namespace gpu {

const DeviceFacts& device_facts(int device) {
  static const DeviceFacts facts = plan_card(
      {kHopper, static_cast<int>(number_from_environment("SPARSETILE_MODEL_MULTIPROCESSORS", 2)),
       model::kMaxSharedBytes},
      forced_architecture(), "the model");
  if (device != 0) fail<DeviceError>("device", "there is no card {}: the model has one", device);
  return facts;
}

DeviceScope::DeviceScope(int device) : pushed_(true) {
  device_facts(device);
  ++open_scopes;
}

DeviceScope::~DeviceScope() {
  if (pushed_) --open_scopes;
}

const Kernel& load_kernel(const KernelSpec& spec, int device) {
  const int architecture = device_facts(device).architecture;
  if (spec.threads < 1 || spec.threads > model::kMaxThreads || spec.threads % model::kLanes != 0) {
    fail<DeviceError>("load_kernel", "{} threads are not 1 to 32 whole warps", spec.threads);
  }
  const std::scoped_lock lock(card().mutex);
  auto& kernels = card().kernels;
  if (!kernels.contains(spec)) {
    kernels.emplace(spec, Kernel{spec, model::compile_for_host(spec, architecture)});
  }
  return kernels.at(spec);
}

void launch(const Kernel& kernel, const Grid& grid, const void* params, void* /*stream*/) {
  require_scope("launch");
  check_grid(grid, device_facts(0));
  const std::scoped_lock lock(card().mutex);
  std::vector<int> order(grid.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), card().random);
  for (const int index : order) {
    model::Block block(kernel.spec, grid, index, card().random());
    try {
      block.run(kernel.entry, params);
    } catch (const DeviceError& error) {
      fail<DeviceError>("launch", "{}\n  in block {} of {}\n  with SPARSETILE_MODEL_SEED={} ({})",
                        error.what(), index, kernel.spec.function, model::environment_seed(),
                        block.scheduler.policy());
    }
  }
}

void zero_words(void* address, std::size_t words, void* stream) {
  require_scope("zero_words");
  fill_bytes(0, address, 0, words * sizeof(u32), stream);
}

Buffer::Buffer(int device, std::size_t bytes) : bytes_(bytes), device_(device) {
  // Tests of huge caches touch little of them, so only the start of those is poisoned.
  constexpr std::size_t kMaxPoisonedBytes = std::size_t{64} << 20;
  device_facts(device);
  if (bytes == 0) return;
  if (posix_memalign(&data_, 256, bytes) != 0) {
    fail<DeviceError>("Buffer", "cannot allocate {} bytes", bytes);
  }
  model::poison(data_, std::min(bytes, kMaxPoisonedBytes));
  const std::scoped_lock lock(card().mutex);
  card().buffers[reinterpret_cast<std::uintptr_t>(data_)] = bytes;
}

Buffer::~Buffer() {
  const std::scoped_lock lock(card().mutex);
  card().buffers.erase(reinterpret_cast<std::uintptr_t>(data_));
  std::free(data_);
}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  std::swap(device_, other.device_);
  return *this;
}

void copy_to_device(int device, void* target, const void* source, std::size_t bytes,
                    void* /*stream*/) {
  check_range("copy_to_device", device, target, bytes);
  std::copy_n(static_cast<const u8*>(source), bytes, static_cast<u8*>(target));
}

void copy_to_host(int device, void* target, const void* source, std::size_t bytes,
                  void* /*stream*/) {
  check_range("copy_to_host", device, source, bytes);
  std::copy_n(static_cast<const u8*>(source), bytes, static_cast<u8*>(target));
}

void fill_bytes(int device, void* target, unsigned char value, std::size_t bytes,
                void* /*stream*/) {
  check_range("fill_bytes", device, target, bytes);
  std::fill_n(static_cast<u8*>(target), bytes, value);
}

void synchronize(int device, void* /*stream*/) { device_facts(device); }

device::TensorMap make_tensor_map(const Tensor& tensor, const Dims& box, Swizzle swizzle) {
  constexpr std::string_view kOperation = "make_tensor_map";
  require_scope(kOperation);
  if (device_facts(0).architecture < kHopper) {
    fail<DeviceError>(kOperation, "sm_{} has no tensor maps", device_facts(0).architecture);
  }
  if (!fits_tensor_map(tensor) || tensor.rank() != model::TensorLayout::kRank ||
      box.rank() != tensor.rank()) {
    fail<DeviceError>(kOperation, "shape {}, strides {} and box {} do not fit five dimensions",
                      to_string(tensor.shape), to_string(tensor.strides), to_string(box));
  }
  model::TensorLayout layout;
  layout.base = static_cast<u8*>(tensor.data);
  layout.element_bytes = size_of(tensor.dtype);
  layout.swizzle = swizzle == Swizzle::k128Bytes;
  const i64 row_bytes = box.back() * layout.element_bytes;
  // The driver also takes swizzled rows of under 128 bytes, which the model does not lay out.
  if (std::any_of(box.begin(), box.end(), [](i64 extent) { return extent < 1 || extent > 256; }) ||
      row_bytes % model::kChunkBytes != 0 || (layout.swizzle && row_bytes != 128) ||
      element_count(box) * layout.element_bytes > model::kMaxSharedBytes) {
    fail<DeviceError>(kOperation,
                      "box {} must fit shared memory, with extents of 1 to 256 and rows of a "
                      "multiple of 16 bytes (128 when swizzled)",
                      to_string(box));
  }
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    layout.extents[axis] = tensor.shape[axis];
    layout.stride_bytes[axis] = tensor.strides[axis] * layout.element_bytes;
    layout.box[axis] = static_cast<int>(box[axis]);
  }
  // To fill a box with zeros, the engine may read anywhere that its map covers.
  check_range(kOperation, 0, tensor.data, byte_range(tensor).size());
  device::TensorMap map{};
  std::memcpy(&map, &layout, sizeof layout);
  return map;
}

}  // namespace gpu
}  // namespace sparsetile
