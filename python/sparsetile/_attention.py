"""Attention with programmable masks and scores."""

from sparsetile._arrays import first_kind, input_kind
from sparsetile._block_mask import BlockMask, split_offset
from sparsetile._errors import wrong_type
from sparsetile._operation import Array, Arrays, Operation, Scalars, state_layouts
from sparsetile._scalars import boolean, integer, real
from sparsetile._tracing import NO_PROGRAM, trace
from sparsetile._tracing.combinable import Function

_WIDEST_HEAD = 576

_INPUTS = (
    "q", "k", "v", "sink", "q_offset", "q_starts", "kv_starts", "kv_lengths", "block_table",
    "k_scale", "v_scale", "the mask", "the mask's q_offset",
    "a table of the mask or score function",
)  # fmt: skip
ATTENTION = Operation(
    "attention",
    lambda index: _INPUTS[min(index, len(_INPUTS) - 1)],
    ("out", "lse"),
    fixed_scalars=9,
    layouts=state_layouts,
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: BlockMask | Function | None = None,
    score: Function | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink: Array | None = None,
    q_offset: int | Array | None = None,
    q_starts: Array | None = None,
    kv_starts: Array | None = None,
    block_table: Array | None = None,
    kv_lengths: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Attends each query to the keys of its sequence that all the masks allow.

        dense:   q [B, Lq, Hq, D]  k [B, Lkv, Hkv, D]  v [B, Lkv, Hkv, Dv]
        ragged:  q [T, Hq, D]      k [N, Hkv, D]       v [N, Hkv, Dv]
        paged:   q either          k, v [num_pages, page_size, Hkv, D or Dv]

    `Hq` is a multiple of `Hkv`. Pass head-major tensors as transposed views. Pages have `q`'s
    type, or are both e4m3.

    Args:
        mask: A `BlockMask`, or a function `(b, h, q, kv) -> bool` whose blocks the call sorts.
        score: A function `(x, b, h, q, kv) -> float` of each scaled and capped logit.
        causal: A query sees the keys up to its own position.
        window: Implies `causal`, and shows this many keys, the query's own among them.
        scale: Multiplies each dot product. The default is `D ** -0.5`.
        softcap: Turns a logit `x` into `softcap * tanh(x / softcap)`.
        sink: `[Hq]`: one more logit a head, whose value is zero.
        q_offset: A number or `[B]`: query `i` stands at `q_offset + i`. The default is the
            BlockMask's, or else aligns each sequence's last query with its last key.
        q_starts, kv_starts: `[B + 1]`: where each sequence's rows begin in a flat `q`, and in
            flat keys.
        block_table: `[B, P]`: each sequence's pages in order. It selects the paged form, and needs
            `kv_lengths`. The keys of a page that does not exist are masked.
        kv_lengths: `[B]`, for dense or paged keys: how many of each sequence's keys exist.
        k_scale, v_scale: Arrays of one number or `[Hkv]`, which multiply what e4m3 pages hold.
        batch_invariant: Makes a row's bits independent of the other rows of the call.
        out: The array to write the result to.

    Returns:
        `(out, lse)`, of `q`'s kind and on its device. `out` is shaped as `q` with `Dv` last.
        `lse` is the float32 natural logarithm of each softmax denominator. A row that sees no
        key has 0 and -inf.
    """
    offset, offsets = split_offset("attention", q_offset)
    batch = (offsets, q_starts, kv_starts, kv_lengths, block_table, k_scale, v_scale)
    return run_attention(
        ATTENTION, q, k, v, mask, score, causal, window, scale, softcap, sink, offset, batch,
        batch_invariant, out, (),
    )  # fmt: skip


def run_attention(
    operation: Operation,
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | Function | None,
    score: Function | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    sink: Array | None,
    offset: int | None,
    batch: Arrays,
    batch_invariant: bool,
    out: Array | None,
    last_numbers: Scalars,
) -> tuple[Array, Array]:
    """For the operations that take `attention`'s arguments, and then some numbers of their own."""
    name = operation.name
    kind = first_kind(operation, q)
    mask_arrays: Arrays = (None, None, None)
    mask_scalars: Scalars = (None, None)
    if isinstance(mask, BlockMask):
        mask_arrays, mask_scalars = mask._arrays, mask._scalars
    elif callable(mask):
        steps, numbers, tables = trace(name, "mask", mask, q)
        mask_arrays, mask_scalars = (None, None, *tables), (None, steps, *numbers)
    elif mask is not None:
        expected = (
            "a sparsetile.BlockMask or a function: BlockMask.from_flex converts FlexAttention's, "
            "and a function may look an array of bools up"
        )
        raise wrong_type(name, "mask", mask, expected)
    steps, numbers, tables = NO_PROGRAM if score is None else trace(name, "score", score, q)
    inputs = (q, k, v, sink, *batch, *mask_arrays, *tables)
    scalars = (
        None if scale is None else real(name, "scale", scale),
        None if softcap is None else real(name, "softcap", softcap),
        boolean(name, "causal", causal),
        None if window is None else integer(name, "window", window),
        offset,
        boolean(name, "batch_invariant", batch_invariant),
        steps,
        *mask_scalars,
        *numbers,
        *last_numbers,
    )

    width = 0
    if out is None:
        extents = (kind if type(v) is type(q) else input_kind(operation, 2, v)).shape(v)
        # The library refuses any other v, which must first size no allocation.
        if extents and extents[-1] <= _WIDEST_HEAD:
            width = extents[-1]
    return kind.call(operation, inputs, out, width, scalars)
