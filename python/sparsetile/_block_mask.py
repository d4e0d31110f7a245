"""Block masks: which blocks of queries by keys attention visits."""

from __future__ import annotations

from typing import Any, TypeAlias

from sparsetile._arrays import first_kind, kind_of
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._modules import loaded
from sparsetile._objects import native
from sparsetile._operation import Array, Arrays, Operation, Scalars
from sparsetile._scalars import integer, is_integer
from sparsetile._tracing import NO_PROGRAM, Program, trace
from sparsetile._tracing.combinable import Function

Block: TypeAlias = int | tuple[int, int]
# Sequences, heads, queries, keys, and a block's rows and columns.
MaskShape: TypeAlias = tuple[int, int, int, int, int, int]

_TABLE = "a table of the mask function"
BLOCK_MASK = Operation(
    "block_mask",
    lambda index: ("like", "q_offset", _TABLE)[min(index, 2)],
    ("the mask",),
    fixed_scalars=2,
)
FROM_BLOCKS = Operation(
    "block_mask_from_blocks",
    lambda index: _TABLE if index else "blocks",
    ("the mask",),
    fixed_scalars=1,
)
TO_BLOCKS = Operation("to_blocks", lambda _: "the mask", ("blocks",), fixed_scalars=0)


def split_offset(operation: str, q_offset: Any) -> tuple[int | None, Array | None]:
    """`q_offset` as a number or as an array."""
    if q_offset is not None and (type(q_offset) is int or is_integer(q_offset)):
        return integer(operation, "q_offset", q_offset), None
    return None, q_offset


def _shape(operation: str, batch: Any, heads: Any, Lq: Any, Lkv: Any, block: Any) -> MaskShape:
    sides = block if isinstance(block, (tuple, list)) else (block, block)
    if len(sides) != 2:
        raise InvalidArgument(f"{operation}: block is {block}, expected a side or (rows, columns)")
    return (
        1 if batch is None else integer(operation, "B", batch),
        1 if heads is None else integer(operation, "H", heads),
        integer(operation, "Lq", Lq),
        integer(operation, "Lkv", Lkv),
        integer(operation, "block", sides[0]),
        integer(operation, "block", sides[1]),
    )


def grid(shape: MaskShape) -> tuple[int, int, int, int]:
    """The blocks along each dimension."""
    batch, heads, queries, keys, rows, columns = shape
    return batch, heads, (queries + rows - 1) // rows, (keys + columns - 1) // columns


def _list_words(shape: MaskShape) -> int:
    torch = loaded("torch")
    if torch and torch.compiler.is_compiling():
        # Symbolic sizes cannot go to the library, which checks this when the graph runs.
        batch, heads, rows, columns = grid(shape)
        return (batch * heads * rows * (2 + (columns + 31) // 32) + 1) // 2 * 4
    words: int = native("block_mask_words")(*shape)
    return words


class BlockMask:
    """Which blocks of queries by keys attention visits, and the function that decides partial ones.

    Made by `block_mask`, `from_blocks` or `from_flex`. It keeps the function's numbers as they
    were then, and its tables by reference. Printing it shows the blocks.
    """

    def __init__(
        self,
        lists: Array,
        shape: MaskShape,
        program: Program,
        q_offset: int | Array | None,
        from_function: bool,
    ) -> None:
        steps, numbers, tables = program
        offset, offsets = split_offset("block_mask", q_offset)
        self._shape = shape
        # What an attention call hands on.
        self._arrays: Arrays = (lists, offsets, *tables)
        self._scalars: Scalars = (offset, steps, *shape, 1 if from_function else 0, *numbers)

    @staticmethod
    def from_blocks(
        blocks: Array, Lq: int, Lkv: int, *, block: Block = 128, fn: Function | None = None
    ) -> BlockMask:
        """From `blocks [B or 1, H or 1, rows, columns]`: bools, or int8 as `to_blocks` gives.

        A block that is false is masked, whatever `fn` says. `fn` decides the pairs of the others.
        """
        return from_blocks(blocks, Lq, Lkv, block, fn, None)

    @staticmethod
    def from_flex(mask: Any) -> BlockMask:
        """From the lists and the function of a FlexAttention `BlockMask`. `q_offset` is 0."""
        if not hasattr(mask, "kv_num_blocks"):
            raise wrong_type("from_flex", "mask", mask, "FlexAttention's BlockMask")
        from sparsetile._flex_blocks import unpack

        blocks, block, function = unpack(mask)
        return from_blocks(blocks, mask.seq_lengths[0], mask.seq_lengths[1], block, function, 0)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(B, H, Lq, Lkv)`, with 1 for a `B` or `H` that was None."""
        return self._shape[:4]

    @property
    def block(self) -> tuple[int, int]:
        """A block's rows and columns."""
        return self._shape[4:]

    @property
    def density(self) -> float:
        """The share of blocks that are visited. On the GPU it waits for the stream."""
        return float(self._read("density"))

    def to_blocks(self) -> Array:
        """int8 `[B, H, rows, columns]`: 0 empty, 1 partial, 2 full. Waits as `density` does."""
        lists = self._arrays[0]
        kind = first_kind(TO_BLOCKS, lists)
        blocks = kind.empty(lists, grid(self._shape), "int8")
        kind.run(TO_BLOCKS, (lists,), (blocks,), self._shape)
        return blocks

    def __str__(self) -> str:
        return str(self._read("picture"))

    def __repr__(self) -> str:
        """Reads no memory, so that a debugger or a compiler may call it at any time."""
        return f"BlockMask(shape={self.shape}, block={self.block})"

    def _read(self, name: str) -> Any:
        from sparsetile._native import library

        lists = self._arrays[0]
        kind = kind_of(name, "the mask", lists)
        card = kind.card(lists)
        stream = 0 if card is None else kind.current_stream(card) or 0
        return getattr(library, name)(stream, kind.export(lists, False, stream), *self._shape)


def from_blocks(
    blocks: Array, Lq: int, Lkv: int, block: Block, fn: Function | None, q_offset: int | None
) -> BlockMask:
    name = FROM_BLOCKS.name
    kind = first_kind(FROM_BLOCKS, blocks)
    extents = kind.shape(blocks)
    if len(extents) != 4:
        raise InvalidArgument(
            f"{name}: blocks has shape {list(extents)}, expected [B or 1, H or 1, rows, columns]"
        )
    shape = _shape(name, extents[0], extents[1], Lq, Lkv, block)
    program = NO_PROGRAM if fn is None else trace(name, "fn", fn, blocks)
    steps, numbers, tables = program
    lists = kind.empty(blocks, (_list_words(shape),), "int32")
    kind.run(FROM_BLOCKS, (blocks, *tables), (lists,), (steps, *shape, *numbers))
    return BlockMask(lists, shape, program, q_offset, False)


def block_mask(
    fn: Function,
    B: int | None,
    H: int | None,
    Lq: int,
    Lkv: int,
    *,
    block: Block = 128,
    q_offset: int | Array | None = None,
    like: Array | None = None,
) -> BlockMask:
    """Sorts the blocks of the mask `fn(b, h, q, kv)` into empty, partial and full, on the device.

    Args:
        B, H: The sequences and query heads, or None for one mask that serves them all.
        Lq, Lkv: The queries and keys of a sequence; for ragged calls, of the longest.
        block: A side or `(rows, columns)`, each 16, 32, 64, 128 or 256.
        q_offset: A number or `[B]`: where the first query stands. The default is `Lkv - Lq`.
            It is also the default of the calls that take the mask.
        like: An array of the kind and on the device of those calls, such as `q`. The default is
            the first array that the mask reads, or else a NumPy array.
    """
    name = BLOCK_MASK.name
    shape = _shape(name, B, H, Lq, Lkv, block)
    offset, offsets = split_offset(name, shape[3] - shape[2] if q_offset is None else q_offset)
    program = trace(name, "fn", fn, like)
    steps, numbers, tables = program
    if like is None:
        like = tables[0] if offsets is None else offsets
    if like is None:
        import numpy

        like = numpy.empty(0, "int32")
    kind = first_kind(BLOCK_MASK, like)
    lists = kind.empty(like, (_list_words(shape),), "int32")
    # It stands for `like`, which is not read and so may be anything, even require a gradient.
    place = kind.empty(like, (0,), "int32")
    kind.run(BLOCK_MASK, (place, offsets, *tables), (lists,), (offset, steps, *shape, *numbers))
    return BlockMask(lists, shape, program, offset if offsets is None else offsets, True)
