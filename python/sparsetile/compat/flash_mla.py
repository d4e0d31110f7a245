"""FlashMLA's interface, as of its commit 9241ae3."""

from sparsetile._mla import attend
from sparsetile._operation import Array

__all__ = ["flash_mla_sparse_fwd"]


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
        q, kv, indices, sm_scale, d_v, topk_length, attn_sink, out, flash_mla=True
    )
    return out, max_logits, lse
