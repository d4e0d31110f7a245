"""Expert parallelism."""

from sparsetile.moe._groups import GroupBytes, group_bytes, join, local_group
from sparsetile.moe._rank import Dispatched, Rank, Traffic
from sparsetile.moe._reduce import reduce_rows

__all__ = [
    "Dispatched",
    "GroupBytes",
    "Rank",
    "Traffic",
    "group_bytes",
    "join",
    "local_group",
    "reduce_rows",
]
