// Dispatch and combine on the GPU: the order of a call's kernels and exchanges.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <string>

#include "core/errors.h"
#include "gpu/memory.h"
#include "gpu/peers.h"
#include "gpu/staging.h"
#include "moe/crossings.h"
#include "moe/launches.h"

namespace sparsetile::moe {
namespace {

class GpuEngine : public Engine {
 public:
  GpuEngine(Group group, int rank, std::unique_ptr<Transport> transport, int sharers)
      : Engine(std::move(group), rank, std::move(transport)),
        device_(group_.options().device.index),
        blocks_(std::clamp(gpu::device_facts(device_).multiprocessors / sharers, 1,
                           group_.options().max_sms.value_or(INT32_MAX))),
        map_(group_, rank, transport_->windows()),
        crossings_(group_, map_),
        kernels_(group_.options(), map_.shape),
        status_(device_, sizeof(Status)),
        last_call_(device_),
        counts_(crossings_.unread_counts()) {
    map_.shape.status = static_cast<Status*>(status_.data());
    map_.shape.signature = signature_;
    map_.upload(device_);
  }

  i64 route_words() const override { return RouteLayout{map_.shape}.words(); }

  void dispatch(const DispatchCall& call, void* stream) override {
    run_call(false, stream, [&] {
      if (!captures_) mark_ = {mark_.dispatches + 1, 0};
      queue_dispatch(call);
      if (call.refusal) forgo_combine();
    });
  }

  void combine(const CombineCall& call, void* stream) override {
    const bool has_fault = std::atomic_ref(map_.shape.status->passing).load() != 0;
    run_call(true, stream, [&] { queue_combine(call); });
    // Ranks see a fault at different times, so the call that reports one must still take part. A
    // dispatch could not: its combine would be missing.
    if (has_fault && !captures_ && !call.refusal) check(stream);
  }

  void check(void* stream) override {
    const gpu::DeviceScope scope(device_);
    finish_calls(stream);
    stream_ = stream;
    guarded([&] { throw_if_failed(); });
    const Fault fault{std::atomic_ref(map_.shape.status->passing).exchange(0)};
    if (!fault) return;
    u32* const owes_combine = &map_.shape.control->owes_combine;
    u32 owes = 0;
    gpu::copy_to_host(device_, &owes, owes_combine, sizeof owes, stream);
    if (owes != 0) {
      run_call(true, stream, [&] {
        gpu::zero_words(owes_combine, 1, stream);
        forgo_combine();
      });
    }
    group_.raise(fault);
  }

  Traffic traffic(void* stream) override {
    const gpu::DeviceScope scope(device_);
    finish_calls(stream);
    ByteCounts out{};
    ByteCounts back{};
    gpu::copy_to_host(device_, &out, &map_.shape.control->dispatch_bytes, sizeof out, stream);
    gpu::copy_to_host(device_, &back, &map_.shape.control->combine_bytes, sizeof back, stream);
    return {out.payload, back.payload, out.wire, back.wire};
  }

 private:
  void finish_calls(void* stream) const {
    last_call_.synchronize();
    gpu::synchronize(device_, stream);
  }

  void throw_if_device_failed() const {
    const Fault fault{std::atomic_ref(map_.shape.status->fatal).load()};
    if (!fault) return;
    // One broken link can stop a whole exchange, so the transport may know more.
    std::string remark;
    try {
      transport_->check();
    } catch (const Error& error) {
      remark = fmt::format("; {}", error.what());
    }
    group_.raise(fault, remark);
  }

  void throw_if_failed() const {
    throw_if_device_failed();
    if (failure_) std::rethrow_exception(failure_);
    if (missing_) group_.raise(Fault::of(Trouble::kTimeout, orders_.in_combine, *missing_));
    transport_->check();
  }

  /// A call that stops half way leaves the ranks out of step for good.
  template <class Body>
  void guarded(const Body& body) {
    try {
      body();
    } catch (const Error&) {
      failure_ = std::current_exception();
      transport_->reach({INT64_MAX, INT64_MAX});
      // The kernels name the rank that is missing.
      if (!gpu::is_capturing(stream_)) finish_calls(stream_);
      throw_if_device_failed();
      throw;
    }
  }

  template <class Queue>
  void run_call(bool in_combine, void* stream, const Queue& queue) {
    const gpu::DeviceScope scope(device_);
    captures_ = gpu::is_capturing(stream);
    if (captures_ && map_.shape.compacts) {
      fail<Unsupported>(in_combine ? "combine" : "dispatch",
                        "the stream is capturing, expected a group that is not exact");
    }
    stream_ = stream;
    follows_kernel_ = false;
    guarded([&] {
      throw_if_failed();
      if (captures_) {
        transport_->expect_graphs();
      } else if (stream != last_stream_) {
        last_call_.precede(stream);
      }
      orders_ = {
          .in_combine = in_combine, .opens_call = true, .call = std::max(orders_.call + 1, 1U)};
      queue();
      if (captures_) return;
      last_call_.record(stream);
      last_stream_ = stream;
    });
  }

  int sum_levels() const { return map_.shape.nodes > 1 ? 3 : 2; }

  /// The orders of a round's first kernel, which needs its slot of the ring free.
  StepOrders credit(int round, int round_steps) const {
    const int slots = map_.shape.slots;
    if (round == 0) return {.wait = orders_.in_combine ? Wait::kLastCombine : Wait::kLastDispatch};
    // The slot was read by the second step of the round that used it last.
    return round < slots ? StepOrders{.wait = Wait::kNothing}
                         : StepOrders{.lag = slots * round_steps - 2};
  }

  /// Adds the call's part to `params.orders`.
  template <class Params>
  void launch(const StepKernel& kernel, Params& params, bool is_step, int blocks) {
    if (params.orders.wait != Wait::kNothing && !missing_ && !captures_) {
      missing_ = transport_->await(launched_);
    }
    params.orders.in_combine = orders_.in_combine;
    params.orders.opens_call = std::exchange(orders_.opens_call, false);
    params.orders.call = orders_.call;
    params.orders.position = orders_.position;
    params.orders.missing = missing_.value_or(-1);
    gpu::launch(*kernel.kernel, {blocks, kernel.shared_bytes, std::exchange(follows_kernel_, true)},
                &params, stream_);
    if (is_step) ++orders_.position;
    if (captures_) return;
    ++mark_.launches;
    transport_->reach(launched_ = mark_);
  }

  void exchange(const Exchange& messages) {
    follows_kernel_ = false;
    if (!missing_) transport_->exchange(messages.sends, messages.receives, stream_);
  }

  /// Other ranks may queue the combine of a failed dispatch before they know of it. Its kernels do
  /// nothing, but they count as launches, and its exchanges need their other halves.
  void forgo_combine() {
    if (!captures_) {
      mark_.launches += i64{map_.shape.rounds} * sum_levels();
      transport_->reach(mark_);
    }
    for (int round = 0; round < map_.shape.rounds && map_.exchanges; ++round) {
      exchange(crossings_.sums(round, crossings_.unread_counts()));
    }
  }

  /// Sends the manifest ahead of the rows, and reads the counts back.
  Crossings::Manifests learn_counts(SendParams& send, i32* routes) {
    send.orders = credit(0, 2);
    send.writes_manifest = true;
    launch(kernels_.send, send, false, 1);
    Exchange messages;
    crossings_.add_manifests(messages);
    exchange(messages);
    send.cost.fixed = messages.sent_bytes();
    Crossings::Manifests manifests = crossings_.read_manifests(device_, stream_);
    if (manifests.missing) missing_ = manifests.missing;
    counts_ = manifests.counts;
    if (routes != nullptr) {
      gpu::copy_to_device(device_, routes + RouteLayout{map_.shape}.sizes_at(), counts_.data(),
                          counts_.size() * sizeof(i32), stream_);
    }
    return manifests;
  }

  void queue_dispatch(const DispatchCall& call) {
    const GroupShape& shape = map_.shape;
    SendParams send = send_params(group_, shape, call);
    ReceiveParams receive = receive_params(group_, shape, call);
    const std::optional<TurnParams> turn = divert_scales(receive);
    std::vector<Cargo> lane_cargo;
    if (shape.compacts) lane_cargo = learn_counts(send, receive.routes).cargo;
    if (!map_.exchanges) {
      send.cost = {(shape.nodes - 1) * shape.manifest_bytes(send.tokens), send.format.stride()};
    }
    for (int round = 0; round < shape.rounds; ++round) {
      send.round = round;
      send.writes_manifest = round == 0 && !shape.compacts;
      Exchange messages;
      if (send.writes_manifest) crossings_.add_manifests(messages);
      crossings_.add_tokens(messages, round, counts_, call.cargo, lane_cargo);
      send.cost.fixed += messages.sent_bytes();
      send.orders = credit(round, 2);
      send.orders.before_exchange = map_.exchanges;
      send.packs = true;
      launch(kernels_.send, send, true, blocks_);
      send.cost.fixed = 0;
      if (map_.exchanges) {
        exchange(messages);
        relay(round);
      }
      receive.round = round;
      receive.orders = {.waits_for_all = true, .closes_call = round == shape.rounds - 1};
      launch(kernels_.receive, receive, true, blocks_);
    }
    if (turn)
      gpu::launch(*kernels_.turn, {.blocks = blocks_, .starts_early = true}, &*turn, stream_);
  }

  void relay(int round) {
    SendParams params{};
    params.shape = map_.shape;
    params.orders.wait = Wait::kNothing;
    params.round = round;
    params.relays = true;
    launch(kernels_.send, params, false, 1);
  }

  /// The sizes of a combine's exchanges. Without its routes, the last dispatch's are the best
  /// guess.
  RowCounts counts_of(const i32* routes) const {
    if (!map_.shape.compacts || routes == nullptr) return counts_;
    const RouteLayout layout{map_.shape};
    RowCounts words(layout.sizes_at() + layout.size_count());
    gpu::copy_to_host(device_, words.data(), routes, words.size() * sizeof(i32), stream_);
    if (static_cast<u32>(words[RouteLayout::kSignature]) != signature_) return counts_;
    if (words[RouteLayout::kFailed] != 0) return crossings_.unread_counts();
    return {words.begin() + layout.sizes_at(), words.end()};
  }

  void queue_combine(const CombineCall& call) {
    const GroupShape& shape = map_.shape;
    const RowCounts counts = counts_of(call.routes);
    for (int round = 0; round < shape.rounds; ++round) {
      const auto sum = [&](Level level, const StepOrders& orders, const WireCost& cost = {}) {
        SumParams params = sum_params(group_, map_, call, round, level);
        params.orders = orders;
        params.orders.closes_call = params.is_last && round == shape.rounds - 1;
        params.cost = cost;
        launch(kernels_.sum_for(params), params, true, blocks_);
      };
      sum(Level::kRank, credit(round, sum_levels()));
      if (map_.exchanges) {
        const Exchange messages = crossings_.sums(round, counts);
        sum(Level::kNode, {.before_exchange = true}, {.fixed = messages.sent_bytes()});
        exchange(messages);
        sum(Level::kToken, {.wait = Wait::kNothing});
        continue;
      }
      const i64 notes = round == 0 ? shape.ranks - shape.members : 0;
      sum(Level::kNode, {}, {notes * i64{sizeof(Stamp)}, group_.sum_row().stride()});
      if (shape.nodes > 1) sum(Level::kToken, {});
    }
  }

  const int device_;
  const int blocks_;
  WindowMap map_;
  const Crossings crossings_;
  const StepKernels kernels_;
  /// Freeing it waits for the card, so no kernel outlives the transport's windows.
  const gpu::HostBuffer status_;

  /// Keeps calls in order when the caller changes streams.
  gpu::Event last_call_;
  void* last_stream_ = nullptr;
  /// Of the call being queued.
  void* stream_ = nullptr;
  bool captures_ = false;
  /// Whether the last thing that it queued is a kernel of its own.
  bool follows_kernel_ = false;
  StepOrders orders_;
  /// Of the last dispatch.
  RowCounts counts_;

  Mark mark_;
  Mark launched_;
  std::optional<int> missing_;
  std::exception_ptr failure_;
};

}  // namespace

Footprint gpu_footprint(const Group& group, int rank) {
  const WindowLayout layout(group, rank);
  return {layout.bytes, RouteLayout{layout.shape}.words()};
}

std::unique_ptr<Engine> make_gpu_engine(Group group, int rank, std::unique_ptr<Transport> transport,
                                        int sharers) {
  return std::make_unique<GpuEngine>(std::move(group), rank, std::move(transport), sharers);
}

}  // namespace sparsetile::moe
