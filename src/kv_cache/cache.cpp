// KVCache: has the ledger decide each change, and the back end carry it out.

#include <algorithm>
#include <array>

#include "core/tensor.h"
#include "gpu/memory.h"
#include "kv_cache/state.h"

namespace sparsetile {
namespace kv {
namespace {

constexpr Checks kCreateCheck("KVCache");

const Tensor& checked_memory(const KVCacheConfig& config, const Tensor& memory) {
  const Argument argument{"memory", &memory};
  kCreateCheck.view(argument, argument);
  kCreateCheck.dtype(argument, DType::kUInt8);
  kCreateCheck.shape(argument, {KVCache::memory_bytes(config)});
  kCreateCheck.data(argument);
  if (memory.strides[0] != 1 ||
      reinterpret_cast<std::uintptr_t>(memory.data) % sizeof(device::Words4) != 0) {
    kCreateCheck.fail("memory starts at {} with stride {}, expected contiguous and 16-byte aligned",
                      memory.data, memory.strides[0]);
  }
  if (memory.device.type != DeviceType::kCpu && config.dtype == DType::kFloat32) {
    kCreateCheck.fail<Unsupported>("the type is float32, expected bfloat16 or float16 on the GPU");
  }
  return memory;
}

void store_scales(const KVCacheConfig& config, const Memory& memory, void* stream) {
  if (!config.fp8_scales) return;
  std::vector<float> scales;
  for (const std::vector<float>* given : {&config.fp8_scales->k, &config.fp8_scales->v}) {
    for (std::int64_t i = 0; i < config.layers * config.kv_heads; ++i) {
      scales.push_back((*given)[i % given->size()]);
    }
  }
  if (memory.device().type == DeviceType::kCpu) {
    std::ranges::copy(scales, memory.scales(0, 0));
  } else {
    gpu::copy_to_device(memory.device().index, memory.scales(0, 0), scales.data(),
                        scales.size() * sizeof(float), stream);
  }
}

CopyParams copies_between(const State& from, const State& to, const Copy* copies,
                          std::int64_t count, bool in_order) {
  return {{from.memory.pools()[0], from.memory.pools()[1]},
          {to.memory.pools()[0], to.memory.pools()[1]},
          copies,
          static_cast<i32>(count),
          static_cast<i32>(to.config.layers),
          in_order};
}

void send_copies(Queue& queue, const State& from, const State& to, std::span<const Copy> copies,
                 bool in_order) {
  if (copies.empty()) return;
  auto* message = reinterpret_cast<Copy*>(queue.reserve(std::ssize(copies) * kWordsOf<Copy>));
  std::ranges::copy(copies, message);
  queue.copy(copies_between(from, to, message, std::ssize(copies), in_order));
  queue.send();
}

}  // namespace

State::State(const KVCacheConfig& given, const Tensor& bytes)
    : config(given),
      memory(given, checked_memory(given, bytes).data, bytes.device),
      visibility(memory),
      ledger(memory.tables(), given.limits.num_pages, given.inline_rope),
      outbox(bytes.device) {}

void State::check_layer(const Checks& check, std::int64_t layer) const {
  if (layer < 0 || layer >= config.layers) {
    check.fail("layer is {}, expected from 0 to {}", layer, config.layers - 1);
  }
}

void State::check_rows(const Checks& check, const Argument& argument, int pool,
                       std::int64_t rows) const {
  const Tensor slots = memory.slots(pool, 0);
  check.view(argument, {"the cache", &slots});
  check.dtype(argument, config.dtype);
  check.shape(argument, {rows, slots.shape[1], slots.shape[2]});
}

}  // namespace kv

std::int64_t KVCache::memory_bytes(const KVCacheConfig& config) {
  return kv::Memory(config).bytes();
}

KVCache::KVCache(const KVCacheConfig& config, const Tensor& memory, const Context& context)
    : state_(std::make_shared<kv::State>(config, memory)) {
  const kv::Queue outside_graph(kv::kCreateCheck, state_->outbox, context.stream);
  kv::store_scales(config, state_->memory, context.stream);
}

KVCache::KVCache(const KVCache& source, const KVCacheLimits& limits, const Tensor& memory,
                 const Context& context) {
  constexpr Checks kCheck("copy");
  kv::State& from = *source.state_;
  const std::scoped_lock lock(from.mutex);
  const Tensor old_memory = from.memory.all();
  kCheck.view({"memory", &memory}, {"the cache", &old_memory});
  kCheck.apart({"memory", &memory}, {"the cache", &old_memory});
  KVCacheConfig config = from.config;
  config.limits = limits;
  state_ = KVCache(config, memory, context).state_;
  kv::Queue queue(kCheck, state_->outbox, context.stream);
  kv::send_copies(queue, from, *state_, state_->ledger.adopt(kCheck, from.ledger), false);
}

void KVCache::add(std::int64_t seq, const SequenceOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.add(seq, options);
  ++state_->version;
}

void KVCache::fork(std::int64_t parent, std::int64_t child, std::optional<std::int64_t> position) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.fork(parent, child, position);
  ++state_->version;
}

void KVCache::pop(std::int64_t seq, std::int64_t count) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.pop(seq, count);
  ++state_->version;
}

void KVCache::remove(std::int64_t seq) {
  const std::scoped_lock lock(state_->mutex);
  state_->ledger.remove(seq);
  ++state_->version;
}

Step KVCache::begin(std::span<const std::int64_t> seqs, std::span<const std::int64_t> lengths,
                    std::span<const std::vector<std::int64_t>> parents, const Context& context) {
  constexpr Checks kCheck("begin");
  kv::State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  kv::Plan plan = state.ledger.plan(kCheck, seqs, lengths, parents);
  kv::Queue queue(kCheck, state.outbox, context.stream);
  i32* message = queue.reserve(plan.message_words);

  state.step = state.ledger.commit(plan, message);
  ++state.version;
  const auto* copies = reinterpret_cast<const kv::Copy*>(message + plan.copies_at());
  queue.copy(kv::copies_between(state, state, copies, plan.copies, false));
  queue.prepare({message, state.step.sequences, state.step.tokens, state.memory.tables(),
                 state.config.rope ? state.config.rope->spectrum() : rope::Spectrum{}});
  queue.send();
  return {state_, state.version};
}

void KVCache::accept(std::int64_t seq, std::int64_t leaf, const Context& context) {
  constexpr Checks kCheck("accept");
  kv::State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const std::vector<i32> path = state.ledger.path_to(kCheck, seq, leaf);
  kv::Queue queue(kCheck, state.outbox, context.stream);
  kv::send_copies(queue, state, state, state.ledger.copies_for(seq, path), true);
  state.ledger.keep_path(seq, static_cast<i32>(path.size()));
  ++state.version;
}

void KVCache::read(std::int64_t seq, std::int64_t layer, const Tensor& k, const Tensor& v,
                   const Context& context) const {
  constexpr Checks kCheck("read");
  kv::State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const kv::Sequence& sequence = state.ledger.find(kCheck, seq);
  state.check_layer(kCheck, layer);
  rope::Move move{};
  move.tokens = kv::Ledger::readable(sequence);
  const std::array results{Argument{"k", &k}, Argument{"v", &v}};
  for (int pool = 0; pool < kv::kPools; ++pool) {
    state.check_rows(kCheck, results[pool], pool, move.tokens);
  }
  const Tensor memory = state.memory.all();
  kCheck.memory(std::array{Argument{"the cache", &memory}}, results);
  if (move.tokens == 0) return;

  kv::Queue queue(kCheck, state.outbox, context.stream);
  i32* slots = queue.reserve(move.tokens);
  state.ledger.readable_slots(sequence, slots);
  for (int pool = 0; pool < kv::kPools; ++pool) {
    rope::Part& part = move.parts[pool];
    part = rope::part_between(state.memory.slots(pool, layer), *results[pool].tensor, false);
    part.source_rows = slots;
    part.scales = state.memory.scales(pool, layer);
  }
  queue.move(move);
  queue.send();
}

std::int64_t KVCache::read_length(std::int64_t seq) const {
  const std::scoped_lock lock(state_->mutex);
  return kv::Ledger::readable(state_->ledger.find(Checks("read"), seq));
}

std::int64_t KVCache::length(std::int64_t seq) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.find(Checks("length"), seq).length;
}

std::int64_t KVCache::free_pages() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ledger.free_pages();
}

const KVCacheConfig& KVCache::config() const { return state_->config; }

}  // namespace sparsetile
