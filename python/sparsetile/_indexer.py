"""The indexer of DeepSeek Sparse Attention: scores, and the exact top k of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparsetile._arrays import first_kind, input_kind
from sparsetile._operation import Array, Operation
from sparsetile._pages import Pages, unpack
from sparsetile._scalars import integer

if TYPE_CHECKING:
    from sparsetile._arrays.kind import Kind, TypeName

_INPUTS = ("q", "k", "weights", "k_scale", "starts", "ends", "block_table", "q_starts")
INDEX_SCORES = Operation("index_scores", lambda index: _INPUTS[index], ("out",))
SELECT_TOKENS = Operation("select_tokens", lambda index: _INPUTS[index], ("out",))
TOP_K = Operation("top_k", lambda index: ("scores", "starts", "ends")[index], ("out",))

_MAX_PICKS = 2**16
MAX_COLUMNS = 2**22


def _result(kind: Kind, first: Array, axes: int, width: int, limit: int, dtype: TypeName) -> Array:
    """Room for `width` numbers in place of the last `axes` of `first`."""
    # The library refuses a width out of range, which must first size no allocation.
    return kind.empty(
        first, (*kind.shape(first)[:-axes], width if 0 <= width <= limit else 0), dtype
    )


def _key_count(k: Array | Pages, block_table: Array | None) -> int:
    """The length of a row of scores; 0 for shapes that the library is about to refuse."""
    if not isinstance(k, Pages):
        shape = input_kind(INDEX_SCORES, _INPUTS.index("k"), k).shape(k)
        return shape[0] if len(shape) == 2 else 0
    if block_table is None:
        return 0
    shape = input_kind(INDEX_SCORES, _INPUTS.index("block_table"), block_table).shape(block_table)
    return shape[1] * k.page_size if len(shape) == 2 else 0


def index_scores(
    q: Array,
    k: Array | Pages,
    weights: Array,
    *,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    block_table: Array | None = None,
    q_starts: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`scores[t, j] = k_scale[j] * sum_h weights[t, h] * relu(q[t, h] . k[j])`, in float32.

        flat:    q [T, H, D]     k [N, D]  weights [T, H]     scores [T, N]
        paged:   q [B, S, H, D]  Pages     weights [B, S, H]  scores [B, S, P * page_size]
        ragged:  q [T, H, D]     Pages     weights [T, H]     scores [T, P * page_size]

    `q` and `k` are both e4m3 ("fp8_index" pages), or both of one floating type.

    Args:
        k_scale: `[N]`, for flat keys. Pages carry their own scales.
        starts, ends: `[T]` or `[B, S]`: scores outside `starts <= j < ends` are -inf.
        block_table: `[B, P]`: each sequence's pages.
        q_starts: `[B + 1]`: each sequence's run of rows in a flat `q`.
        out: The array to write the result to.
    """
    return score(q, k, weights, k_scale, starts, ends, block_table, q_starts, out, True)


def score(
    q: Array,
    k: Array | Pages,
    weights: Array,
    k_scale: Array | None,
    starts: Array | None,
    ends: Array | None,
    block_table: Array | None,
    q_starts: Array | None,
    out: Array | None,
    fill_outside: bool,
) -> Array:
    """`index_scores`. Without `fill_outside`, anything may stand outside a row's window."""
    kind = first_kind(INDEX_SCORES, q)
    if out is None:
        out = _result(kind, q, 2, _key_count(k, block_table), MAX_COLUMNS, "float32")
    keys, format, page_size = unpack(k)
    inputs = (q, keys, weights, k_scale, starts, ends, block_table, q_starts)
    kind.run(INDEX_SCORES, inputs, (out,), (format, page_size, fill_outside))
    return out


def top_k(
    scores: Array,
    k: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The positions of each row's `k` largest scores: int32 `[..., k]`, ascending, then -1.

    It is exact. Ties go to the lower position, and NaN and -inf are never picked.

    Args:
        starts, ends: Shaped as `scores` without its last dimension: only `starts <= j < ends`
            is picked from. Positions count from column 0 all the same.
        out: The array to write the result to.
    """
    k = integer("top_k", "k", k)
    kind = first_kind(TOP_K, scores)
    if out is None:
        out = _result(kind, scores, 1, k, _MAX_PICKS, "int32")
    kind.run(TOP_K, (scores, starts, ends), (out,), (k,))
    return out


def select_tokens(
    q: Array,
    k: Array | Pages,
    weights: Array,
    top_k: int,
    *,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    block_table: Array | None = None,
    q_starts: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`top_k(index_scores(q, k, weights, ...), top_k)`, in at most 256 MiB of scratch."""
    top_k = integer("select_tokens", "top_k", top_k)
    kind = first_kind(SELECT_TOKENS, q)
    if out is None:
        out = _result(kind, q, 2, top_k, _MAX_PICKS, "int32")
    keys, format, page_size = unpack(k)
    inputs = (q, keys, weights, k_scale, starts, ends, block_table, q_starts)
    kind.run(SELECT_TOKENS, inputs, (out,), (format, page_size, top_k))
    return out
