"""The indexer of DeepSeek Sparse Attention: scores, and the exact top k of them."""

from collections.abc import Callable

from sparsetile._arrays import first_kind, input_kind
from sparsetile._operation import Array, Layouts, Operation, Shape, TypeName
from sparsetile._pages import Pages, unpack
from sparsetile._scalars import integer

_INPUTS = ("q", "k", "weights", "k_scale", "starts", "ends", "block_table", "q_starts")
_MAX_PICKS = 2**16
MAX_COLUMNS = 2**22


def _rows(axes: int, limit: int, dtype: TypeName) -> Callable[[Shape, int], Layouts]:
    """A result with `width` numbers in place of the last `axes` of the first input."""
    # The library refuses a width out of range, which must first size no allocation.
    return lambda shape, width: (((*shape[:-axes], width if 0 <= width <= limit else 0), dtype),)


INDEX_SCORES = Operation(
    "index_scores", lambda i: _INPUTS[i], ("out",), layouts=_rows(2, MAX_COLUMNS, "float32")
)
SELECT_TOKENS = Operation(
    "select_tokens", lambda i: _INPUTS[i], ("out",), layouts=_rows(2, _MAX_PICKS, "int32")
)
TOP_K = Operation(
    "top_k",
    lambda i: ("scores", "starts", "ends")[i],
    ("out",),
    layouts=_rows(1, _MAX_PICKS, "int32"),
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
    columns = _key_count(k, block_table) if out is None else 0
    keys, format, page_size = unpack(k)
    inputs = (q, keys, weights, k_scale, starts, ends, block_table, q_starts)
    return kind.call(INDEX_SCORES, inputs, out, columns, (format, page_size, fill_outside))[0]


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
    return first_kind(TOP_K, scores).call(TOP_K, (scores, starts, ends), out, k, (k,))[0]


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
    keys, format, page_size = unpack(k)
    inputs = (q, keys, weights, k_scale, starts, ends, block_table, q_starts)
    return kind.call(SELECT_TOKENS, inputs, out, top_k, (format, page_size, top_k))[0]
