"""Multi-head latent attention, sparse and dense."""

from dataclasses import replace

from sparsetile._arrays import first_kind
from sparsetile._errors import wrong_type
from sparsetile._operation import Array, Layouts, Operation, Shape, state_layouts
from sparsetile._pages import Pages, unpack
from sparsetile._scalars import boolean, integer, is_integer, real

_SOURCE = ("kv", "indices", "lengths", "block_table")
_SPARSE_INPUTS = ("q", "sink", "q_offset", "q_starts", *_SOURCE, *(f"extra.{x}" for x in _SOURCE))
_DENSE_INPUTS = ("q", "pages", "block_table", "kv_lengths", "sink", "q_starts")


def _layouts(shape: Shape, value_dim: int) -> Layouts:
    # The library refuses a value_dim out of range, which must first size no allocation.
    return state_layouts(shape, value_dim if shape and 0 < value_dim <= shape[-1] else 0)


def _flash_decode_layouts(shape: Shape, value_dim: int) -> Layouts:
    batch, queries, heads, _ = shape
    return _layouts(shape, value_dim)[0], ((batch, heads, queries), "float32")


SPARSE_MLA = Operation(
    "sparse_mla", lambda i: _SPARSE_INPUTS[i], ("out", "lse", "max_logits"), layouts=_layouts
)
_WITH_MAX_LOGITS = replace(
    SPARSE_MLA, layouts=lambda shape, width: (*_layouts(shape, width), (shape[:-1], "float32"))
)
DENSE_MLA = Operation("dense_mla", lambda i: _DENSE_INPUTS[i], ("out", "lse"), layouts=_layouts)
_FLASH_SPARSE = replace(SPARSE_MLA, layouts=_flash_decode_layouts)
_FLASH_DENSE = replace(DENSE_MLA, layouts=_flash_decode_layouts)


class Source:
    """A second set of keys for `sparse_mla`, whose arguments of the same names these are."""

    def __init__(
        self,
        kv: Array | Pages,
        indices: Array,
        *,
        lengths: Array | None = None,
        block_table: Array | None = None,
        kv_stride: int = 1,
    ) -> None:
        self.kv = kv
        self.indices = indices
        self.lengths = lengths
        self.block_table = block_table
        self.kv_stride = integer("Source", "kv_stride", kv_stride)


def sparse_mla(
    q: Array,
    kv: Array | Pages,
    indices: Array,
    *,
    scale: float | None = None,
    value_dim: int = 512,
    lengths: Array | None = None,
    sink: Array | None = None,
    causal: bool = False,
    q_offset: int | Array | None = None,
    kv_stride: int = 1,
    block_table: Array | None = None,
    q_starts: Array | None = None,
    extra: Source | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Attends each query to the rows of `kv` that its list in `indices` names.

        flat:     q [T, H, D]     kv [N, G, D]     indices [T, G, K]
        batched:  q [B, S, H, D]  kv [B, N, G, D]  indices [B, S, G, K]
        paged:    either q        kv Pages         indices of slots, or of positions in a sequence

    With one group, `kv` and `indices` may leave `G` out. An index out of range is absent.

    Args:
        scale: Multiplies each dot product. The default is `D ** -0.5`.
        value_dim: A key's first `value_dim` numbers are its value.
        lengths: `[T]` or `[B, S]`: how many leading entries of each list count.
        sink: `[H]`: one more logit a head, whose value is zero.
        causal: Query `s` sees row `j` when `(j + 1) * kv_stride - 1 <= q_offset + s`. Slots have
            no position, and are left alone.
        q_offset: A number or `[B]`. The default is `N - S`; there is none with pages, `q_starts`
            or a `kv_stride` above 1.
        kv_stride: How many positions a row of `kv` stands for.
        block_table: `[B, P]`: each sequence's pages. It makes `indices` positions, not slots.
        q_starts: `[B + 1]`: each sequence's run of rows in a flat `q`. Later rows come out empty.
        extra: A second set of keys under the same softmax.
        batch_invariant: Makes a row's bits independent of the other rows of the call.
        out: The array to write the result to.

    Returns:
        `(out, lse)`, of `q`'s kind and on its device. `out` is shaped as `q` with `value_dim`
        last. `lse` is the float32 natural logarithm of each softmax denominator. A row that
        sees no key has 0 and -inf.
    """
    return attend(
        q, kv, indices, scale, value_dim, lengths, sink, out, extra,
        causal, q_offset, kv_stride, block_table, q_starts, batch_invariant,
    )[:2]  # fmt: skip


def dense_mla(
    q: Array,
    pages: Pages,
    block_table: Array,
    kv_lengths: Array,
    *,
    q_starts: Array | None = None,
    scale: float | None = None,
    value_dim: int = 512,
    causal: bool = True,
    sink: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Attends each query to the first `kv_lengths [B]` tokens of its sequence.

    `q` is `[B, S, H, D]`, or `[T, H, D]` with `q_starts`. A sequence's queries are its last
    tokens, and with `causal` each sees those up to its own. The rest is as in `sparse_mla`.
    """
    return attend_dense(
        q, pages, block_table, kv_lengths, scale, value_dim, causal, sink, out,
        q_starts, batch_invariant,
    )  # fmt: skip


def attend(
    q: Array,
    kv: Array | Pages,
    indices: Array,
    scale: float | None,
    value_dim: int,
    lengths: Array | None,
    sink: Array | None,
    out: Array | None,
    extra: Source | None = None,
    causal: bool = False,
    q_offset: int | Array | None = None,
    kv_stride: int = 1,
    block_table: Array | None = None,
    q_starts: Array | None = None,
    batch_invariant: bool = False,
    flash_mla: bool = False,
    with_max_logits: bool = False,
) -> tuple[Array, Array, Array | None]:
    """Gives `(out, lse, max_logits)`. `flash_mla` asks for its `lse`, and takes its `lengths`.

    Without `max_logits` that is its decode, whose `lse` is `[B, H, S]`.
    """
    name = "sparse_mla"
    value_dim = integer(name, "value_dim", value_dim)
    q_offsets = None
    if q_offset is not None:
        if type(q_offset) is int or is_integer(q_offset):
            q_offset = integer(name, "q_offset", q_offset)
        else:
            q_offset, q_offsets = None, q_offset
    keys, format, page_size = unpack(kv)
    inputs: tuple[Array, ...] = (q, sink, q_offsets, q_starts, keys, indices, lengths, block_table)
    extra_format, extra_page_size, extra_stride = None, 0, None
    if extra is None:
        inputs += (None, None, None, None)
    elif isinstance(extra, Source):
        keys, extra_format, extra_page_size = unpack(extra.kv)
        extra_stride = extra.kv_stride
        inputs += (keys, extra.indices, extra.lengths, extra.block_table)
    else:
        raise wrong_type(name, "extra", extra, "a sparsetile.Source")
    scalars = (
        None if scale is None else real(name, "scale", scale),
        value_dim,
        boolean(name, "causal", causal),
        boolean(name, "batch_invariant", batch_invariant),
        flash_mla,
        q_offset,
        integer(name, "kv_stride", kv_stride), format, page_size,
        extra_stride, extra_format, extra_page_size,
    )  # fmt: skip

    operation = _WITH_MAX_LOGITS if with_max_logits else _FLASH_SPARSE if flash_mla else SPARSE_MLA
    return first_kind(operation, q).call(operation, inputs, out, value_dim, scalars)


def attend_dense(
    q: Array,
    pages: Pages,
    block_table: Array,
    kv_lengths: Array,
    scale: float | None,
    value_dim: int,
    causal: bool,
    sink: Array | None,
    out: Array | None,
    q_starts: Array | None = None,
    batch_invariant: bool = False,
    flash_mla: bool = False,
) -> tuple[Array, Array]:
    """`dense_mla`. `flash_mla` asks for its `lse`, which is `[B, H, S]`."""
    name = "dense_mla"
    if not isinstance(pages, Pages):
        raise wrong_type(name, "pages", pages, "a sparsetile.Pages")
    value_dim = integer(name, "value_dim", value_dim)
    scalars = (
        None if scale is None else real(name, "scale", scale),
        value_dim,
        boolean(name, "causal", causal),
        boolean(name, "batch_invariant", batch_invariant),
        flash_mla,
        pages.format,
        pages.page_size,
    )
    inputs = (q, pages.data, block_table, kv_lengths, sink, q_starts)
    operation = _FLASH_DENSE if flash_mla else DENSE_MLA
    return first_kind(operation, q).call(operation, inputs, out, value_dim, scalars)
