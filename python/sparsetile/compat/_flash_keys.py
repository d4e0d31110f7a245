"""FlashAttention's ways to hold keys, as pages. Nothing here reads a value back from a card."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._pages import Pages

E4M3 = torch.float8_e4m3fn


def expect(operation: str, name: str, tensor: object, like: Tensor, *shape: int | str) -> Tensor:
    """A tensor on the device of `like`. An extent that is a name may be anything."""
    if not isinstance(tensor, Tensor):
        raise wrong_type(operation, name, tensor, "a tensor")
    fits = tensor.ndim == len(shape)
    for wanted, extent in zip(shape, tensor.shape, strict=False):
        fits = fits and (isinstance(wanted, str) or wanted == extent)
    if not fits:
        raise InvalidArgument(
            f"{operation}: {name} has shape {list(tensor.shape)}, expected "
            f"[{', '.join(map(str, shape))}]"
        )
    if tensor.device != like.device:
        raise InvalidArgument(f"{operation}: {name} is on {tensor.device}, expected {like.device}")
    return tensor


def integers(operation: str, name: str, tensor: object, like: Tensor, *shape: int | str) -> Tensor:
    checked = expect(operation, name, tensor, like, *shape)
    if checked.dtype not in (torch.int32, torch.int64):
        raise InvalidArgument(f"{operation}: {name} is {checked.dtype}, expected int32 or int64")
    return checked


def count_up(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def places_of(rows: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its index there, which is -1 for padding.

    `rows` is `[B, S, H, D]`, or `[T, H, D]` with `starts` of at least one sequence.
    """
    if starts is None:
        return count_up(len(rows), rows)[:, None], count_up(rows.shape[1], rows)[None]
    row = count_up(len(rows), rows)
    found = torch.searchsorted(starts.contiguous(), row, right=True) - 1
    sequence = found.clamp(0, len(starts) - 2)
    return sequence, torch.where(found == sequence, row - starts[sequence], -1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x [..., H, D]` at `positions [...]`, which are clamped to the tables."""
    positions = positions.clamp(0, len(cos) - 1)
    cos, sin = (table[positions][..., None, :].float() for table in (cos, sin))
    pairs = cos.shape[-1]
    result = x.to(torch.float32, copy=True)
    turned = result[..., : 2 * pairs]
    first = turned[..., ::2] if interleaved else turned[..., :pairs]
    second = turned[..., 1::2] if interleaved else turned[..., pairs:]
    new_first, new_second = first * cos - second * sin, first * sin + second * cos
    first.copy_(new_first)
    second.copy_(new_second)
    return result.to(x.dtype)


@dataclass(frozen=True)
class Keys:
    """The keys and values of `attention`, with the options that say where they lie."""

    k: Tensor
    v: Tensor
    lengths: Tensor | None = None
    starts: Tensor | None = None
    table: Tensor | None = None

    def counts(self) -> Tensor:
        """Of ragged or paged keys."""
        if self.lengths is not None:
            return self.lengths
        assert self.starts is not None
        return self.starts.diff()

    def paged(self, longest: int = 0) -> "Keys":
        """A dense sequence becomes one page, and a ragged one `longest` pages of one key."""
        k, v, table, lengths = self.k, self.v, self.table, self.lengths
        if self.starts is not None:
            table = self.starts[:-1, None] + count_up(longest, k)
            return Keys(k[:, None], v[:, None], self.counts(), table=table)
        if table is None:
            table = count_up(len(k), k)[:, None]
        if lengths is None:
            lengths = table.new_full((len(table),), table.shape[1] * k.shape[1])
        if k.shape[1] == 0:  # No page is that short.
            k, v = (x.new_empty((0, 1, *x.shape[2:])) for x in (k, v))
        return Keys(k, v, lengths, table=table)

    def picked(self, sequences: Tensor) -> "Keys":
        """Of paged keys. `lengths` is already that of the picked sequences."""
        assert self.table is not None
        table = torch.nn.functional.pad(self.table, (0, 0, 1, 1), value=-1)
        return replace(self, table=table[sequences.clamp(-1, len(self.table)) + 1])

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """`page * page_size + offset` in paged keys, or -1 for a position that does not exist."""
        assert self.table is not None
        page_count, page_size = self.k.shape[:2]
        columns = self.table.shape[1]
        table = torch.nn.functional.pad(self.table, (1, 1), value=-1)
        page = table[sequences, (positions // page_size).clamp(-1, columns) + 1].long()
        exists = (page >= 0) & (page < page_count)
        return torch.where(exists, page * page_size + positions % page_size, -1)

    def skipping(self, skipped: Tensor) -> "Keys":
        """Paged keys without each sequence's first ones. A mask would still read those."""
        assert self.table is not None
        k, skipped = self.k, skipped.clamp(min=0)
        positions = skipped[:, None] + count_up(self.table.shape[1] * k.shape[1], k)
        table = self.slots(count_up(len(skipped), k)[:, None], positions)
        k, v = (x.flatten(0, 1)[:, None] for x in (k, self.v))
        return Keys(k, v, (self.counts() - skipped).clamp(min=0), table=table)

    def write(self, operation: str, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if self.k.dtype == E4M3 and (k.shape[-1] % 2 or v.shape[-1] % 2):
            raise Unsupported(f"{operation}: k or v has an odd head size, expected even for e4m3")
        for cache, rows in ((self.k, k), (self.v, v)):
            if cache.dtype == E4M3:  # Plain pages copy bits.
                cache, rows = cache.view(torch.bfloat16), rows.contiguous().view(torch.bfloat16)
            if cache.stride(2) == cache.shape[3] * cache.stride(3):
                Pages(cache.flatten(2)).write(slots, rows.flatten(-2))
                continue
            for head in range(cache.shape[2]):
                Pages(cache[:, :, head]).write(slots, rows[..., head, :])

    def values_then_keys(self) -> Tensor:
        """Each value followed by its key: in place if they lie so, as MLA caches do."""
        k, v = self.k, self.v
        adjacent = (
            not torch.compiler.is_compiling()
            and k.stride() == v.stride()
            and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
            and k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)
        )
        if adjacent:
            return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
        return torch.cat([v, k], -1)
