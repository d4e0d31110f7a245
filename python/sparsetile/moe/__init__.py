"""Expert parallelism."""

from sparsetile.moe._reduce import reduce_rows

__all__ = ["reduce_rows"]
