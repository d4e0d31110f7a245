"""FlexAttention's interface as of PyTorch 2.11, forward only."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    and_masks,
    noop_mask,
    or_masks,
)

from sparsetile._attention import attention
from sparsetile._block_mask import Block, BlockMask, block_mask
from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._operation import Array
from sparsetile._tracing.combinable import Function

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "and_masks",
    "create_block_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


class _FlexBlockMask(BlockMask):
    """Also answers the questions that scripts ask of FlexAttention's."""

    def __init__(self, mask: BlockMask, mask_mod: Function) -> None:
        self._shape, self._arrays, self._scalars = mask._shape, mask._arrays, mask._scalars
        self._mask_mod = mask_mod

    @property
    def mask_mod(self) -> Function:
        return self._mask_mod

    @property
    def seq_lengths(self) -> tuple[int, int]:
        return self.shape[2:]

    @property
    def BLOCK_SIZE(self) -> tuple[int, int]:
        return self.block

    def sparsity(self) -> float:
        """The percentage of blocks that are skipped."""
        return 100 * (1 - self.density)

    def to_dense(self) -> Array:
        return (self.to_blocks() > 0).int()

    def to(self, device: Any) -> BlockMask:
        """Itself if it is there, and otherwise built again there, where its tables must be too."""
        lists: Array = self._arrays[0]
        if torch.empty(0, device=device).device == lists.device:
            return self
        return create_block_mask(self._mask_mod, *self.shape, device, self.block)


def create_block_mask(
    mask_mod: Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: Block = 128,
    _compile: bool = False,
) -> BlockMask:
    """`sparsetile.block_mask` with the first query at position 0. `_compile` changes nothing."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    like = torch.empty(0, device=device)
    mask = block_mask(mask_mod, B, H, Q_LEN, KV_LEN, block=BLOCK_SIZE, q_offset=0, like=like)
    return _FlexBlockMask(mask, mask_mod)


def _check(query: Array, key: Array, value: Array, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor):
            raise wrong_type("flex_attention", name, tensor, "a tensor")
        if tensor.ndim != 4:
            raise InvalidArgument(
                f"flex_attention: {name} has {tensor.ndim} dimensions, expected [B, H, L, D]"
            )
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise InvalidArgument(
            f"flex_attention: key has {key.shape[1]} heads, expected query's {query.shape[1]}, or "
            "enable_gqa=True"
        )


def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`sparsetile.attention` on `[B, H, L, D]` tensors, with the first query at position 0.

    `block_mask` comes from this module's `create_block_mask`. PyTorch's own is converted on each
    call, which `sparsetile.BlockMask.from_flex` does once. `kernel_options` tunes PyTorch's
    kernels, and is ignored.
    """
    _check(query, key, value, enable_gqa)
    if return_aux is not None and return_lse:
        raise InvalidArgument("flex_attention: return_lse is given with return_aux, expected one")
    if return_aux is not None and return_aux.max_scores:
        raise Unsupported("flex_attention: return_aux asks for max_scores, expected only lse")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        block_mask = BlockMask.from_flex(block_mask)

    batch, heads, queries, _ = query.shape
    if key.shape[0] == value.shape[0] == 1 != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    out = None  # As in PyTorch, it orders heads and positions in memory as the query does.
    if query.stride(1) >= query.stride(2):
        out = query.new_empty(size=(batch, heads, queries, value.shape[3])).transpose(1, 2)
    out, lse = attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
        mask=block_mask, score=score_mod, scale=scale, q_offset=0, out=out,
    )  # fmt: skip
    out = out.transpose(1, 2)
    if return_aux is not None:
        return out, AuxOutput(lse.transpose(1, 2).contiguous() if return_aux.lse else None, None)
    return (out, lse.transpose(1, 2).contiguous()) if return_lse else out
