"""Sparse multi-head latent attention."""

from sparsetile._arrays import first_kind
from sparsetile._operation import Array, Operation
from sparsetile._scalars import boolean, integer, is_integer, real

_INPUTS = ("q", "kv", "indices", "lengths", "sink", "q_offset")
SPARSE_MLA = Operation("sparse_mla", lambda index: _INPUTS[index], ("out", "lse", "max_logits"))


def sparse_mla(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    scale: float | None = None,
    value_dim: int = 512,
    lengths: Array | None = None,
    sink: Array | None = None,
    causal: bool = False,
    q_offset: int | Array | None = None,
    kv_stride: int = 1,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Attends each query to the rows of `kv` that its list in `indices` names.

        flat:     q [T, H, D]     kv [N, G, D]     indices [T, G, K]
        batched:  q [B, S, H, D]  kv [B, N, G, D]  indices [B, S, G, K]

    With one group, `kv` and `indices` may leave `G` out. An index out of range is absent.

    Args:
        scale: Multiplies each dot product. The default is `D ** -0.5`.
        value_dim: A key's first `value_dim` numbers are its value.
        lengths: `[T]` or `[B, S]`: how many leading entries of each list count.
        sink: `[H]`: one more logit a head, whose value is zero.
        causal: Query `s` sees row `j` when `(j + 1) * kv_stride - 1 <= q_offset + s`.
        q_offset: A number or `[B]`. The default is `N - S`; a `kv_stride` above 1 has none.
        kv_stride: How many positions a row of `kv` stands for.
        batch_invariant: Makes a row's bits independent of the other rows of the call.
        out: The array to write the result to.

    Returns:
        `(out, lse)`, of `q`'s kind and on its device. `out` is shaped as `q` with `value_dim`
        last. `lse` is the float32 natural logarithm of each softmax denominator. A row that
        sees no key has 0 and -inf.
    """
    return attend(
        q, kv, indices, scale, value_dim, lengths, sink, out,
        causal, q_offset, kv_stride, batch_invariant,
    )[:2]  # fmt: skip


def attend(
    q: Array,
    kv: Array,
    indices: Array,
    scale: float | None,
    value_dim: int,
    lengths: Array | None,
    sink: Array | None,
    out: Array | None,
    causal: bool = False,
    q_offset: int | Array | None = None,
    kv_stride: int = 1,
    batch_invariant: bool = False,
    flash_mla: bool = False,
) -> tuple[Array, Array, Array | None]:
    """Gives `(out, lse, max_logits)`; the last only with `flash_mla`, whose `lse` it then is."""
    if scale is not None:
        scale = real("sparse_mla", "scale", scale)
    value_dim = integer("sparse_mla", "value_dim", value_dim)
    kv_stride = integer("sparse_mla", "kv_stride", kv_stride)
    causal = boolean("sparse_mla", "causal", causal)
    batch_invariant = boolean("sparse_mla", "batch_invariant", batch_invariant)
    q_offsets = None
    if q_offset is not None:
        if type(q_offset) is int or is_integer(q_offset):
            q_offset = integer("sparse_mla", "q_offset", q_offset)
        else:
            q_offset, q_offsets = None, q_offset

    kind = first_kind(SPARSE_MLA, q)
    shape = kind.shape(q)
    rows = shape[:-1]
    if out is None:
        # The library refuses a value_dim out of range, which must first size no allocation.
        width = value_dim if shape and 0 < value_dim <= shape[-1] else 0
        out = kind.empty(q, (*rows, width))
    lse = kind.empty(q, rows, "float32")
    results = (out, lse, kind.empty(q, rows, "float32") if flash_mla else None)
    scalars = (scale, value_dim, causal, q_offset, kv_stride, batch_invariant, flash_mla)
    kind.run(SPARSE_MLA, (q, kv, indices, lengths, sink, q_offsets), results, scalars)
    return results
