"""FlashMLA. Its sparse kernels take no fewer than 64 heads, and the padding is not charged."""

from functools import partial
from importlib import import_module

import torch

import sparsetile as st

from .timing import Call, Peer, normal, shuffled_table

DIM, VALUE_DIM, PICKS, PAGE, LEAST_HEADS = 576, 512, 2048, 64, 64


def prefill(heads: int, keys: int, common: float, shrink: int) -> Call:
    flash_mla = import_module("flash_mla")
    queries, keys, picks = 4096 // shrink, keys // shrink, PICKS // shrink
    scores = common**0.5 * torch.randn(keys) + (1 - common) ** 0.5 * torch.randn(queries, keys)
    visible = torch.arange(keys - queries, keys) + 1
    best = scores.masked_fill_(torch.arange(keys) >= visible[:, None], -torch.inf).topk(picks)
    return partial(
        flash_mla.flash_mla_sparse_fwd,
        normal(queries, max(heads, LEAST_HEADS), DIM),
        normal(keys, 1, DIM),
        best.indices.masked_fill(best.values.isinf(), -1).int()[:, None],
        DIM**-0.5,
        topk_length=visible.clamp(max=picks).int(),
    )


def decode(batch: int, steps: int, heads: int, shrink: int) -> Call:
    flash_mla = import_module("flash_mla")
    batch, tokens = max(batch // shrink, 1), 32768 // shrink
    sequence = torch.empty(tokens // PAGE, PAGE, 1, 656, dtype=torch.uint8)
    st.Pages(sequence, "fp8_v32").write(torch.arange(tokens), normal(tokens, DIM))
    positions = torch.rand(batch, steps * tokens).view(batch, steps, -1).topk(PICKS // shrink)[1]
    pages = shuffled_table(batch, tokens // PAGE).gather(1, positions.flatten(1) // PAGE)
    return partial(
        flash_mla.flash_mla_with_kvcache,
        normal(batch, steps, max(heads, LEAST_HEADS), DIM),
        sequence.repeat(batch, 1, 1, 1).view(torch.float8_e4m3fn),
        None,
        None,
        VALUE_DIM,
        *flash_mla.get_mla_metadata(),
        is_fp8_kvcache=True,
        indices=(pages.view_as(positions) * PAGE + positions % PAGE).int(),
    )


def dense(heads: int, shrink: int) -> Call:
    flash_mla = import_module("flash_mla")
    batch, tokens = 128 // shrink, 4096 // shrink
    return partial(
        flash_mla.flash_mla_with_kvcache,
        normal(batch, 1, heads, DIM),
        normal(batch * tokens // PAGE, PAGE, 1, DIM),
        shuffled_table(batch, tokens // PAGE),
        torch.full((batch,), tokens, dtype=torch.int32),
        VALUE_DIM,
        *flash_mla.get_mla_metadata(),
    )


_CASES: dict[str, Peer] = {
    "prefill-main": partial(prefill, 16, 4096, 0),
    "prefill-h16": partial(prefill, 16, 32768, 0),
    "prefill-h16-shared": partial(prefill, 16, 32768, 0.9),
    "prefill-h64": partial(prefill, 64, 32768, 0),
    "prefill-h128": partial(prefill, 128, 32768, 0),
    "prefill-h128-long": partial(prefill, 128, 131072, 0),
    "decode-b1": partial(decode, 1, 1, 128),
    "decode-b32": partial(decode, 32, 1, 128),
    "decode-b128": partial(decode, 128, 2, 128),
    "decode-h16-b8": partial(decode, 8, 1, 16),
    "decode-h16-b128": partial(decode, 128, 2, 16),
    "dense-mla-h16": partial(dense, 16),
    "dense-mla-h128": partial(dense, 128),
}
PEERS = {name: {"FlashMLA": peer} for name, peer in _CASES.items()}
