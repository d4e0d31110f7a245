"""Kernels for sparse LLM inference, on PyTorch, NumPy, JAX, CuPy and other DLPack arrays."""

import typing as _typing

from sparsetile import masks, moe
from sparsetile._attention import attention
from sparsetile._block_mask import BlockMask, block_mask
from sparsetile._errors import CacheFull, DeviceError, Error, InvalidArgument, Timeout, Unsupported
from sparsetile._indexer import index_scores, select_tokens, top_k
from sparsetile._kv_cache import KVCache, Step
from sparsetile._merge import merge_states
from sparsetile._mla import Source, dense_mla, sparse_mla
from sparsetile._pages import Pages
from sparsetile._rope import Rope
from sparsetile._runtime import info, precompile, set_threads
from sparsetile._tracing.values import exp, log, maximum, minimum, table, tanh, where

__all__ = [
    "BlockMask",
    "CacheFull",
    "DeviceError",
    "Error",
    "InvalidArgument",
    "KVCache",
    "Pages",
    "Rope",
    "Source",
    "Step",
    "Timeout",
    "Unsupported",
    "__version__",
    "attention",
    "block_mask",
    "dense_mla",
    "exp",
    "index_scores",
    "info",
    "log",
    "masks",
    "maximum",
    "merge_states",
    "minimum",
    "moe",
    "precompile",
    "select_tokens",
    "set_threads",
    "sparse_mla",
    "table",
    "tanh",
    "top_k",
    "where",
]

if _typing.TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        """Reads the version on demand, since that takes longer than the whole import."""
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        return version(__name__)
