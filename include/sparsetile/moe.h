#pragma once

// Expert parallelism: `dispatch` takes tokens to their experts' ranks, and `combine` brings the
// weighted sums back. A token crosses to each other node at most once each way.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile::moe {

/// All ranks of a group give the same values, apart from `device.index`, `max_sms` and `timeout`.
struct GroupOptions {
  std::int64_t experts = 0;
  std::int64_t hidden = 0;
  std::int64_t top_k = 0;
  /// The most tokens that one rank gives to one dispatch.
  std::int64_t max_tokens = 0;
  /// The type of tokens, of the experts' outputs and of the sums.
  DType dtype = DType::kBFloat16;
  Device device{};
  /// Each rank's node, by any numbers. By default the ranks of one host are a node.
  std::vector<int> nodes{};
  /// Each expert's rank. By default consecutive runs, the first `experts % ranks` one longer.
  std::vector<int> placement{};
  /// Each local expert's rows start at a multiple of it.
  std::int64_t align = 1;
  /// The rows that a rank can receive, padding included. By default the worst case.
  std::optional<std::int64_t> capacity{};
  /// Local expert `e` starts at row `e * rows_per_expert` whatever the counts, as a masked grouped
  /// GEMM wants. It takes the place of `align` and `capacity`.
  std::optional<std::int64_t> rows_per_expert{};
  /// The most multiprocessors that a rank takes. By default its share of the card.
  std::optional<int> max_sms{};
  /// Seconds that a rank waits for another.
  double timeout = 60;
  /// The tokens of one rank that can be on their way at once. More go through in rounds. By default
  /// all, or as many as keep the largest buffer within 512 MiB.
  std::optional<std::int64_t> ring_tokens{};
  /// For prefill over NCCL: calls read the counts back and send only the rows in use. They
  /// synchronise, and cannot be captured.
  bool exact = false;
  /// Every dispatch is FP8, so its buffers, which NCCL sends whole unless `exact`, are halved.
  bool fp8_only = false;
  /// The width of `Tokens::tags`.
  std::int64_t tag_words = 0;
};

/// What a rank gives to `dispatch`. `T` differs by rank, and may be 0.
struct Tokens {
  /// `[T, hidden]`, of the group's type, or e4m3 with `scales`.
  Tensor x;
  /// Integers `[T, top_k]`; -1 is none.
  Tensor expert_ids;
  /// Floating `[T, top_k]`.
  Tensor weights;
  /// Float32 `[T, ceil(hidden / 128)]`, for e4m3 `x`.
  std::optional<Tensor> scales{};
  /// Int32 `[T, tag_words]`: anything that should arrive with each copy of a token.
  std::optional<Tensor> tags{};
};

/// What `dispatch` writes. It is the caller's memory, so any number of dispatches can await their
/// `combine`. Rows outside the experts' ranges are left as they were.
struct Dispatched {
  /// `[capacity, hidden]` with contiguous rows, of the group's type, or e4m3 for an FP8 dispatch.
  /// Local expert `e` has `expert_starts[e]` to `expert_ends[e]`, by source rank, token and slot.
  Tensor rows;
  /// Int32 `[local experts]`.
  Tensor expert_starts;
  Tensor expert_ends;
  /// Int32 `[route_words]`, contiguous: the way back, for `combine`.
  Tensor routes;
  /// With e4m3 rows: float32 `[capacity, ceil(hidden / 128)]`, of any strides. With
  /// `rows_per_expert` it may be `[local experts, rows_per_expert, ceil(hidden / 128)]`.
  std::optional<Tensor> scales{};
  /// Int32 `[capacity, tag_words]`.
  std::optional<Tensor> tags{};
};

/// The bytes that one rank has sent to other nodes.
struct Traffic {
  /// Rows in use, with their scales and tags.
  std::int64_t dispatch_payload_bytes = 0;
  std::int64_t combine_payload_bytes = 0;
  /// All that the transport carried: routing, padding and the unused part of whole buffers too.
  std::int64_t dispatch_wire_bytes = 0;
  std::int64_t combine_wire_bytes = 0;
};

class Engine;

/// One member of a group. All ranks make the same calls in the same order, each on its own thread
/// or process. GPU calls are queued on `Context::stream`, and need no workspace.
///
/// A call that one rank refuses, or in which a rank overflows, is an InvalidArgument on all, and
/// the group stays usable. After a Timeout, or calls out of order, every call throws. On the GPU,
/// what the host cannot see at once is thrown by `check`, or by a later `combine` once it has taken
/// part. Any later call throws what ends the group.
class SPARSETILE_API Rank {
 public:
  explicit Rank(std::unique_ptr<Engine> engine);
  ~Rank();
  Rank(Rank&& other) noexcept;
  Rank& operator=(Rank&& other) noexcept;

  int index() const;
  int ranks() const;
  /// With every default filled in, and the nodes numbered from 0.
  const GroupOptions& options() const;
  /// Ascending.
  std::span<const int> local_experts() const;
  /// The extents of `Dispatched::rows` and `Dispatched::routes`.
  std::int64_t capacity() const;
  std::int64_t route_words() const;

  /// Quantises when `got.rows` is e4m3 and `tokens.x` is not, with a power-of-two scale for each
  /// 128 numbers.
  void dispatch(const Tokens& tokens, const Dispatched& got, const Context& context = {});

  /// Writes the `routes` that a dispatch would, and moves no rows: for weights that come late.
  void route(const Tensor& expert_ids, const Tensor& weights, const Tensor& routes,
             const Context& context = {});

  /// `out[t] = sum_k weights[t, k] * (that expert's row for t)`. `expert_rows [at most capacity,
  /// hidden]` lies as `Dispatched::rows` did, and `out` is `[T, hidden]`.
  void combine(const Tensor& expert_rows, const Tensor& routes, const Tensor& out,
               const Context& context = {});

  enum class Call : std::uint8_t { kDispatch, kRoute, kCombine };
  /// Takes the place of a call whose arguments the caller itself has refused, so that the other
  /// ranks get an error and not a time-out. For a combine, give its `routes` if there are any.
  void refuse(Call call, const std::optional<Tensor>& routes = {}, const Context& context = {});

  /// Waits for the calls so far, and for `Context::stream`, where a graph may have replayed some.
  /// Throws what went wrong in them.
  void check(const Context& context = {});

  /// The totals since the group was made. Waits as `check` does.
  Traffic traffic(const Context& context = {});

 private:
  std::unique_ptr<Engine> engine_;
};

/// Makes `ranks` ranks in this process. `cards`, if given, has each rank's `Device::index`.
SPARSETILE_API std::vector<Rank> local_group(int ranks, const GroupOptions& options,
                                             std::span<const int> cards = {});

/// Bytes to or from another rank.
struct Message {
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// The processes that form a group, as their launcher knows them.
struct Communicator {
  int rank = 0;
  int ranks = 1;
  /// Fills `all` with every rank's `mine`, in the order of the ranks. Only `join` calls it.
  std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)> all_gather{};
  /// Carries the messages of a group on the CPU, and returns when all have been sent and received.
  /// Those between two ranks match in order, and have equal sizes. None is empty or to this rank.
  /// Throws Timeout, naming a peer, after `timeout` seconds.
  std::function<void(std::span<const Message> sends, std::span<const Message> receives,
                     double timeout)>
      exchange{};
};

/// Makes this process's rank; all call it. On the GPU, a node shares memory by CUDA IPC, and NCCL
/// joins the nodes. Options that are wrong on any rank, or differ, are an error on all.
SPARSETILE_API Rank join(const Communicator& communicator, const GroupOptions& options);

/// The memory of the rank that needs most.
struct GroupBytes {
  /// What the group allocates when it is made.
  std::int64_t buffers = 0;
  /// One `Dispatched`.
  std::int64_t results = 0;

  std::int64_t total() const { return buffers + results; }
};

/// Needs no GPU.
SPARSETILE_API GroupBytes group_bytes(int ranks, const GroupOptions& options);

}  // namespace sparsetile::moe
