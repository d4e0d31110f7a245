"""FlashMLA's interface, as of its commit 9241ae3."""

from dataclasses import dataclass
from typing import Any

from sparsetile._errors import InvalidArgument, Unsupported
from sparsetile._mla import Source, attend, attend_dense
from sparsetile._operation import Array
from sparsetile._pages import EnginePages
from sparsetile.compat._checks import shape_of

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_DECODE = "flash_mla_with_kvcache"
# By the head size and the bytes of a token.
_FP8_FORMATS = {(576, 656): "fp8_v32", (512, 584): "fp8_v4"}


@dataclass
class FlashMLASchedMeta:
    """Stands in for FlashMLA's schedule. Our calls plan for themselves, and leave it alone."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Array | None = None
    num_splits: Array | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, whatever the arguments."""
    return FlashMLASchedMeta(), None


def _pages(name: str, cache: Array, head_dim: int, is_fp8: bool) -> EnginePages:
    _, _, heads, width = shape_of(_DECODE, name, cache, 4, "[num_pages, page_size, 1, width]")
    if heads != 1:
        raise Unsupported(f"{_DECODE}: {name} has {heads} key heads, expected 1")
    if not is_fp8:
        return EnginePages(cache, "plain")
    for (known_dim, known_width), format in _FP8_FORMATS.items():
        if head_dim == known_dim and width == known_width:
            return EnginePages(cache, format)
    raise Unsupported(
        f"{_DECODE}: {name} has {width} bytes a token for head size {head_dim}, expected 656 for "
        "576 or 584 for 512"
    )


def flash_mla_with_kvcache(
    q: Array,
    k_cache: Array,
    block_table: Array | None,
    cache_seqlens: Array | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    out: Array | None = None,
    *,
    descale_q: Array | None = None,
    descale_k: Array | None = None,
) -> tuple[Array, Array]:
    """Decodes `q [B, S, H, D]` over `k_cache [num_pages, page_size, 1, width]`.

    With `indices [B, S, K]` of slots this is `sparsetile.sparse_mla`, and `block_table` and
    `cache_seqlens` are not read. Without, it is `sparsetile.dense_mla`. Errors use their names
    for the arguments. `topk_length` and `extra_topk_length` are `[B]`. The schedule is not read.

    Returns:
        `(out, lse)`. `lse` is float32 `[B, H, S]` in natural units, and leaves the sink out. A row
        that sees no key has 0 and +inf.
    """
    if descale_q is not None or descale_k is not None:
        raise Unsupported(f"{_DECODE}: descale_q or descale_k is given, expected 16-bit queries")
    head_dim = shape_of(_DECODE, "q", q, 4, "[B, S, H, D]")[3]
    pages = _pages("k_cache", k_cache, head_dim, is_fp8_kvcache)
    extra = None
    if extra_k_cache is not None:
        extra_pages = _pages("extra_k_cache", extra_k_cache, head_dim, is_fp8_kvcache)
        extra = Source(extra_pages, extra_indices_in_kvcache, lengths=extra_topk_length)
    elif extra_indices_in_kvcache is not None or extra_topk_length is not None:
        raise InvalidArgument(f"{_DECODE}: extra_k_cache is missing, expected it with its lists")

    if indices is not None:
        return attend(
            q, pages, indices, softmax_scale, head_dim_v, topk_length, attn_sink, out, extra,
            causal, flash_mla=True,
        )[:2]  # fmt: skip
    if extra is not None or topk_length is not None:
        raise InvalidArgument(
            f"{_DECODE}: indices is missing, expected it with topk_length or extra_k_cache"
        )
    return attend_dense(
        q, pages, block_table, cache_seqlens, softmax_scale, head_dim_v, causal, attn_sink, out,
        flash_mla=True,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Sparse prefill of `q [T, H, D]` over `kv [N, G, D]` by `indices [T, G, K]`.

    This is `sparsetile.sparse_mla`, whose errors call `sm_scale`, `d_v`, `attn_sink` and
    `topk_length` by its own names: `scale`, `value_dim`, `sink` and `lengths`.

    Returns:
        `(out, max_logits, lse)`. The last two are float32 `[T, H]` in natural units, and leave
        the sink out. A row that sees no key has 0, -inf and +inf.
    """
    out, lse, max_logits = attend(
        q,
        kv,
        indices,
        sm_scale,
        d_v,
        topk_length,
        attn_sink,
        out,
        flash_mla=True,
        with_max_logits=True,
    )
    return out, max_logits, lse
