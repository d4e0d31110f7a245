"""Attention under block masks, and steps of a decoder. PyTorch gets head-major tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import sparsetile as st

from .contest import Contest, Form, Parts, chunks

TOKENS, KV_HEADS, GROUP, HEAD_DIM, BLOCK = 8192, 2, 4, 128, 128
HEADS = KV_HEADS * GROUP
PAIR_FLOPS = 4 * HEAD_DIM
DOCUMENTS = [3000, 200, 1500, 77, 900, 2048, 467]

Rule = Callable[[Any, Any, Any, Any], Any]
sdpa = partial(scaled_dot_product_attention, enable_gqa=True)


class Inputs:
    """`[1, heads, tokens, D]` each, in float32 that bfloat16 holds exactly."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.q, self.k, self.v = (
            torch.randn(1, heads, TOKENS, HEAD_DIM).bfloat16().float()
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )

    def contest(self, pairs: int, mask: st.BlockMask | None, forms: dict[str, Form]) -> Contest:
        def ours(dtype: torch.dtype) -> Callable[[], Tensor]:
            q, k, v = (x.transpose(1, 2).contiguous().to(dtype) for x in (self.q, self.k, self.v))
            return lambda: st.attention(q, k, v, mask=mask)[0][0]

        return Contest(
            flops=pairs * PAIR_FLOPS,
            ours={"bfloat16": ours(torch.bfloat16), "float32": ours(torch.float32)},
            forms=forms,
        )

    def pieces(self, pieces: list[tuple[slice, slice, dict[str, Any]]]) -> Parts:
        """Each piece is a run of queries, a run of keys, and the options of that call."""
        work = [(rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys, _ in pieces]
        for i, (rows, keys, options) in enumerate(pieces):
            out = sdpa(self.q[:, :, rows], self.k[:, :, keys], self.v[:, :, keys], **options)
            yield sum(work[: i + 1]) / sum(work), out[0].transpose(0, 1)

    def documents(self, lengths: list[int], *, causal: bool) -> Form:
        runs = [slice(sum(lengths[:i]), sum(lengths[: i + 1])) for i in range(len(lengths))]
        return partial(self.pieces, [(run, run, {"is_causal": causal}) for run in runs])

    def chunked(self, allowed: Tensor, size: int) -> Form:
        """Each chunk of queries takes the run of keys that it sees, and a mask if it needs one."""
        pieces = []
        for rows in chunks(TOKENS, size):
            seen = allowed[rows].any(0).nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1)
            part = allowed[rows, keys]
            bias = None if part.all() else torch.where(part, 0.0, -math.inf)
            pieces.append((rows, keys, {"attn_mask": bias}))
        return partial(self.pieces, pieces)

    def gathered(self, columns: Tensor) -> Parts:
        """`columns [rows, heads, n]` are the blocks that each row of blocks visits."""
        blocks = columns + torch.arange(HEADS)[:, None] // GROUP * len(columns)
        for row, rows in enumerate(chunks(TOKENS, BLOCK)):
            k, v = (
                x.view(-1, BLOCK, HEAD_DIM)
                .index_select(0, blocks[row].flatten())
                .view(1, HEADS, -1, HEAD_DIM)
                for x in (self.k, self.v)
            )
            yield rows.stop / TOKENS, sdpa(self.q[:, :, rows], k, v)[0].transpose(0, 1)

    def flex(self, rule: Rule, heads: int | None) -> dict[str, Form]:
        if torch.get_num_threads() > 1:
            return {}  # PyTorch 2.11's threaded kernel corrupts the heap on the document mask.
        mask = create_block_mask(rule, None, heads, TOKENS, TOKENS, device="cpu")
        compiled = torch.compile(flex_attention, dynamic=False)

        def form() -> Parts:
            out = compiled(self.q, self.k, self.v, block_mask=mask, enable_gqa=True)
            yield 1.0, out[0].transpose(0, 1)

        next(form())  # compiles
        return {"FlexAttention": form}


def full() -> Contest:
    inputs = Inputs()
    forms = {"sdpa": inputs.documents([TOKENS], causal=False)}
    return inputs.contest(HEADS * TOKENS**2, None, forms)


def masked(rule: Rule, causal_documents: list[int] | None = None) -> Contest:
    inputs = Inputs()
    positions = torch.arange(TOKENS)
    allowed = rule(0, 0, positions[:, None], positions)
    forms = {}
    if causal_documents:
        forms["causal sdpa"] = inputs.documents(causal_documents, causal=True)
    for size in (256, 64, 128, 1024):
        forms[f"masked sdpa, chunks of {size}"] = inputs.chunked(allowed, size)
    forms |= inputs.flex(rule, None)
    mask = st.block_mask(rule, None, None, TOKENS, TOKENS, like=inputs.q)
    return inputs.contest(HEADS * int(allowed.sum()), mask, forms)


def document() -> Contest:
    ids = torch.repeat_interleave(torch.tensor(DOCUMENTS))
    return masked(lambda _b, _h, q, kv: (ids[q] == ids[kv]) & (q >= kv), DOCUMENTS)


def random_blocks() -> Contest:
    """The diagonal and a tenth of the other blocks: the same number in each row."""
    inputs = Inputs()
    side = TOKENS // BLOCK
    columns = (torch.rand(HEADS, side, side) + torch.eye(side)).topk(1 + side // 10).indices
    blocks = torch.zeros(HEADS, side, side, dtype=torch.bool).scatter_(2, columns, True)
    forms = {
        "gather, then sdpa": partial(inputs.gathered, columns.transpose(0, 1)),
        **inputs.flex(lambda _b, h, q, kv: blocks[h, q // BLOCK, kv // BLOCK], HEADS),
    }
    mask = st.BlockMask.from_blocks(blocks[None], TOKENS, TOKENS, block=BLOCK)
    return inputs.contest(columns.numel() * BLOCK**2, mask, forms)


def decode(batch: int = 16, keys: int = 4096, kv_heads: int = 8) -> Contest:
    """Here both sides get head-major keys and values."""
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(batch, kv_heads, rows, HEAD_DIM).bfloat16().float()
        for rows in (GROUP, keys, keys)
    )

    def ours(dtype: torch.dtype) -> Callable[[], Tensor]:
        views = q.to(dtype).flatten(1, 2)[:, None], *(x.to(dtype).transpose(1, 2) for x in (k, v))
        return lambda: st.attention(*views)[0].view(q.shape)

    def fused() -> Parts:
        yield 1.0, sdpa(q, k, v)

    def matmul() -> Parts:
        yield 1.0, (q * HEAD_DIM**-0.5 @ k.mT).softmax(-1) @ v

    return Contest(
        flops=batch * kv_heads * GROUP * keys * PAIR_FLOPS,
        ours={"bfloat16": ours(torch.bfloat16), "float32": ours(torch.float32)},
        forms={"sdpa, a group as queries": fused, "matmul, a group as queries": matmul},
    )


def paged(batch: int, queries: int, keys: int, kv_heads: int = 8, page_size: int = 16) -> Contest:
    """A causal step over shuffled pages: token-major for us, head-major for PyTorch."""
    torch.manual_seed(0)
    pages = batch * keys // page_size
    q = torch.randn(batch, queries, kv_heads * GROUP, HEAD_DIM).bfloat16().float()
    k, v = (torch.randn(pages, page_size, kv_heads, HEAD_DIM).bfloat16().float() for _ in "kv")
    table = torch.randperm(pages).view(batch, -1)
    options = {"block_table": table, "kv_lengths": torch.full((batch,), keys), "causal": True}

    def ours(dtype: torch.dtype) -> Callable[[], Tensor]:
        arrays = [x.to(dtype) for x in (q, k, v)]
        return lambda: st.attention(*arrays, **options)[0].flatten(0, 1)

    pools = [x.permute(2, 0, 1, 3).contiguous() for x in (k, v)]
    gathered = torch.empty(2, 1, kv_heads, keys, HEAD_DIM)
    # A group's heads count as queries, which spares PyTorch repeating the keys.
    grouped = q.unflatten(2, (kv_heads, GROUP)).transpose(1, 2).flatten(2, 3)
    position = torch.arange(keys - queries, keys).repeat_interleave(GROUP)
    bias = torch.where(position[:, None] >= torch.arange(keys), 0.0, -math.inf)

    def matmul(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None) -> Tensor:
        logits = q * HEAD_DIM**-0.5 @ k.mT
        return (logits if attn_mask is None else logits.add_(attn_mask)).softmax(-1) @ v

    def form(attend: Callable[..., Tensor], heads: int, size: int) -> Parts:
        """Gathers `heads` heads of a sequence at a time, for chunks of `size` queries."""
        for b in range(batch):
            out = torch.empty(queries, kv_heads, GROUP, HEAD_DIM)
            for some in chunks(kv_heads, heads):
                for pool, to in zip(pools, gathered, strict=True):
                    for head in range(heads):
                        target = to[0, head].view(-1, page_size, HEAD_DIM)
                        torch.index_select(pool[some.start + head], 0, table[b], out=target)
                for run in chunks(queries, size):
                    rows, seen = (
                        slice(run.start * GROUP, run.stop * GROUP),
                        keys - queries + run.stop,
                    )
                    mask = bias[rows, :seen] if queries > 1 else None
                    part = attend(
                        grouped[b, None, some, rows], *gathered[:, :, :heads, :seen], mask
                    )
                    out[run, some] = part[0].unflatten(1, (-1, GROUP)).transpose(0, 1)
            yield (b + 1) / batch, out.flatten(1, 2)

    forms: dict[str, Form] = {
        f"gather {heads} of {kv_heads} heads, then {name}": partial(form, attend, heads, 256)
        for heads in (1, kv_heads)
        for name, attend in (("sdpa", sdpa), ("matmul", matmul))
    }
    pairs = queries * (keys - queries) + queries * (queries + 1) // 2
    return Contest(
        flops=batch * kv_heads * GROUP * pairs * PAIR_FLOPS,
        ours={"bfloat16": ours(torch.bfloat16), "float32": ours(torch.float32)},
        forms=forms,
    )


CASES: dict[str, Callable[[], Contest]] = {
    "attn-full": full,
    "attn-causal": partial(masked, lambda _b, _h, q, kv: q >= kv, [TOKENS]),
    "attn-window": partial(masked, lambda _b, _h, q, kv: (q >= kv) & (q - kv < 1024)),
    "attn-document": document,
    "attn-prefix": partial(masked, lambda _b, _h, q, kv: (q >= kv) | (kv < 2048)),
    "attn-random": random_blocks,
    "attn-decode": decode,
    "paged-decode": partial(paged, 8, 1, 4096),
    "paged-draft": partial(paged, 8, 4, 4096),
    "paged-long": partial(paged, 1, 1, 32768),
    "paged-prefill": partial(paged, 1, 1024, 4096, kv_heads=KV_HEADS),
}
