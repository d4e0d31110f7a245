"""The indexer's part of DeepGEMM's interface, as of its commit 54e2261, on PyTorch tensors.

The scores are `sparsetile.index_scores`, whose errors use its own names for the arguments.
"""

from math import inf
from typing import Any

import torch

from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._indexer import MAX_COLUMNS, score
from sparsetile._operation import Array
from sparsetile._pages import EnginePages
from sparsetile._scalars import boolean, integer
from sparsetile.compat._checks import shape_of

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_FLAT, _PAGED = "fp8_mqa_logits", "fp8_paged_mqa_logits"
# DeepGEMM's rows start 1,024 bytes apart, and the engines' top-k kernels count on such alignment.
_ROW_ALIGNMENT = 256


def get_num_sms() -> int:
    """The current card's multiprocessors, or 1 without a card."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_paged_mqa_logits_metadata(
    context_lens: Array, block_kv: int, num_sms: int, indices: Array | None = None
) -> Array:
    """Zeros in the shape of DeepGEMM's schedule, for engines to keep. Our calls do not read it."""
    operation = "get_paged_mqa_logits_metadata"
    _check_tensor(operation, "context_lens", context_lens)
    rows = _count(operation, "num_sms", num_sms) + 1
    return context_lens.new_zeros((rows, 2), dtype=torch.int32)


def fp8_mqa_logits(
    q: Array,
    kv: tuple[Array, Array],
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Array:
    """Float32 scores `[T, N]` of e4m3 `q [T, H, D]` over `kv`: e4m3 `[N, D]`, and scales `[N]`.

    Outside a row's window stands -inf with `clean_logits`, and otherwise anything. With
    `max_seqlen_k`, rows are that long and begin at their windows' starts.
    """
    keys, scales = _pair(_FLAT, "kv", kv)
    rows = _tensor_shape(_FLAT, "q", q, 3, "[T, H, D]")[0]
    columns = _count(_FLAT, "N", _tensor_shape(_FLAT, "kv[0]", keys, 2, "[N, D]")[0])
    if isinstance(scales, torch.Tensor) and scales.dim() == 2:  # As vLLM has held them: [N, 1].
        scales = scales.squeeze(1)
    clean = boolean(_FLAT, "clean_logits", clean_logits)
    kept = _count(_FLAT, "max_seqlen_k", max_seqlen_k)
    if kept and clean:
        raise InvalidArgument(f"{_FLAT}: max_seqlen_k is {kept}, expected 0 with clean_logits")
    if kept:
        _check_tensor(_FLAT, "cu_seq_len_k_start", cu_seq_len_k_start)

    padded = q.new_empty((rows, _aligned(columns)), dtype=torch.float32)
    logits = padded[:, :columns]
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    score(q, keys, weights, scales, starts, ends, None, None, logits, clean)
    if not kept:
        return logits
    sources = starts[:, None] + torch.arange(_aligned(kept), device=q.device)
    return padded.gather(1, sources.clamp_(0, padded.shape[1] - 1))[:, :kept]


def fp8_paged_mqa_logits(
    q: Array,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Array | None = None,
) -> Array:
    """Float32 scores `[B * S, max_context_len]` of e4m3 `q [B, S, H, 128]`.

    `kv_cache` is `[num_pages, page_size, 1, 132]` in the "fp8_index" format, and `weights` is
    `[B * S, H]`. `context_lens [B, S]` counts each query's keys; as `[B]`, the last query's. Past
    them stands -inf with `clean_logits`, and otherwise anything. `schedule_meta` and `indices`
    only guide DeepGEMM's scheduling, and are not read.
    """
    batch, steps, heads, head_dim = _tensor_shape(_PAGED, "q", q, 4, "[B, S, H, D]")
    if head_dim != 128:
        raise Unsupported(f"{_PAGED}: q has head size {head_dim}, expected 128")
    page_size = _tensor_shape(_PAGED, "kv_cache", kv_cache, 4, "[num_pages, page_size, 1, 132]")[1]
    table_pages = _tensor_shape(_PAGED, "block_table", block_table, 2, "[B, P]")[1]
    if _tensor_shape(_PAGED, "weights", weights, 2, "[B * S, H]") != (batch * steps, heads):
        raise InvalidArgument(
            f"{_PAGED}: weights has shape {list(weights.shape)}, expected {[batch * steps, heads]}"
        )
    _check_tensor(_PAGED, "context_lens", context_lens)
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None] + torch.arange(
            1 - steps, 1, device=context_lens.device
        )
    clean = boolean(_PAGED, "clean_logits", clean_logits)
    kept = _count(_PAGED, "max_context_len", max_context_len)

    columns = table_pages * page_size
    if page_size and columns >= kept + page_size:
        block_table = block_table[:, : (kept + page_size - 1) // page_size]
        columns = block_table.shape[1] * page_size
    width = _aligned(max(columns, kept))
    padded = q.new_empty((batch, steps, width), dtype=torch.float32)
    pages, weights = EnginePages(kv_cache, "fp8_index"), weights.view(batch, steps, heads)
    scores = padded if columns == width else padded[..., :columns]
    score(q, pages, weights, None, None, context_lens, block_table, None, scores, clean)
    if clean and columns < kept:
        padded[..., columns:kept] = -inf
    logits = padded.view(batch * steps, width)
    return logits if kept == width else logits[:, :kept]


def fp8_fp4_mqa_logits(
    q: tuple[Array, Array | None],
    kv: tuple[Array, Array],
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Array:
    """`fp8_mqa_logits` for `q = (e4m3, None)`. FP4 is not supported."""
    queries = _fp8_queries("fp8_fp4_mqa_logits", q, logits_dtype)
    logits = fp8_mqa_logits(
        queries, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    )
    return _converted(logits, logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Array, Array | None],
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Array | None = None,
) -> Array:
    """`fp8_paged_mqa_logits` for `q = (e4m3, None)`. FP4 is not supported."""
    queries = _fp8_queries("fp8_fp4_paged_mqa_logits", q, logits_dtype)
    logits = fp8_paged_mqa_logits(
        queries, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len,
        clean_logits, indices,
    )  # fmt: skip
    return _converted(logits, logits_dtype)


def _aligned(columns: int, multiple: int = _ROW_ALIGNMENT) -> int:
    return max((columns + multiple - 1) // multiple, 1) * multiple


def _converted(logits: Array, dtype: torch.dtype) -> Array:
    if dtype == torch.float32:
        return logits
    rows, columns = logits.shape
    padded = logits.new_empty((rows, _aligned(columns, 2 * _ROW_ALIGNMENT)), dtype=dtype)
    return padded[:, :columns].copy_(logits)


def _fp8_queries(operation: str, q: object, logits_dtype: torch.dtype) -> Array:
    values, scales = _pair(operation, "q", q)
    if scales is not None:
        raise Unsupported(f"{operation}: q has FP4 scales, expected (e4m3, None)")
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise InvalidArgument(
            f"{operation}: logits_dtype is {logits_dtype}, expected float32 or bfloat16"
        )
    return values


def _pair(operation: str, name: str, value: object) -> tuple[Array, Array]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise wrong_type(operation, name, value, "a (values, scales) pair")
    return value[0], value[1]


def _count(operation: str, name: str, value: int) -> int:
    value = integer(operation, name, value)
    if not 0 <= value <= MAX_COLUMNS:
        error = InvalidArgument if value < 0 else Unsupported
        raise error(f"{operation}: {name} is {value}, expected from 0 to {MAX_COLUMNS}")
    return value


def _check_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise wrong_type(operation, name, value, "a PyTorch tensor")


def _tensor_shape(
    operation: str, name: str, value: Array, rank: int, expected: str
) -> tuple[int, ...]:
    _check_tensor(operation, name, value)
    return shape_of(operation, name, value, rank, expected)
