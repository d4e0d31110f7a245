// attention: checks the arguments, brings them to one form, and picks the back end.

#include <algorithm>
#include <array>
#include <cmath>

#include "attention/gpu.h"
#include "attention/page_checks.h"
#include "attention/problem.h"
#include "core/checks.h"
#include "core/tensor.h"
#include "core/workspace.h"
#include "gpu/memory.h"
#include "mask/checks.h"
#include "mask/program.h"

namespace sparsetile {
namespace {

constexpr Checks kCheck("attention");
constexpr attn::Extras kNoExtras;

/// No query and key lie further apart.
constexpr std::int64_t kWidestWindow = 4 * std::int64_t{mask::kMaxLength};

// The blocks of the lists that a call builds for a mask function.
constexpr BlockSize kCpuBlock{64, 64};
constexpr BlockSize kGpuBlock{128, 128};

const Tensor* if_given(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }

}  // namespace

/// A call, from its arguments to what the back ends take.
class attn::Call {
 public:
  Call(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
       const Extras& extras)
      : options_(options),
        block_mask_(std::get_if<BlockMask>(&options.mask)),
        q_{"q", &q},
        k_{"k", &k},
        v_{"v", &v},
        sink_{"sink", if_given(options.sink)},
        q_starts_{"q_starts", if_given(options.q_starts)},
        kv_starts_{"kv_starts", if_given(options.kv_starts)},
        kv_lengths_{"kv_lengths", if_given(options.kv_lengths)},
        block_table_{"block_table", if_given(options.block_table)},
        k_scale_{"k_scale", if_given(options.k_scale)},
        v_scale_{"v_scale", if_given(options.v_scale)} {
    check_types_and_ranks();
    problem_.q = batched(q);
    problem_.k = paged() ? k : batched(k);
    problem_.v = paged() ? v : batched(v);
    check_extents();
    add_batch();
    if (paged()) add_pages(kCheck, block_table_, problem_);
    check_limit(k_, "keys", problem_.keys(), mask::kMaxLength);
    problem_.k_scale = checked_scale(kCheck, k_scale_, problem_);
    problem_.v_scale = checked_scale(kCheck, v_scale_, problem_);
    if (extras.rotation) add_rotation(kCheck, *extras.rotation, problem_);
    add_logits();
    add_mask();
    const bool inherits =
        block_mask_ != nullptr && std::holds_alternative<std::monostate>(options.q_offset);
    mask::add_offset(kCheck, inherits ? block_mask_->q_offset : options.q_offset, q_,
                     problem_.batch);
    plan_lists(extras.lists);
  }

  Dims out_shape() const {
    Dims shape = q_->shape;
    shape[shape.rank() - 1] = problem_.value_dim();
    return shape;
  }

  void add_result(const AttentionResult& result) {
    const auto checked = [&](const Argument& argument, DType dtype, const Dims& shape) {
      kCheck.view(argument, q_);
      kCheck.dtype(argument, dtype);
      kCheck.shape(argument, shape);
      return batched(*argument.tensor);
    };
    problem_.out = checked({"out", &result.out}, q_->dtype, out_shape());
    problem_.lse = checked({"lse", &result.lse}, DType::kFloat32, leading(q_->shape));
    if (!on_cpu() && has_rows()) on_gpu_.emplace(problem_, gpu::device_facts(q_->device.index));
  }

  std::size_t workspace_bytes() const {
    return on_gpu_ ? list_bytes() + on_gpu_->workspace_bytes() : 0;
  }

  void move_queries(void* data) { problem_.q.data = data; }

  void run(const Context& given) {
    check_memory();
    if (!has_rows()) return;
    const std::optional<Context> ready = with_workspace(kCheck, given, workspace_bytes());
    if (!ready) return;
    Context context = *ready;
    const bool checking = checks_values();
    if (checking) check_values(context.stream);
    if (!on_gpu_) {
      std::vector<device::Words4> lists(list_bytes() / sizeof(device::Words4));
      place_lists(lists.data(), nullptr);
      run_on_cpu(problem_);
      return;
    }
    place_lists(context.workspace, context.stream);
    context.workspace = static_cast<std::byte*>(context.workspace) + list_bytes();
    context.workspace_bytes -= list_bytes();
    on_gpu_->run(context);
    if (checking) gpu::synchronize(q_->device.index, context.stream);
  }

 private:
  bool ragged() const { return q_->rank() == 3; }
  bool paged() const { return block_table_.tensor != nullptr; }
  bool on_cpu() const { return q_->device.type == DeviceType::kCpu; }
  bool has_rows() const { return element_count(leading(q_->shape)) > 0; }
  Tensor batched(const Tensor& tensor) const {
    return ragged() ? with_unit_axis(tensor, 0) : tensor;
  }

  void check_types_and_ranks() const {
    for (const Argument& argument : {q_, k_, v_, sink_, q_starts_, kv_starts_, kv_lengths_,
                                     block_table_, k_scale_, v_scale_}) {
      if (argument.tensor != nullptr) kCheck.view(argument, q_);
    }
    kCheck.floating(q_);
    if (q_->rank() != 3 && q_->rank() != 4) {
      kCheck.fail("q has shape {}, expected [B, Lq, Hq, D] or [T, Hq, D]", to_string(q_->shape));
    }
    const bool quantised = k_->dtype == DType::kFloat8E4M3;
    if (quantised && !paged()) {
      kCheck.fail("k is {}, expected {} as q is; only pages, with a block_table, may be {}",
                  to_string(k_->dtype), to_string(q_->dtype), to_string(k_->dtype));
    }
    for (const Argument& argument : {k_, v_}) {
      kCheck.dtype(argument, quantised ? k_->dtype : q_->dtype);
      if (paged() && argument->rank() != 4) {
        kCheck.fail("{} has shape {}, expected [num_pages, page_size, Hkv, D] with a block_table",
                    argument.name, to_string(argument->shape));
      }
      if (!paged() && argument->rank() != q_->rank()) {
        kCheck.fail("{} has shape {}, expected {} as q has shape {}", argument.name,
                    to_string(argument->shape), ragged() ? "[N, Hkv, D]" : "[B, Lkv, Hkv, D]",
                    to_string(q_->shape));
      }
    }
  }

  void check_extents() const {
    const auto expect = [&](const Argument& argument, int axis, const Argument& source) {
      const std::array names{paged() ? "page count" : "batch size",
                             paged() ? "page size" : "length", "head count", "head size"};
      const auto extent = [&](const Argument& of) -> std::int64_t {
        const int own_axis = axis - (4 - of->rank());
        return own_axis < 0 ? 1 : of->shape[own_axis];
      };
      if (extent(argument) != extent(source)) {
        kCheck.fail("{} of shape {} has {} {}, expected {} as in {} of shape {}", argument.name,
                    to_string(argument->shape), names[axis], extent(argument), extent(source),
                    source.name, to_string(source->shape));
      }
    };
    if (!paged()) expect(k_, 0, q_);
    expect(k_, 3, q_);
    for (const int axis : {0, 1, 2}) expect(v_, axis, k_);
    if (problem_.kv_heads() == 0 || problem_.heads() % problem_.kv_heads() != 0) {
      kCheck.fail(
          "k of shape {} has {} heads, expected a divisor of q's {}; heads come after the "
          "length, so pass head-major tensors transposed",
          to_string(k_->shape), problem_.kv_heads(), problem_.heads());
    }
    for (const Argument& argument : {q_, v_}) {
      if (argument->shape.back() == 0) {
        kCheck.fail("{} has head size 0, expected at least 1", argument.name);
      }
      check_limit(argument, "numbers a head", argument->shape.back(), kMaxHeadDim);
    }
    check_limit(q_, "heads", problem_.heads(), mask::kMaxHeads);
    check_limit(q_, "queries", problem_.queries(), mask::kMaxLength);
  }

  static void check_limit(const Argument& argument, std::string_view what, std::int64_t value,
                          std::int64_t limit) {
    if (value <= limit) return;
    kCheck.fail<Unsupported>("{} has {} {}, expected at most {}", argument.name, value, what,
                             limit);
  }

  void add_batch() {
    mask::Batch& batch = problem_.batch;
    batch = {problem_.q.shape[0], problem_.queries(), problem_.k.shape[1],
             options_.q_starts,   options_.kv_starts, options_.kv_lengths};
    if (paged() && batch.kv_starts) {
      kCheck.fail("kv_starts is given with block_table, expected kv_lengths instead");
    }
    if (paged() && !batch.kv_lengths) {
      kCheck.fail("kv_lengths is not given, expected it with block_table");
    }
    for (const Argument& starts : {q_starts_, paged() ? q_starts_ : kv_starts_}) {
      if (ragged() && starts.tensor == nullptr) {
        kCheck.fail("{} is not given, expected it with q of shape {}; or pass q as [B, Lq, Hq, D]",
                    starts.name, to_string(q_->shape));
      }
      if (!ragged() && starts.tensor != nullptr) {
        kCheck.fail("{} is given with q of shape {}, expected a flat q [T, Hq, D]", starts.name,
                    to_string(q_->shape));
      }
      if (ragged()) kCheck.integer(starts);
    }
    if (ragged()) {
      if (q_starts_->rank() != 1 || q_starts_->shape[0] == 0) {
        kCheck.fail("q_starts has shape {}, expected [B + 1]", to_string(q_starts_->shape));
      }
      if (!paged()) kCheck.shape(kv_starts_, q_starts_->shape);
      batch.count = q_starts_->shape[0] - 1;
    }
    check_limit(ragged() ? q_starts_ : q_, "sequences", batch.count, mask::kMaxBatch);
    if (kv_lengths_.tensor == nullptr) return;
    if (batch.kv_starts)
      kCheck.fail("kv_lengths is given with kv_starts, expected only one of them");
    kCheck.integer(kv_lengths_);
    kCheck.shape(kv_lengths_, {batch.count});
  }

  void add_logits() {
    problem_.scale =
        options_.scale.value_or(1 / std::sqrt(static_cast<double>(problem_.head_dim())));
    if (!std::isfinite(problem_.scale)) {
      kCheck.fail("scale is {}, expected a finite number", problem_.scale);
    }
    problem_.softcap = options_.softcap.value_or(0);
    if (options_.softcap && !(std::isnormal(problem_.softcap) && problem_.softcap > 0)) {
      kCheck.fail("softcap is {}, expected a finite number above 0, or none", problem_.softcap);
    }
    if (sink_.tensor != nullptr) {
      kCheck.floating(sink_);
      kCheck.shape(sink_, {problem_.heads()});
      problem_.sink = options_.sink;
    }
    if (options_.score) {
      mask::check_tables(kCheck, "score", *options_.score, q_);
      problem_.score = &*options_.score;
    }
    problem_.batch_invariant = options_.batch_invariant;
  }

  void add_mask() {
    if (options_.window && *options_.window < 1) {
      kCheck.fail("window is {}, expected at least 1 key, or none", *options_.window);
    }
    problem_.causal = options_.causal || options_.window;
    problem_.window = std::min(options_.window.value_or(0), kWidestWindow);
    problem_.mask = std::get_if<MaskFunction>(&options_.mask);
    if (block_mask_ != nullptr) {
      if (block_mask_->function) problem_.mask = &*block_mask_->function;
      check_block_mask(*block_mask_);
    }
    if (problem_.mask != nullptr) mask::check_tables(kCheck, "mask", *problem_.mask, q_);
  }

  void check_block_mask(const BlockMask& given) const {
    const MaskShape& shape = given.shape;
    mask::check_lists(kCheck, shape, given.lists);
    if (on_cpu() ? given.lists.device.type != DeviceType::kCpu : given.lists.device != q_->device) {
      kCheck.fail("the mask was built on {0}, but q is on {1}: build it again on {1}",
                  to_string(given.lists.device), to_string(q_->device));
    }
    // A table may be wider than any sequence is long.
    const bool other_keys = !paged() && shape.keys != problem_.keys();
    if (!ragged() && (shape.queries != problem_.queries() || other_keys)) {
      kCheck.fail(
          "the mask was built for {} queries and {} keys, but the call has {} and {}: build it "
          "again for these lengths, or pass the mask function itself",
          shape.queries, shape.keys, problem_.queries(), problem_.keys());
    }
    const auto expect = [&](std::int64_t built, std::int64_t count, std::string_view what,
                            mask::Variable variable, char extent) {
      if (built == count) return;
      if (built != 1) {
        kCheck.fail("the mask was built for {} {}, but the call has {}: build it again with {}={}",
                    built, what, count, extent, count);
      }
      if (count > 1 && given.from_function && given.function &&
          given.function->program().reads(variable)) {
        kCheck.fail(
            "the mask was built once for all {}, but its function reads {}: build it again with "
            "{}={}",
            what, mask::kVariableNames[variable], extent, count);
      }
    };
    expect(shape.batch, problem_.batch.count, "sequences", mask::kBatch, 'B');
    expect(shape.heads, problem_.heads(), "query heads", mask::kHead, 'H');
  }

  /// Sets the arrangement of the problem's lists, and drops what a call without pairs has no use
  /// for.
  void plan_lists(const std::optional<mask::Blocks>& ready) {
    const mask::Batch& batch = problem_.batch;
    if (!has_rows() || batch.keys == 0 || batch.count == 0) {
      problem_.mask = nullptr;
      problem_.score = nullptr;
    } else if (block_mask_ != nullptr) {
      layout_.emplace(block_mask_->shape);
    } else if (ready) {
      problem_.blocks = *ready;
    } else if (problem_.mask != nullptr) {
      own_lists_ = {mask::varies_by_sequence(*problem_.mask, batch) ? batch.count : 1,
                    problem_.mask->program().reads(mask::kHead) ? problem_.heads() : 1,
                    batch.queries, batch.keys, on_cpu() ? kCpuBlock : kGpuBlock};
      if (!ragged()) mask::check_shape(kCheck, *own_lists_);
      layout_ = ragged() ? mask::Layout::packed(*own_lists_) : mask::Layout(*own_lists_);
      check_limit(q_, "rows of mask blocks", layout_->rows, mask::kLargest32);
    }
    if (layout_) problem_.blocks = layout_->blocks;
  }

  std::size_t list_bytes() const { return own_lists_ ? layout_->bytes() : 0; }

  /// Points the problem at a BlockMask's lists, or builds those of a function in `memory`.
  void place_lists(void* memory, void* stream) {
    if (!layout_) return;
    problem_.blocks = layout_->in(own_lists_ ? memory : block_mask_->lists.data);
    if (!own_lists_) return;
    const mask::Planes planes{static_cast<i32>(ragged() ? 1 : own_lists_->batch),
                              static_cast<i32>(own_lists_->heads), 1, 1};
    mask::run({q_->device, problem_.blocks, planes, problem_.batch, problem_.mask}, stream);
  }

  void check_memory() const {
    const std::array results{Argument{"out", &problem_.out}, Argument{"lse", &problem_.lse}};
    const Argument q_offsets{"q_offset", if_given(problem_.batch.q_offsets)};
    const Argument lists{"the mask", block_mask_ != nullptr ? &block_mask_->lists : nullptr};
    const Argument q{"q", &problem_.q};
    const Argument k{"k", &problem_.k};
    const Argument v{"v", &problem_.v};
    const auto& rotation = problem_.rotation;
    const Argument frequencies{"frequencies", rotation ? &rotation->frequencies : nullptr};
    const Argument places{"places", rotation ? &rotation->places : nullptr};
    const Argument positions{"positions", rotation ? if_given(rotation->positions) : nullptr};
    kCheck.memory(std::array{q, k, v, sink_, q_starts_, kv_starts_, kv_lengths_, q_offsets, lists,
                             block_table_, k_scale_, v_scale_, frequencies, places, positions},
                  results);
    if (block_mask_ != nullptr) mask::check_list_memory(kCheck, block_mask_->lists);
    if (problem_.mask != nullptr) mask::check_table_memory(kCheck, "mask", *problem_.mask, results);
    if (problem_.score != nullptr) {
      mask::check_table_memory(kCheck, "score", *problem_.score, results);
    }
  }

  void check_values(void* stream) const {
    const std::vector<mask::Sequence> all = mask::check_values(kCheck, problem_.batch, stream);
    if (paged()) check_page_numbers(kCheck, problem_, all, stream);
    if (block_mask_ == nullptr) return;
    const MaskShape& shape = block_mask_->shape;
    for (std::size_t b = 0; b < all.size(); ++b) {
      if (all[b].queries <= shape.queries && all[b].keys <= shape.keys) continue;
      kCheck.fail(
          "the mask was built for {} queries and {} keys, but sequence {} has {} and {}: build it "
          "again for the longest sequence, or pass the mask function itself",
          shape.queries, shape.keys, b, all[b].queries, all[b].keys);
    }
  }

  const AttentionOptions& options_;
  const BlockMask* block_mask_;
  Argument q_, k_, v_, sink_, q_starts_, kv_starts_, kv_lengths_, block_table_, k_scale_, v_scale_;
  Problem problem_;
  std::optional<mask::Layout> layout_;
  /// Set if the call builds the lists itself.
  std::optional<MaskShape> own_lists_;
  /// Set if there are rows on the GPU.
  std::optional<GpuCall> on_gpu_;
};

attn::PreparedCall::PreparedCall(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionResult& result, const AttentionOptions& options,
                                 const Extras& extras)
    : call_(std::make_unique<Call>(q, k, v, options, extras)) {
  call_->add_result(result);
}

attn::PreparedCall::~PreparedCall() = default;

std::size_t attn::PreparedCall::workspace_bytes() const { return call_->workspace_bytes(); }

void attn::PreparedCall::move_queries(void* data) { call_->move_queries(data); }

void attn::PreparedCall::run(const Context& context) { call_->run(context); }

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionResult& result,
               const AttentionOptions& options, const Context& context) {
  attn::Call call(q, k, v, options, kNoExtras);
  call.add_result(result);
  call.run(context);
}

Dims attention_out_shape(const Tensor& q, const Tensor& k, const Tensor& v,
                         const AttentionOptions& options) {
  return attn::Call(q, k, v, options, kNoExtras).out_shape();
}

std::size_t attention_workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionResult& result,
                                      const AttentionOptions& options) {
  return attn::PreparedCall(q, k, v, result, options, kNoExtras).workspace_bytes();
}

}  // namespace sparsetile
