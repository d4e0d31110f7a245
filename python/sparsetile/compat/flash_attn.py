"""FlashAttention-3's interface as of its commit 0251105a, forward only, on PyTorch tensors.

Each function is `sparsetile.attention`, whose errors use its own names for the arguments. Each
also takes the engines' keywords `out`, `sinks` or `s_aux`, `alibi_slopes` and
`return_softmax_lse`. `num_splits=1` asks for `batch_invariant`; other tuning options are not read.
`lse` is float32 `[B, H, S]`, or `[H, T]` for a flat `q`, and -inf for a row that sees no key.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsetile._errors import InvalidArgument
from sparsetile._scalars import boolean, integer, is_integer
from sparsetile.compat._flash_call import Call, Reach, Window, check_keywords
from sparsetile.compat._flash_keys import E4M3, Keys, expect, integers, places_of, rotated

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_DENSE, _VARLEN, _CACHE = "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"


def _keys(operation: str, q: Tensor, k: Tensor, v: Tensor, *leading: int | str) -> Keys:
    expect(operation, "k", k, q, *leading, "Hkv", q.shape[-1])
    expect(operation, "v", v, q, *k.shape[:-1], "Dv")
    return Keys(k, v)


def _count_sequences(operation: str, q: Tensor, starts: Tensor | None) -> int:
    if starts is None:
        return len(expect(operation, "q", q, q, "B", "S", "H", "D"))
    expect(operation, "q", q, q, "T", "H", "D")
    if len(integers(operation, "cu_seqlens_q", starts, q, "B + 1")) == 0:
        raise InvalidArgument(f"{operation}: cu_seqlens_q is empty, expected [B + 1]")
    return len(starts) - 1


def _results(call: Call, q: Tensor, qv: Tensor | None, keys: Keys, with_lse: bool) -> Any:
    out, lse = call.attend(q, qv, keys, call.keywords.get("out"))
    if with_lse or call.keywords.get("return_softmax_lse"):
        return out, lse.transpose(-1, -2).contiguous()
    return out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **keywords: Any,
) -> Any:
    """Attends `q [B, S, H, D]` to `k [B, L, Hkv, D]` and `v [B, L, Hkv, Dv]`.

    The last query stands at the last key. `qv [B, S, H, Dv]` adds its products with `v` to the
    logits. The descales are `[B, Hkv]`, and count only for e4m3 inputs.

    Returns:
        `out`, or with `return_attn_probs`, `(out, lse)`.
    """
    check_keywords(_DENSE, keywords)
    keys = _keys(_DENSE, q, k, v, _count_sequences(_DENSE, q, None), "L")
    reach = Reach(_DENSE, causal, window_size, attention_chunk)
    descales = (q_descale, k_descale, v_descale)
    call = Call(_DENSE, reach, softmax_scale, softcap, descales, num_splits, keywords)
    return _results(call, q, qv, keys, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    q_v: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """`flash_attn_func` for `q [T, H, D]` and `k [N, Hkv, D]`, split by the two `cu_seqlens`.

    `seqused_q` and `seqused_k`, `[B]`, keep each sequence's first rows. The results of its other
    queries may be anything. With vLLM's `block_table`, `k` and `v` are pages. `max_seqlen_k` is
    needed only for flat keys that have `seqused_k` or are e4m3.
    """
    check_keywords(_VARLEN, keywords)
    count = _count_sequences(_VARLEN, q, cu_seqlens_q)
    if cu_seqlens_k is not None or seqused_k is None:
        cu_seqlens_k = integers(_VARLEN, "cu_seqlens_k", cu_seqlens_k, q, count + 1)
    if seqused_k is not None:
        integers(_VARLEN, "seqused_k", seqused_k, q, count)
    is_flat = block_table is None and cu_seqlens_k is not None
    keys = _keys(_VARLEN, q, k, v, *(["N"] if is_flat else ["num_pages", "page_size"]))
    keys = replace(keys, lengths=seqused_k, starts=cu_seqlens_k)
    if not is_flat:
        keys = Keys(k, v, keys.counts(), table=block_table).paged()
    elif seqused_k is not None or k.dtype == E4M3:
        longest = integer(_VARLEN, "max_seqlen_k", max_seqlen_k)
        keys = keys.paged(max(0, min(longest, len(k))))
    q_offset = None
    if seqused_q is not None:
        q_offset = keys.counts() - integers(_VARLEN, "seqused_q", seqused_q, q, count)
    reach = Reach(_VARLEN, causal, window_size, attention_chunk)
    descales = (q_descale, k_descale, v_descale)
    call = Call(
        _VARLEN, reach, softmax_scale, softcap, descales, num_splits, keywords, cu_seqlens_q,
        q_offset,
    )  # fmt: skip
    return _results(call, q, q_v if qv is None else qv, keys, return_attn_probs)


def _cached_keys(
    q: Tensor, keys: Keys, count: int, lengths: Any, picks: Tensor | None, table: Tensor | None
) -> Keys:
    """As pages, with a row of the table for each of `count` sequences."""
    if is_integer(lengths):
        length = integer(_CACHE, "cache_seqlens", lengths)
        lengths = torch.full((count,), length, device=q.device)
    if table is not None:
        integers(_CACHE, "page_table", table, q, count if picks is None else "B", "P")
    elif picks is None:
        expect(_CACHE, "k_cache", keys.k, q, count, "L", "Hkv", "D")
    if lengths is not None:
        integers(_CACHE, "cache_seqlens", lengths, q, count)
    elif picks is not None:
        columns = 1 if table is None else table.shape[1]
        lengths = torch.full((count,), columns * keys.k.shape[1], device=q.device)
    keys = replace(keys, lengths=lengths, table=table).paged()
    if picks is None:
        return keys
    return keys.picked(integers(_CACHE, "cache_batch_idx", picks, q, count))


def _check_new_rows(q: Tensor, keys: Keys, k: Any, v: Any, starts: Tensor | None) -> None:
    count = len(keys.counts())
    if starts is not None:
        integers(_CACHE, "cu_seqlens_k_new", starts, q, count + 1)
    expect(_CACHE, "k", k, q, *([count, "S"] if starts is None else ["T"]), *keys.k.shape[2:])
    expect(_CACHE, "v", v, q, *k.shape[:-1], keys.v.shape[-1])
    for name, rows, cache in (("k", k, keys.k), ("v", v, keys.v)):
        if rows.dtype != cache.dtype:
            raise InvalidArgument(f"{_CACHE}: {name} is {rows.dtype}, expected {cache.dtype}")
        if rows.requires_grad and torch.is_grad_enabled():
            raise InvalidArgument(f"{_CACHE}: {name} requires a gradient, expected none")


def _check_rotary(q: Tensor, cos: Any, sin: Any) -> tuple[Tensor, Tensor]:
    expect(_CACHE, "rotary_cos", cos, q, "positions", "rotary_dim / 2")
    expect(_CACHE, "rotary_sin", sin, q, *cos.shape)
    if len(cos) == 0 or 2 * cos.shape[1] > q.shape[-1]:
        raise InvalidArgument(
            f"{_CACHE}: rotary_cos has shape {list(cos.shape)}, expected at least one row of at "
            f"most {q.shape[-1] // 2} numbers"
        )
    return cos, sin


def _check_before_writing(call: Call, q: Tensor, qv: Tensor | None, keys: Keys) -> None:
    """A call without queries checks all the rest, so that an error leaves the cache as it was."""
    if qv is not None:
        qv = expect(_CACHE, "qv", qv, q, *q.shape[:-1], keys.v.shape[-1])[..., :0, :, :]
    out = call.keywords.get("out")
    if out is not None:
        out = expect(_CACHE, "out", out, q, *q.shape[:-1], keys.v.shape[-1])[..., :0, :, :]
    call.attend(q[..., :0, :, :], qv, keys, out)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Appends `k` and `v`, if given, to the caches at `cache_seqlens`, then attends to those.

    The caches are `[B, L, Hkv, D]`, or pages with `page_table`. `cache_batch_idx` picks each
    sequence's row of either, and `cache_leftpad` counts slots before its first key. Rows that do
    not fit are dropped. With `rotary_cos` and `rotary_sin`, `k` and `q` are first rotated from
    `rotary_seqlens` or else `cache_seqlens` on; with no causal rule or window, all of a sequence's
    queries stand at that one position.

    Returns:
        `out`, or with `return_softmax_lse`, `(out, lse)` and two empty tensors in place of
        FlashAttention's partial sums.
    """
    check_keywords(_CACHE, keywords)
    count = _count_sequences(_CACHE, q, cu_seqlens_q)
    keys = _keys(_CACHE, q, k_cache, v_cache, "B or num_pages", "L or page_size")
    keys = _cached_keys(q, keys, count, cache_seqlens, cache_batch_idx, page_table)
    if cache_leftpad is not None:
        integers(_CACHE, "cache_leftpad", cache_leftpad, q, count)
    reach = Reach(_CACHE, causal, window_size, attention_chunk)
    descales = (q_descale, k_descale, v_descale)
    call = Call(_CACHE, reach, softmax_scale, softcap, descales, num_splits, keywords, cu_seqlens_q)

    has_rotary = rotary_cos is not None or rotary_sin is not None
    if k is not None or v is not None or has_rotary:
        if k is None or v is None or cache_seqlens is None:
            raise InvalidArgument(
                f"{_CACHE}: k, v or cache_seqlens is missing, expected all three to append"
            )
        _check_new_rows(q, keys, k, v, cu_seqlens_k_new)
        _check_before_writing(call, q, qv, keys)
    if k is not None and v is not None and count > 0:
        past = keys.counts()
        sequence, index = places_of(k, cu_seqlens_k_new)
        if has_rotary:
            tables = _check_rotary(q, rotary_cos, rotary_sin)
            interleaved = boolean(_CACHE, "rotary_interleaved", rotary_interleaved)
            first = past if rotary_seqlens is None else rotary_seqlens
            integers(_CACHE, "rotary_seqlens", first, q, count)
            k = rotated(k, *tables, first[sequence] + index, interleaved)
            q_sequence, q_index = places_of(q, cu_seqlens_q)
            q = rotated(q, *tables, first[q_sequence] + q_index * reach.is_limited(), interleaved)
        positions = torch.where(index < 0, -1, past[sequence] + index)
        keys.write(_CACHE, keys.slots(sequence, positions), k, v)
        added = k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
        keys = replace(keys, lengths=past + added)
    if cache_leftpad is not None:
        keys = keys.skipping(cache_leftpad)

    result = _results(call, q, qv, keys, return_softmax_lse)
    return (
        (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result
    )


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An empty schedule. Our calls plan for themselves."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
