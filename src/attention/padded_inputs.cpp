#include "attention/padded_inputs.h"

#include <utility>

#include "attention/plan.h"
#include "core/arithmetic.h"
#include "core/tensor.h"
#include "device/shared_layout.h"
#include "gpu/tensor_map.h"
#include "layout/copy.h"

namespace sparsetile::attn {
namespace {

/// A copy costs about as much as the slow loads of this many rows' tiles.
constexpr std::int64_t kRowsWorthACopy = 512;
/// With more keys for each query, lengths or masks may well leave most of them unread.
constexpr std::int64_t kMostCopiedKeysPerQuery = 8;

/// Rows start on cache lines, unless that would more than double them.
Dims padded_shape(const Tensor& tensor) {
  Dims shape = tensor.shape;
  shape[3] = round_up<std::int64_t>(shape[3], 2 * shape[3] >= device::kSlabColumns
                                                  ? device::kSlabColumns
                                                  : device::kPieceColumns);
  return shape;
}

std::size_t padded_bytes(const Tensor& tensor) {
  if (gpu::fits_tensor_map(tensor)) return 0;
  return element_count(padded_shape(tensor)) * size_of(tensor.dtype);
}

void move_to(Tensor& tensor, void* memory, void* stream) {
  Tensor padded = Tensor::contiguous(memory, tensor.dtype, padded_shape(tensor), tensor.device);
  padded.shape = tensor.shape;
  layout::copy_on_gpu(tensor, padded, stream);
  tensor = padded;
}

}  // namespace

PaddedInputs::PaddedInputs(const Problem& problem, const gpu::DeviceFacts& facts) {
  const std::int64_t sequences = problem.ragged() ? problem.batch.count : 1;
  if (problem.paged() || !facts.is_hopper() ||
      problem.queries() * problem.group_heads() < kRowsWorthACopy * sequences ||
      problem.keys() > kMostCopiedKeysPerQuery * problem.queries()) {
    return;
  }
  // A query is loaded once, so it is worth a copy only if cp.async cannot take it.
  if (unit_of(problem.q) == 0) q_bytes_ = padded_bytes(problem.q);
  k_bytes_ = padded_bytes(problem.k);
  v_bytes_ = padded_bytes(problem.v);
}

void PaddedInputs::place(Problem& problem, void* memory, void* stream) const {
  auto* next = static_cast<std::byte*>(memory);
  for (const auto& [tensor, bytes] :
       {std::pair{&problem.q, q_bytes_}, {&problem.k, k_bytes_}, {&problem.v, v_bytes_}}) {
    if (bytes != 0) move_to(*tensor, next, stream);
    next += bytes;
  }
}

}  // namespace sparsetile::attn
