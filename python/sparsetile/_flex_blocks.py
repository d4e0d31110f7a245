"""Reads the lists of FlexAttention's BlockMask, on their device and with no read-back."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import noop_mask

from sparsetile._errors import Unsupported
from sparsetile._operation import Array
from sparsetile._tracing.combinable import Function

_PARTIAL, _FULL = 1, 2
_LARGEST_SIDE = 256


def _mark(blocks: Array, counts: Array, indices: Array, kind: int) -> None:
    """The last column of `blocks` takes the entries that are unused or out of range."""
    spare = blocks.shape[-1] - 1
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = torch.where(used & (indices >= 0), indices, spare).clamp(max=spare)
    blocks.scatter_(-1, columns.long(), kind)


def unpack(mask: Any) -> tuple[Array, tuple[int, int], Function | None]:
    """The kind of each block as `[B, H, rows, columns]`, a block's sides, and the function."""
    (queries, keys), (rows, columns) = mask.seq_lengths, mask.BLOCK_SIZE
    if any(side > _LARGEST_SIDE and side % _LARGEST_SIDE for side in (rows, columns)):
        raise Unsupported(
            f"from_flex: BLOCK_SIZE is {rows} x {columns}, expected sides of 16, 32, 64, 128 or a "
            f"multiple of {_LARGEST_SIDE}"
        )
    extents = (*mask.kv_num_blocks.shape, (keys + columns - 1) // columns + 1)
    blocks = mask.kv_indices.new_zeros(extents, dtype=torch.int8)
    _mark(blocks, mask.kv_num_blocks, mask.kv_indices, _PARTIAL)
    if mask.full_kv_num_blocks is not None:
        _mark(blocks, mask.full_kv_num_blocks, mask.full_kv_indices, _FULL)
    blocks = blocks[..., : (queries + rows - 1) // rows, :-1]
    while blocks.ndim < 4:
        blocks = blocks[None]
    for axis, length, side in ((2, queries, rows), (3, keys, columns)):
        if side > _LARGEST_SIDE:
            starts = torch.arange(0, length, _LARGEST_SIDE, device=blocks.device)
            blocks = blocks.index_select(axis, (starts // side).clamp(max=blocks.shape[axis] - 1))
    block = (min(rows, _LARGEST_SIDE), min(columns, _LARGEST_SIDE))
    return blocks, block, None if mask.mask_mod is noop_mask else mask.mask_mod
