"""The combine forwarder's loop."""

from sparsetile._arrays import first_kind, input_kind
from sparsetile._operation import Array, Operation
from sparsetile._scalars import integer

_INPUTS = ("rows", "sources", "weights", "bias")
REDUCE_ROWS = Operation("reduce_rows", lambda index: _INPUTS[index], ("out",))


def reduce_rows(
    rows: Array,
    sources: Array,
    *,
    weights: Array | None = None,
    bias: Array | None = None,
    max_sms: int | None = None,
    out: Array | None = None,
) -> Array:
    """`out[t] = bias[t] + sum_k weights[t, k] * rows[sources[t, k]]`, as `[T, hidden]`.

    Terms are added for ascending `k`, each by one float32 fused multiply-add, and the sum is
    rounded once. The bits are the same on every back end.

    Args:
        rows: `[N, hidden]`.
        sources: `[T, K]` row numbers. One that is out of range, such as -1, is absent.
        weights: `[T, K]`, of any floating type. The default is 1.
        bias: `[T, hidden]`, of the rows' type.
        max_sms: The most multiprocessors that a GPU call may occupy.
        out: The array to write the result to. It may be `bias`.
    """
    if max_sms is not None:
        max_sms = integer("reduce_rows", "max_sms", max_sms)
    kind = first_kind(REDUCE_ROWS, rows)
    if out is None:
        lists = input_kind(REDUCE_ROWS, 1, sources).shape(sources)
        shape = kind.shape(rows)
        # The library refuses other ranks.
        out = kind.empty(rows, (lists[0], shape[1]) if len(lists) == len(shape) == 2 else (0, 0))
    kind.run(REDUCE_ROWS, (rows, sources, weights, bias), (out,), (max_sms,))
    return out
