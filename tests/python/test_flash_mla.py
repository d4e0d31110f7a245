"""FlashMLA's signature and conventions."""

import inspect
from math import inf

import pytest
import torch

import sparsetile as st
from paging import E4M3, by_sequence, make_pages, random, random_integers, shuffled_table
from reference import as_sparse, assert_logs_close, assert_out_accurate, attention
from sparsetile.compat.flash_mla import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from support import make_case


def test_the_signature():
    parameters = inspect.signature(flash_mla_sparse_fwd).parameters
    names = ["q", "kv", "indices", "sm_scale", "d_v", "attn_sink", "topk_length", "out"]
    assert list(parameters) == names
    assert [parameters[name].default for name in names[4:]] == [512, None, None, None]


def test_statistics_are_natural_logarithms_without_the_sink(device):
    case = make_case(device, heads=64)
    case["indices"][1] = -1
    lengths = torch.tensor([40, 40, 0, 7, 1], dtype=torch.int32, device=device)
    sink = torch.linspace(-3, 6, 64, device=device)
    sink[:2] = torch.tensor([-inf, inf])
    out, max_logits, lse = flash_mla_sparse_fwd(*case.values(), 0.07, 512, sink, lengths)

    case |= {"scale": 0.07, "lengths": lengths}
    assert_out_accurate(out, case | {"sink": sink})
    _, plain_lse, largest = attention(**case)
    assert_logs_close(max_logits, largest)
    assert_logs_close(lse, plain_lse.masked_fill(plain_lse == -inf, inf))
    assert (lse[1:3] == inf).all()
    assert (max_logits[1:3] == -inf).all()
    assert not out[1:3].any()
    assert not out[:, 1].any()


def test_out_as_engines_pass_it(device):
    case = make_case(device, head_dim=512)
    output = torch.zeros(9, 16, 512, dtype=torch.bfloat16, device=device)
    chunk = output[2:7]
    assert flash_mla_sparse_fwd(**case, sm_scale=0.05, out=chunk)[0] is chunk
    assert_out_accurate(output[2:7], case | {"scale": 0.05})


def test_the_decode_signature():
    parameters = inspect.signature(flash_mla_with_kvcache).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None "
        "softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None "
        "extra_k_cache=None extra_indices_in_kvcache=None topk_length=None extra_topk_length=None "
        "out=None descale_q=None descale_k=None"
    )
    assert get_mla_metadata(torch.ones(2), 16, 1, topk=64) == (FlashMLASchedMeta(), None)


def assert_decode_accurate(result, case, sink=None):
    out, lse = result
    assert_out_accurate(out, case | {"sink": sink})
    expected = attention(**case)[1].transpose(1, 2)
    assert (expected == -inf).any()
    assert_logs_close(lse, expected.masked_fill(expected == -inf, inf))


@pytest.mark.parametrize("causal", [True, False])
def test_dense_decode(device, causal):
    pages, values = make_pages(device, "plain", page_size=64)
    table, q = shuffled_table(device, 3, 2), random(device, 3, 2, 16, 576, seed=1)
    lengths = torch.tensor([100, 1, 0], dtype=torch.int32, device=device)
    options = {"causal": True} if causal else {}
    result = flash_mla_with_kvcache(
        q, pages.data, table, lengths, 512, *get_mla_metadata(), **options
    )
    assert_decode_accurate(result, as_sparse(q, by_sequence(values, table, 64), lengths, causal))


def test_sparse_decode_ignores_the_table(device):
    pages, values = make_pages(device, "fp8_v32", page_size=64)
    q, indices = random(device, 2, 3, 16, 576, seed=1), random_integers(device, -1, 384, 2, 3, 40)
    indices[1, 2] = -1
    unused = indices.new_zeros(2, 0), indices.new_zeros(2)
    result = flash_mla_with_kvcache(
        q, pages.data.view(E4M3), *unused, 512, *get_mla_metadata(), 0.07, False, True, indices
    )
    case = {"q": q, "kv": values.expand(2, -1, -1), "indices": indices, "scale": 0.07}
    assert_decode_accurate(result, case)


def test_decode_over_two_caches_as_vllm_calls_it(device):
    window, window_values = make_pages(device, "fp8_v4", count=2, page_size=64)
    compressed, values = make_pages(device, "fp8_v4", count=8, page_size=2, seed=2)
    padded = compressed.data.new_zeros(8, 1728)[:, : 2 * 584].view(8, 2, 1, 584)
    q, sink = random(device, 3, 2, 16, 512, seed=1), random(device, 16, dtype=torch.float32)
    near, far = random_integers(device, 0, 128, 3, 2, 9), random_integers(device, 0, 16, 3, 2, 9)
    lengths = torch.tensor([[9, 0, 4], [2, 0, 9]], dtype=torch.int32, device=device)
    out = torch.empty_like(q)
    result = flash_mla_with_kvcache(
        q=q,
        k_cache=window.data,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=FlashMLASchedMeta(),
        is_fp8_kvcache=True,
        indices=near,
        topk_length=lengths[0],
        attn_sink=sink,
        extra_k_cache=padded.copy_(compressed.data),
        extra_indices_in_kvcache=far,
        extra_topk_length=lengths[1],
        out=out,
    )
    assert result[0] is out
    kept = torch.arange(9, device=device) < lengths[..., None, None]
    indices = torch.cat([near.where(kept[0], -1), (far + 128).where(kept[1], -1)], -1)
    kv = torch.cat([window_values, values]).expand(3, -1, -1)
    assert_decode_accurate(result, {"q": q, "kv": kv, "indices": indices}, sink)


CACHE = make_pages("cpu", "fp8_v32")[0].data
INDICES = random_integers("cpu", 0, 96, 2, 1, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"descale_k": torch.ones(1)}, st.Unsupported, "descale_k"),
        ({"k_cache": CACHE[..., :576].view(E4M3)}, st.Unsupported, "576 bytes a token"),
        ({"k_cache": CACHE.expand(-1, -1, 2, -1)}, st.Unsupported, "2 key heads"),
        ({"k_cache": CACHE[:, :, 0]}, st.InvalidArgument, "k_cache has shape"),
        ({"q": None}, st.InvalidArgument, "q is of type NoneType"),
        ({"causal": True}, st.InvalidArgument, "causal is set"),
        ({"is_fp8_kvcache": False}, st.InvalidArgument, "kv is uint8"),
        ({"indices": None}, st.InvalidArgument, "block_table is missing"),
        ({"indices": None, "topk_length": INDICES}, st.InvalidArgument, "indices is missing"),
        ({"extra_k_cache": CACHE}, st.InvalidArgument, "extra.indices is missing"),
        ({"extra_indices_in_kvcache": INDICES}, st.InvalidArgument, "extra_k_cache is missing"),
    ],
)
def test_invalid_decode_arguments(change, error, message):
    arguments = dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
    arguments |= {"q": random("cpu", 2, 1, 16, 576), "k_cache": CACHE, "indices": INDICES}
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(**arguments | {"head_dim_v": 512, "is_fp8_kvcache": True} | change)
