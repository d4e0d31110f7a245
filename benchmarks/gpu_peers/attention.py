"""FlashAttention-3, and the cuDNN, FlashAttention-2 and FlexAttention that come with PyTorch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .timing import Call, Peer, normal, shuffled_table

BATCH, TOKENS, HEADS, KV_HEADS, DIM, PAGE, BLOCK = 2, 8192, 32, 8, 128, 16, 128
DOCUMENTS = [3000, 200, 1500, 77, 900, 2048, 467]

Rule = Callable[[Any, Any, Any, Any], Any]


def inputs(shrink: int) -> list[Tensor]:
    return [normal(BATCH, TOKENS // shrink, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def head_major(shrink: int) -> list[Tensor]:
    return [x.transpose(1, 2) for x in inputs(shrink)]


def document_ends(shrink: int) -> Tensor:
    return torch.tensor(DOCUMENTS * BATCH).cumsum(0) // shrink


def flash3(shrink: int, **options: Any) -> Call:
    attend = import_module("flash_attn_interface").flash_attn_func
    return partial(attend, *inputs(shrink), **options)


def flash3_documents(shrink: int) -> Call:
    attend = import_module("flash_attn_interface").flash_attn_varlen_func
    starts = torch.nn.functional.pad(document_ends(shrink), (1, 0)).int()
    longest = int(starts.diff().max())
    flat = [x.flatten(0, 1) for x in inputs(shrink)]
    return partial(attend, *flat, starts, starts, longest, longest, causal=True)


def flash3_pages(batch: int, queries: int, length: int, shrink: int) -> Call:
    attend = import_module("flash_attn_interface").flash_attn_with_kvcache
    batch, queries, length = (max(size // shrink, 1) for size in (batch, queries, length))
    return partial(
        attend,
        normal(batch, queries, HEADS, DIM),
        *(normal(batch * length // PAGE, PAGE, KV_HEADS, DIM) for _ in "kv"),
        cache_seqlens=torch.full((batch,), length, dtype=torch.int32),
        page_table=shuffled_table(batch, length // PAGE),
        causal=True,
    )


def built_in(backend: SDPBackend, causal: bool, shrink: int) -> Call:
    tensors = head_major(shrink)

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)

    return call


def rule(pattern: str, shrink: int) -> Rule:
    ids = torch.bucketize(torch.arange(TOKENS // shrink), document_ends(shrink), right=True)
    rules: dict[str, Rule] = {
        "causal": lambda b, h, q, kv: q >= kv,
        "window": lambda b, h, q, kv: (q >= kv) & (q - kv < 1024 // shrink),
        "document": lambda b, h, q, kv: (q >= kv) & (ids[q] == ids[kv]),
        "prefix": lambda b, h, q, kv: (q >= kv) | (kv < 2048 // shrink),
    }
    return rules[pattern]


def mask_builder(pattern: str, shrink: int) -> Callable[[], BlockMask]:
    tokens, device = TOKENS // shrink, torch.get_default_device()
    build = torch.compile(create_block_mask)
    return partial(build, rule(pattern, shrink), None, None, tokens, tokens, device)


def random_blocks(shrink: int) -> BlockMask:
    side = TOKENS // shrink // BLOCK
    full = (torch.rand(1, HEADS, side, side) < 0.1) | torch.eye(side, dtype=torch.bool)
    counts, columns = full.sum(-1).int(), full.int().argsort(dim=-1, descending=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), columns.clone(), counts, columns)


def flex(pattern: str, shrink: int) -> Call:
    mask = random_blocks(shrink) if pattern == "random" else mask_builder(pattern, shrink)()
    attend = torch.compile(flex_attention)
    return partial(attend, *head_major(shrink), block_mask=mask, enable_gqa=True)


def built_ins(causal: bool) -> dict[str, Peer]:
    return {
        "cuDNN": partial(built_in, SDPBackend.CUDNN_ATTENTION, causal),
        "FlashAttention-2": partial(built_in, SDPBackend.FLASH_ATTENTION, causal),
    }


FLASH3, FLEX = "FlashAttention-3", "FlexAttention"
PEERS: dict[str, dict[str, Peer]] = {
    "attn-full": {FLASH3: flash3, **built_ins(False)},
    "attn-causal": {
        FLASH3: partial(flash3, causal=True),
        FLEX: partial(flex, "causal"),
        **built_ins(True),
    },
    "attn-window": {
        FLASH3: partial(flash3, causal=True, window_size=(1023, 0)),
        FLEX: partial(flex, "window"),
    },
    "attn-document": {FLASH3: flash3_documents, FLEX: partial(flex, "document")},
    "attn-prefix": {FLEX: partial(flex, "prefix")},
    "attn-random": {FLEX: partial(flex, "random")},
    "mask-build": {FLEX: partial(mask_builder, "document")},
    "paged-decode": {FLASH3: partial(flash3_pages, 64, 1, 4096)},
    "paged-draft": {FLASH3: partial(flash3_pages, 64, 4, 4096)},
    "paged-long": {FLASH3: partial(flash3_pages, 1, 1, 32768)},
    "paged-prefill": {FLASH3: partial(flash3_pages, 4, 2048, 8192)},
}
