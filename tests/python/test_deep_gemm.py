"""DeepGEMM's signatures, layouts and conventions."""

import inspect

import pytest
import torch

import sparsetile as st
from paging import E4M3, assert_scores_accurate, by_sequence, make_pages, random, shuffled_table
from sparsetile.compat import deep_gemm
from support import assert_same_bits

FLAT = "weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0"
PAGED = "weights context_lens block_table schedule_meta max_context_len clean_logits=False"
SIGNATURES = {
    "fp8_mqa_logits": f"q kv {FLAT}",
    "fp8_fp4_mqa_logits": f"q kv {FLAT} logits_dtype=torch.float32",
    "fp8_paged_mqa_logits": f"q kv_cache {PAGED} indices=None",
    "fp8_fp4_paged_mqa_logits": f"q kv_cache {PAGED} logits_dtype=torch.float32 indices=None",
    "get_paged_mqa_logits_metadata": "context_lens block_kv num_sms indices=None",
    "get_num_sms": "",
}


@pytest.mark.parametrize("name", deep_gemm.__all__)
def test_the_signatures(name):
    parameters = inspect.signature(getattr(deep_gemm, name)).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


def flat_arguments(device):
    kv = random(device, 150, 128, dtype=E4M3, seed=1), random(device, 150, seed=3).float().abs()
    starts, ends = torch.tensor([[0, 10, 140], [40, 60, 150]], dtype=torch.int32, device=device)
    weights = random(device, 3, 64, dtype=torch.float32, seed=2)
    return random(device, 3, 64, 128, dtype=E4M3), kv, weights, starts, ends


def assert_rows_aligned(logits):
    assert logits.stride(1) == 1
    assert logits.stride(0) * logits.element_size() % 1024 == 0


@pytest.mark.parametrize("clean", [True, False])
def test_flat_logits(device, clean):
    q, (k, scales), *rest = flat_arguments(device)
    for given in (scales, scales[:, None]):
        logits = deep_gemm.fp8_mqa_logits(q, (k, given), *rest, clean_logits=clean)
        assert_scores_accurate(logits, q, k.double() * scales[:, None], *rest, clean)
        assert_rows_aligned(logits)


def test_short_rows_begin_at_their_windows(device):
    q, *rest = flat_arguments(device)
    whole = deep_gemm.fp8_mqa_logits(q, *rest)
    short = deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, False, 50, torch.bfloat16)
    assert short.shape == (3, 50)
    assert_rows_aligned(short)
    for row, (start, end) in enumerate(zip(*rest[-2:], strict=True)):
        assert_same_bits([short[row, : end - start]], [whole[row, start:end].bfloat16()])


def paged_arguments(device):
    """All before `max_context_len`, and each sequence's keys."""
    pages, values = make_pages(device, "fp8_index", page_size=64)
    table, q = shuffled_table(device, 2, 3), random(device, 2, 2, 64, 128, dtype=E4M3)
    weights = random(device, 4, 64, dtype=torch.float32, seed=2)
    lengths = torch.tensor([[99, 100], [6, 7]], dtype=torch.int32, device=device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    return (q, pages.data, weights, lengths, table, schedule), by_sequence(values, table, 64)


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("columns", [100, 192, 256, 1000])
def test_paged_logits(device, columns, clean):
    (q, cache, weights, lengths, *rest), keys = paged_arguments(device)
    keys = torch.nn.functional.pad(keys, (0, 0, 0, columns - 192))
    for logits in (
        deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, *rest, columns, clean
        ),
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths[:, -1], *rest, columns, clean),
    ):
        assert logits.shape == (4, columns)
        assert_rows_aligned(logits)
        by_batch = logits.unflatten(0, (2, 2))
        assert_scores_accurate(by_batch, q, keys, weights.view(2, 2, 64), None, lengths, clean)


def test_the_schedule_fits_an_engines_buffer(device):
    schedule = paged_arguments(device)[0][-1]
    assert (schedule.dtype, schedule.device.type) == (torch.int32, device)
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2)


def test_both_trace(device):
    flat, paged = flat_arguments(device), paged_arguments(device)[0]

    def calls():
        return deep_gemm.fp8_mqa_logits(*flat), deep_gemm.fp8_paged_mqa_logits(*paged, 300, True)

    assert_same_bits(torch.compile(calls, fullgraph=True, backend="aot_eager")(), calls())


def test_what_cannot_be_honoured():
    q, *flat = flat_arguments("cpu")
    with pytest.raises(st.Unsupported, match="FP4"):
        deep_gemm.fp8_fp4_mqa_logits((q.view(torch.int8), torch.zeros(3, 64).int()), *flat)
    with pytest.raises(st.InvalidArgument, match="q is of type Tensor, expected a"):
        deep_gemm.fp8_fp4_mqa_logits(q, *flat)
    with pytest.raises(st.InvalidArgument, match="max_seqlen_k is 50, expected 0"):
        deep_gemm.fp8_mqa_logits(q, *flat, max_seqlen_k=50)

    q, cache, weights, *paged = paged_arguments("cpu")[0]
    with pytest.raises(st.Unsupported, match="head size 64"):
        deep_gemm.fp8_paged_mqa_logits(q[..., :64], cache, weights, *paged, 192)
    with pytest.raises(st.InvalidArgument, match="weights has shape"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights[:3], *paged, 192)
    with pytest.raises(st.InvalidArgument, match="max_context_len is -1"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights, *paged, -1)
