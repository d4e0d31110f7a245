// Step::attend: one kernel rotates and stores the new tokens, and paged attention follows.

#include <algorithm>
#include <array>

#include "attention/extras.h"
#include "core/arithmetic.h"
#include "core/tensor.h"
#include "core/workspace.h"
#include "kv_cache/state.h"

namespace sparsetile {
namespace kv {
namespace {

constexpr Checks kAttendCheck("attend");
constexpr std::size_t kWorkspaceAlignment = 256;

void refuse_batch_options(const AttentionOptions& options) {
  const std::array<std::pair<std::string_view, bool>, 7> given{
      {{"q_offset", !std::holds_alternative<std::monostate>(options.q_offset)},
       {"q_starts", options.q_starts.has_value()},
       {"kv_starts", options.kv_starts.has_value()},
       {"kv_lengths", options.kv_lengths.has_value()},
       {"block_table", options.block_table.has_value()},
       {"k_scale", options.k_scale.has_value()},
       {"v_scale", options.v_scale.has_value()}}};
  for (const auto& [name, is_given] : given) {
    if (is_given) kAttendCheck.fail("{} is given, expected the cache to set it", name);
  }
}

/// A checked call of `attend`. Needs the cache's lock.
class LayerCall {
 public:
  LayerCall(const State& state, std::uint64_t version, std::int64_t layer,
            const std::array<const Tensor*, 3>& qkv, const AttentionResult& result,
            AttentionOptions options, void* stream)
      : state_(state),
        memory_(state.memory),
        tables_(memory_.tables()),
        spectrum_(state.config.rope ? &state.config.rope->spectrum() : nullptr),
        layer_(layer),
        q_{"q", qkv[0]},
        k_{"k", qkv[1]},
        v_{"v", qkv[2]},
        result_(result),
        options_(std::move(options)),
        step_(state.step) {
    check_inputs(version);
    if (memory_.device().type != DeviceType::kCpu) scope_.emplace(memory_.device().index);
    if (scope_ && gpu::is_capturing(stream)) {
      // A replay may follow any step.
      step_ = {tables_.max_seqs, step_.tokens, tables_.width, std::nullopt, true, true};
    }
    describe_pages();
    describe_masks();
    if (state.config.inline_rope) describe_rotation();
    // Any aligned address stands for that of the rotated queries.
    attended_ = {queries_in(tables_.pages), memory_.pages(0, layer), memory_.pages(1, layer)};
    attention_.emplace(attended_[0], attended_[1], attended_[2], result_, options_, extras_);
  }

  std::size_t workspace_bytes() const {
    return scope_ ? rotated_bytes() + attention_->workspace_bytes() : 0;
  }

  void run(const Context& given) {
    const Tensor cache = memory_.all();
    kAttendCheck.memory(std::array{q_, k_, v_, Argument{"the cache", &cache}},
                        std::array{Argument{"out", &result_.out}, Argument{"lse", &result_.lse}});
    const std::optional<Context> ready = with_workspace(kAttendCheck, given, workspace_bytes());
    if (!ready) return;
    Context context = *ready;
    const auto on_host = std::make_unique_for_overwrite<std::byte[]>(scope_ ? 0 : rotated_bytes());
    const Tensor queries = queries_in(scope_ ? context.workspace : on_host.get());
    store(queries, context.stream);
    if (scope_) {
      context.workspace = static_cast<std::byte*>(context.workspace) + rotated_bytes();
      context.workspace_bytes -= rotated_bytes();
    }
    attention_->move_queries(queries.data);
    attention_->run(context);
  }

 private:
  std::int64_t rows() const { return q_->shape[0]; }

  void check_inputs(std::uint64_t version) const {
    if (version != state_.version) {
      kAttendCheck.fail("the cache has changed since this step began, expected its latest step");
    }
    state_.check_layer(kAttendCheck, layer_);
    refuse_batch_options(options_);
    const Tensor cache = memory_.all();
    kAttendCheck.view(q_, {"the cache", &cache});
    kAttendCheck.dtype(q_, state_.config.dtype);
    if (q_->rank() != 3 || rows() < step_.tokens || q_->shape[2] != state_.config.head_dim) {
      kAttendCheck.fail("q has shape {}, expected [T, Hq, {}] with a row for each of {} new tokens",
                        to_string(q_->shape), state_.config.head_dim, step_.tokens);
    }
    if (rows() > tables_.max_tokens) {
      kAttendCheck.fail("q has {} rows, expected at most max_step_tokens, {}", rows(),
                        tables_.max_tokens);
    }
    state_.check_rows(kAttendCheck, k_, 0, rows());
    state_.check_rows(kAttendCheck, v_, 1, rows());
  }

  void describe_pages() {
    const std::int64_t count = step_.sequences;
    options_.q_starts = memory_.integers(tables_.q_starts, {count + 1}, {1});
    options_.kv_lengths = memory_.integers(tables_.field(kKeys), {count}, {1});
    options_.block_table =
        memory_.integers(tables_.pages, {count, step_.width}, {tables_.width, 1});
    if (!state_.config.fp8_scales) return;
    const auto scales = [&](int pool) {
      return Tensor::contiguous(memory_.scales(pool, layer_), DType::kFloat32,
                                {state_.config.kv_heads}, memory_.device());
    };
    options_.k_scale = scales(0);
    options_.v_scale = scales(1);
  }

  /// Takes the plainest of attention's paths that shows each query the right keys.
  void describe_masks() {
    const Visibility& visibility = state_.visibility;
    const bool needs_tables = step_.displaced || !step_.common_window;
    options_.causal = true;
    if (options_.score && step_.displaced) options_.score = visibility.placed(*options_.score);
    if (const auto* blocks = std::get_if<BlockMask>(&options_.mask)) {
      if (needs_tables) {
        kAttendCheck.fail<Unsupported>(
            "mask is a BlockMask, expected a mask function in a graph, and with windows or trees");
      }
      BlockMask aligned = *blocks;  // Queries stand where the cache has put them.
      aligned.q_offset = {};
      options_.mask = aligned;
    }
    std::optional<MaskFunction> given;
    if (const auto* function = std::get_if<MaskFunction>(&options_.mask)) given = *function;
    // A window below 1 is left for attention to refuse.
    if (const std::int64_t keys = options_.window.value_or(0); keys > 0 && step_.distorted) {
      given = given ? *given & masks::sliding_window(keys) : masks::sliding_window(keys);
      options_.window.reset();
    }
    if (const std::int64_t keys = step_.common_window.value_or(kNoWindow); keys != kNoWindow) {
      options_.window = std::min(options_.window.value_or(keys), keys);
    }
    if (given && needs_tables) {
      options_.mask = visibility.placed(*given);
    } else if (!step_.common_window) {
      options_.mask = visibility.mask();
      extras_.lists = tables_.lists;
    }
  }

  i32 frequency_stride() const { return tables_.frequency_rows > 1 ? spectrum_->pairing.pairs : 0; }

  void describe_rotation() {
    attn::KeyRotation& rotation = extras_.rotation.emplace();
    rotation.frequencies = {tables_.radians,
                            DType::kFloat32,
                            {step_.sequences, spectrum_->pairing.pairs},
                            {frequency_stride(), 1},
                            memory_.device()};
    rotation.places =
        memory_.integers(tables_.field(kSinks), {step_.sequences, 2}, {1, tables_.max_seqs});
    rotation.positions = memory_.integers(tables_.field(kRopePosition), {rows()}, {1});
    rotation.factor = spectrum_->pairing.magnitude;
    rotation.interleaved = spectrum_->pairing.interleaved;
  }

  std::size_t rotated_bytes() const {
    if (spectrum_ == nullptr) return 0;
    return round_up<std::size_t>(element_count(q_->shape) * size_of(q_->dtype),
                                 kWorkspaceAlignment);
  }

  /// What attention takes for `q`.
  Tensor queries_in(void* scratch) const {
    if (spectrum_ == nullptr) return *q_.tensor;
    return Tensor::contiguous(scratch, q_->dtype, q_->shape, q_->device);
  }

  void store(const Tensor& queries, void* stream) const {
    rope::Move move{};
    move.tokens = static_cast<i32>(rows());
    move.real_tokens = tables_.q_starts + tables_.max_seqs;
    for (int pool = 0; pool < kPools; ++pool) {
      const bool rotates = pool == 0 && spectrum_ != nullptr && !state_.config.inline_rope;
      const Tensor& source = pool == 0 ? *k_.tensor : *v_.tensor;
      rope::Part& part = move.parts[pool];
      part = rope::part_between(source, memory_.slots(pool, layer_), rotates);
      part.target_rows = tables_.field(kSlot);
      part.scales = memory_.scales(pool, layer_);
    }
    rope::FrequencyTable frequencies{};
    if (spectrum_ != nullptr) {
      move.parts[kPools] = rope::part_between(*q_.tensor, queries, true);
      move.pairing = spectrum_->pairing;
      move.positions = {tables_.field(kRopePosition), {1}, device::Scalar::kInt32};
      frequencies = {tables_.frequencies, tables_.field(kSequence), frequency_stride()};
    }
    if (!scope_) return rope::move_on_cpu(move, frequencies);
    rope::move_on_gpu(move, frequencies, memory_.device().index, stream);
  }

  const State& state_;
  const Memory& memory_;
  const Tables& tables_;
  const rope::Spectrum* spectrum_;
  std::int64_t layer_;
  Argument q_, k_, v_;
  const AttentionResult& result_;
  AttentionOptions options_;
  StepFacts step_;
  /// Set on the GPU.
  std::optional<gpu::DeviceScope> scope_;
  attn::Extras extras_;
  /// Attention's q, k and v.
  std::array<Tensor, 3> attended_;
  std::optional<attn::PreparedCall> attention_;
};

}  // namespace
}  // namespace kv

Step::Step(std::shared_ptr<kv::State> state, std::uint64_t version)
    : state_(std::move(state)), version_(version) {}

void Step::attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionResult& result, const AttentionOptions& options,
                  const Context& context) const {
  const std::scoped_lock lock(state_->mutex);
  kv::LayerCall(*state_, version_, layer, {&q, &k, &v}, result, options, context.stream)
      .run(context);
}

std::size_t Step::attend_workspace_bytes(std::int64_t layer, const Tensor& q, const Tensor& k,
                                         const Tensor& v, const AttentionResult& result,
                                         const AttentionOptions& options, void* stream) const {
  const std::scoped_lock lock(state_->mutex);
  return kv::LayerCall(*state_, version_, layer, {&q, &k, &v}, result, options, stream)
      .workspace_bytes();
}

}  // namespace sparsetile
