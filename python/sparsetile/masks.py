"""Ready mask functions. They combine with `&` and `|`, also with functions of your own."""

from sparsetile._errors import InvalidArgument
from sparsetile._operation import Array
from sparsetile._scalars import integer, is_integer
from sparsetile._tracing.combinable import Mask, ReadyMask
from sparsetile._tracing.values import table

__all__ = ["Mask", "causal", "document", "prefix", "sliding_window"]


def causal() -> Mask:
    """A query sees the keys up to its own position."""
    return ReadyMask(lambda b, h, q, kv: q >= kv)


def sliding_window(keys: int) -> Mask:
    """Causal, over the last `keys` keys, the query's own among them."""
    keys = integer("sliding_window", "keys", keys)
    if keys < 1:
        raise InvalidArgument(f"sliding_window: keys is {keys}, expected at least 1")
    return ReadyMask(lambda b, h, q, kv: (q >= kv) & (q - kv < keys))


def document(ids: Array) -> Mask:
    """Query and key have the same entry in `ids`, which is `[L]` or `[B, L]`. Not causal."""
    lookup = table(ids)
    if len(lookup.indices) == 1:
        return ReadyMask(lambda b, h, q, kv: lookup[q] == lookup[kv])
    if len(lookup.indices) == 2:
        return ReadyMask(lambda b, h, q, kv: lookup[b, q] == lookup[b, kv])
    shape = list(lookup.array.shape)
    raise InvalidArgument(f"document: ids has shape {shape}, expected [L] or [B, L]")


def prefix(keys: int | Array) -> Mask:
    """The key is among the first `keys`, a number or `[B]`. `prefix(n) | causal()`: a prefix LM."""
    if is_integer(keys):
        count = integer("prefix", "keys", keys)
        return ReadyMask(lambda b, h, q, kv: kv < count)
    counts = table(keys)
    if len(counts.indices) != 1:
        shape = list(counts.array.shape)
        raise InvalidArgument(f"prefix: keys has shape {shape}, expected a number or [B]")
    return ReadyMask(lambda b, h, q, kv: kv < counts[b])
