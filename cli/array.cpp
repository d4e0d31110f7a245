#include "array.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/tensor.h"
#include "cpu/threads.h"

namespace sparsetile::cli {
namespace {

constexpr std::align_val_t kHostAlignment{64};
constexpr std::int64_t kPieceElements = std::int64_t{1} << 16;
constexpr std::int64_t kStagedElements = std::int64_t{1} << 23;

void produce_in_pieces(const Array::Producer& produce, std::int64_t first, std::int64_t count,
                       int element_bytes, std::byte* target) {
  cpu::parallel_for(ceil_div(count, kPieceElements), cpu::thread_count(),
                    [&](std::int64_t piece, int /*worker*/) {
                      const std::int64_t start = piece * kPieceElements;
                      produce(first + start, std::min(kPieceElements, count - start),
                              target + start * element_bytes);
                    });
}

std::size_t byte_count(const Tensor& tensor) {
  return element_count(tensor.shape) * size_of(tensor.dtype);
}

}  // namespace

void Array::Free::operator()(std::byte* memory) const { ::operator delete(memory, kHostAlignment); }

Array::Array(DType dtype, const Dims& shape, Device device)
    : tensor_(Tensor::contiguous(nullptr, dtype, shape, device)) {
  // An empty array gets an address too.
  const std::size_t bytes = std::max<std::size_t>(byte_count(tensor_), 1);
  if (device.type == DeviceType::kCpu) {
    host_.reset(static_cast<std::byte*>(::operator new(bytes, kHostAlignment)));
    tensor_.data = host_.get();
  } else {
    buffer_ = gpu::Buffer(device.index, bytes);
    tensor_.data = buffer_.data();
  }
}

std::byte* Array::address_of(std::int64_t element) const {
  return static_cast<std::byte*>(tensor_.data) + element * size_of(tensor_.dtype);
}

void Array::fill(const Producer& produce) {
  const std::int64_t total = element_count(tensor_.shape);
  const int element_bytes = size_of(tensor_.dtype);
  if (host_) {
    produce_in_pieces(produce, 0, total, element_bytes, host_.get());
    return;
  }
  std::vector<std::byte> stage(std::min(total, kStagedElements) * element_bytes);
  for (std::int64_t first = 0; first < total; first += kStagedElements) {
    const std::int64_t count = std::min(kStagedElements, total - first);
    produce_in_pieces(produce, first, count, element_bytes, stage.data());
    gpu::copy_to_device(tensor_.device.index, address_of(first), stage.data(),
                        count * element_bytes);
  }
}

void Array::poison() {
  constexpr unsigned char kAllBits = 0xff;
  if (host_) {
    std::memset(tensor_.data, kAllBits, byte_count(tensor_));
  } else {
    gpu::fill_bytes(tensor_.device.index, tensor_.data, kAllBits, buffer_.bytes());
    gpu::synchronize(tensor_.device.index);
  }
}

std::vector<std::byte> Array::read(std::int64_t first, std::int64_t count) const {
  std::vector<std::byte> bytes(count * size_of(tensor_.dtype));
  if (bytes.empty()) return bytes;
  if (host_) {
    std::memcpy(bytes.data(), address_of(first), bytes.size());
  } else {
    gpu::copy_to_host(tensor_.device.index, bytes.data(), address_of(first), bytes.size());
  }
  return bytes;
}

std::vector<float> Array::read_floats(std::int64_t first, std::int64_t count) const {
  const std::vector<std::byte> bytes = read(first, count);
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = load_float(bytes.data(), tensor_.dtype, i);
  return values;
}

}  // namespace sparsetile::cli
