"""DeepGEMM's scores, then FlashInfer's unordered top-k."""

from functools import partial
from importlib import import_module

import torch

import sparsetile as st

from .timing import Call, Peer, normal, shuffled_table

HEADS, DIM, PICKS, PAGE = 64, 128, 2048, 64


def e4m3(*shape: int) -> torch.Tensor:
    return normal(*shape).to(torch.float8_e4m3fn)


def prefill(keys: int, shrink: int) -> Call:
    deep_gemm, flashinfer = import_module("deep_gemm"), import_module("flashinfer")
    queries, keys = 4096 // shrink, keys // shrink
    ends = torch.arange(keys - queries, keys, dtype=torch.int32) + 1
    score = partial(
        deep_gemm.fp8_mqa_logits,
        e4m3(queries, HEADS, DIM),
        (e4m3(keys, DIM), torch.ones(keys)),
        torch.randn(queries, HEADS),
        torch.zeros_like(ends),
        ends,
    )
    return lambda: flashinfer.top_k(score(), PICKS // shrink)


def decode(batch: int, keys: int, shrink: int) -> Call:
    deep_gemm, flashinfer = import_module("deep_gemm"), import_module("flashinfer")
    batch, keys = max(batch // shrink, 1), keys // shrink
    cache = torch.empty(batch * keys // PAGE, PAGE, 1, 132, dtype=torch.uint8)
    st.Pages(cache, "fp8_index").write(torch.arange(batch * keys), normal(batch * keys, DIM))
    lengths = torch.full((batch, 1), keys, dtype=torch.int32)
    score = partial(
        deep_gemm.fp8_paged_mqa_logits,
        e4m3(batch, 1, HEADS, DIM),
        cache,
        torch.randn(batch, HEADS),
        lengths,
        shuffled_table(batch, keys // PAGE),
        deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms()),
        keys,
    )
    return lambda: flashinfer.top_k(score(), PICKS // shrink)


_CASES: dict[str, Peer] = {
    "select-prefill": partial(prefill, 32768),
    "select-prefill-long": partial(prefill, 131072),
    "select-decode-b1": partial(decode, 1, 131072),
    "select-decode-b64": partial(decode, 64, 32768),
}
PEERS = {name: {"DeepGEMM + FlashInfer": peer} for name, peer in _CASES.items()}
