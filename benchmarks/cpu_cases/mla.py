"""Sparse MLA in prefill and decode, and dense MLA."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import sparsetile as st

from .contest import Contest, Form, Parts, chunks

HEAD_DIM, VALUE_DIM, PICKS, PAGE_SIZE = 576, 512, 2048, 64
SCALE = HEAD_DIM**-0.5
PAIR_FLOPS = 2 * (HEAD_DIM + VALUE_DIM)


@dataclass(frozen=True)
class Prefill:
    heads: int
    keys: int
    queries: int  # the last of a causal sequence
    common_variance: float = 0.0


def make_inputs(case: Prefill) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 `q` and `kv` that bfloat16 holds exactly, and each query's top visible keys."""
    torch.manual_seed(0)
    q = torch.randn(case.queries, case.heads, HEAD_DIM).bfloat16().float()
    kv = torch.randn(case.keys, HEAD_DIM).bfloat16().float()
    scores = math.sqrt(1 - case.common_variance) * torch.randn(case.queries, case.keys)
    scores += math.sqrt(case.common_variance) * torch.randn(case.keys)
    positions = torch.arange(case.keys - case.queries, case.keys)
    scores.masked_fill_(torch.arange(case.keys) > positions[:, None], -math.inf)
    top, indices = scores.topk(PICKS)
    return q, kv, indices.masked_fill(top == -math.inf, -1)


# Maps a chunk of queries, the keys that it can see, and its lists, to its output.
Formula = Callable[[Tensor, Tensor, Tensor], Tensor]


def gather(kv: Tensor, indices: Tensor) -> tuple[Tensor, Tensor | None]:
    """The picked rows, and which of them are present, unless all are."""
    rows = kv.index_select(0, indices.clamp(min=0).flatten()).view(*indices.shape, HEAD_DIM)
    return rows, None if indices.shape[1] < len(kv) else (indices >= 0)[:, None]


def dense_bias(kv: Tensor, indices: Tensor) -> Tensor:
    bias = torch.full((len(indices), len(kv) + 1), -math.inf)
    return bias.scatter_(1, indices + 1, 0.0)[:, 1:]


def gather_bmm(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows, present = gather(kv, indices)
    scores = torch.bmm(q * SCALE, rows.mT)
    if present is not None:
        scores.masked_fill_(~present, -math.inf)
    return torch.bmm(scores.softmax(-1), rows[..., :VALUE_DIM])


def gather_sdpa(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows, present = gather(kv, indices)
    mask = None if present is None else present[:, None]
    # The fused kernel needs values as wide as the keys.
    out = scaled_dot_product_attention(q[:, None], rows[:, None], rows[:, None], mask)
    return out[:, 0, :, :VALUE_DIM]


def masked_matmul(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    scores = ((q * SCALE) @ kv.T).add_(dense_bias(kv, indices)[:, None])
    return scores.softmax(-1) @ kv[:, :VALUE_DIM]


def masked_sdpa(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows = kv.expand(1, q.shape[1], -1, -1)
    out = scaled_dot_product_attention(q.transpose(0, 1)[None], rows, rows, dense_bias(kv, indices))
    return out[0, :, :, :VALUE_DIM].transpose(0, 1)


def in_chunks(
    formula: Formula, chunk: int, q: Tensor, kv: Tensor, indices: Tensor, causal: bool
) -> Parts:
    for part in chunks(len(q), chunk):
        visible = len(kv) - (len(q) - part.stop if causal else 0)
        yield part.stop / len(q), formula(q[part], kv[:visible], indices[part, :visible])


def forms(q: Tensor, kv: Tensor, indices: Tensor, *, causal: bool) -> dict[str, Form]:
    threads = torch.get_num_threads()
    few = sorted({1, threads, 2 * threads, 8 * threads})
    trials = [(formula, chunk) for formula in (gather_bmm, gather_sdpa) for chunk in few]
    if causal:
        dense = [(f, chunk) for f in (masked_matmul, masked_sdpa) for chunk in (64, 16, 256)]
        trials = dense + trials if len(kv) <= 2 * PICKS else trials + dense
    return {
        f"{f.__name__}, chunks of {chunk}": partial(in_chunks, f, chunk, q, kv, indices, causal)
        for f, chunk in trials
    }


def prefill(case: Prefill) -> Contest:
    q, kv, indices = make_inputs(case)

    def ours(q: Tensor, kv: Tensor) -> Tensor:
        return st.sparse_mla(q, kv, indices, causal=True)[0]

    return Contest(
        flops=int((indices >= 0).sum()) * case.heads * PAIR_FLOPS,
        ours={
            "bfloat16": partial(ours, q.bfloat16(), kv.bfloat16()),
            "float32": partial(ours, q, kv),
        },
        forms=forms(q, kv, indices, causal=True),
    )


def decode(queries: int, heads: int) -> Contest:
    """Random slots of FP8 pages. The pool holds at most 8 sequences of 32,768 tokens."""
    torch.manual_seed(0)
    slots = torch.arange(min(queries, 8) * 32768)
    shape = (len(slots) // PAGE_SIZE, st.Pages.page_bytes("fp8_v32", PAGE_SIZE))
    pages = st.Pages(torch.zeros(shape, dtype=torch.uint8), "fp8_v32", PAGE_SIZE)
    pages.write(slots, torch.randn(len(slots), HEAD_DIM).bfloat16())
    q = torch.randn(queries, heads, HEAD_DIM).bfloat16()
    indices = torch.randint(len(slots), (queries, PICKS))
    return Contest(
        flops=indices.numel() * heads * PAIR_FLOPS,
        ours={"fp8_v32": lambda: st.sparse_mla(q, pages, indices)[0]},
        forms=forms(q.float(), pages.read(slots).float(), indices, causal=False),
    )


def dense(sequences: int, heads: int, tokens: int = 4096) -> Contest:
    torch.manual_seed(0)
    table = torch.randperm(sequences * tokens // PAGE_SIZE).view(sequences, -1)
    data = torch.randn(table.numel(), PAGE_SIZE, HEAD_DIM).bfloat16()
    q = torch.randn(sequences, 1, heads, HEAD_DIM).bfloat16()
    lengths = torch.full((sequences,), tokens)
    slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)
    return Contest(
        flops=slots.numel() * heads * PAIR_FLOPS,
        ours={"bfloat16": lambda: st.dense_mla(q, st.Pages(data), table, lengths)[0][:, 0]},
        forms=forms(q[:, 0].float(), data.flatten(0, 1).float(), slots, causal=False),
    )


CASES: dict[str, Callable[[], Contest]] = {
    "prefill-main": partial(prefill, Prefill(16, 4096, 4096)),
    "prefill-h16": partial(prefill, Prefill(16, 32768, 1024)),
    "prefill-h16-shared": partial(prefill, Prefill(16, 32768, 1024, 0.9)),
    "prefill-h64": partial(prefill, Prefill(64, 32768, 256)),
    "prefill-h128": partial(prefill, Prefill(128, 32768, 128)),
    "prefill-h128-long": partial(prefill, Prefill(128, 131072, 128)),
    "decode-b1": partial(decode, 1, 128),
    "decode-b32": partial(decode, 32, 128),
    "decode-b128": partial(decode, 256, 128),
    "decode-h16-b8": partial(decode, 8, 16),
    "decode-h16-b128": partial(decode, 256, 16),
    "dense-mla-h16": partial(dense, 64, 16),
    "dense-mla-h128": partial(dense, 64, 128),
}
