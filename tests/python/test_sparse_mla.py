"""Every option reaches the library, and means what the reference says."""

from concurrent.futures import ThreadPoolExecutor
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as draw

import sparsetile as st
from reference import assert_accurate, assert_logs_close, pick_counts
from support import assert_same_bits, make_case


@given(data=draw.data(), seed=draw.integers(0, 2**16))
def test_matches_float64_with_any_options(device, data, seed):
    def choose(*values):
        return data.draw(draw.sampled_from(values))

    halves = (torch.bfloat16, torch.float16)
    dtype = choose(*halves, torch.float32) if device == "cpu" else choose(*halves)
    batch, groups, integer = choose(None, 1, 3), choose(1, 2), choose(torch.int32, torch.int64)
    case = make_case(
        device,
        dtype,
        batch=batch,
        queries=choose(1, 7),
        heads=groups * choose(4, 16),
        groups=groups,
        head_dim=choose(576, 512),
        seed=seed,
    )
    case["indices"] = case["indices"].to(integer)
    if groups == 1 and choose(False, True):
        case["kv"], case["indices"] = case["kv"].squeeze(-2), case["indices"].squeeze(-2)
    torch.manual_seed(seed)
    rows, heads = case["q"].shape[:-2], case["q"].shape[-2]
    offsets = torch.randint(-3, 200, (batch or 1,), dtype=integer).to(device)
    case |= {
        "scale": choose(None, 0.1),
        "lengths": choose(None, torch.randint(-2, 45, rows, dtype=integer).to(device)),
        "sink": choose(None, (3 * torch.randn(heads)).to(device)),
        "causal": choose(False, True),
        "batch_invariant": choose(False, True),
        "q_offset": choose(None, 30, offsets),
    }
    if case["q_offset"] is not None:
        case["kv_stride"] = choose(1, 4)
    assert_accurate(st.sparse_mla(**case), case)


def test_matches_pytorch_attention(device):
    case = make_case(device, torch.float16, batch=2)
    case["indices"][..., 0] = 0  # No row is empty.
    bias = pick_counts(case["indices"], 96, None, False, None, 1).log().transpose(1, 2)
    q, kv = (case[name].float().transpose(1, 2) for name in ("q", "kv"))
    kv = kv.expand(-1, 16, -1, -1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(q, kv, kv[..., :512], bias)
    out, _ = st.sparse_mla(**case)
    bound = 2 * torch.finfo(torch.float16).eps * expected.abs().max().item()
    torch.testing.assert_close(out.float(), expected.transpose(1, 2), rtol=0, atol=bound)


def test_any_sizes_on_the_cpu():
    case = make_case(dtype=torch.float32, heads=3, head_dim=37) | {"value_dim": 21}
    assert_accurate(st.sparse_mla(**case), case)


def test_a_row_without_keys(device):
    case = make_case(device)
    case["indices"][2] = -1
    out, lse = st.sparse_mla(**case)
    assert (out[2] == 0).all()
    assert (lse[2] == -inf).all()


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"batch": 0}])
def test_empty_batches(device, sizes):
    case = make_case(device, **sizes)
    out, lse = st.sparse_mla(**case)
    assert out.shape == (*case["q"].shape[:-1], 512)
    assert lse.shape == case["q"].shape[:-1]
    assert st.merge_states([(out, lse)] * 2)[0].shape == out.shape


def test_out_is_filled_and_returned(device):
    case = make_case(device)
    padded = torch.full((5, 24, 512), 7, dtype=torch.bfloat16, device=device)
    out = padded[:, :16]
    result = st.sparse_mla(**case, out=out)
    assert result[0] is out
    assert_accurate(result, case)
    assert (padded[:, 16:] == 7).all()


def test_q_with_a_strided_last_dimension(device):
    case = make_case(device)
    case["q"] = case["q"].mT.contiguous().mT
    assert_accurate(st.sparse_mla(**case), case)


def test_numpy_scalars_as_options():
    case = make_case()
    plain = {"scale": 0.125, "value_dim": 64, "causal": True, "q_offset": 90, "kv_stride": 2}
    scalars = (np.float32(0.125), np.int32(64), np.True_, np.int64(90), np.uint8(2))
    result = st.sparse_mla(**case, **dict(zip(plain, scalars, strict=True)))
    assert_accurate(result, case | plain)


def test_calls_from_several_threads(device):
    cases = [make_case(device, queries=3 + seed, seed=seed) for seed in range(4)]
    expected = [st.sparse_mla(**case) for case in cases]

    def repeat(case):
        if device == "cpu":
            return [st.sparse_mla(**case) for _ in range(10)]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = [st.sparse_mla(**case) for _ in range(10)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(cases)) as pool:
        for results, alone in zip(pool.map(repeat, cases), expected, strict=True):
            for result in results:
                assert_same_bits(result, alone)


def test_merge_weighs_by_the_denominators(device):
    def state(value, denominator):
        out = torch.full((3, 512), value, dtype=torch.bfloat16, device=device)
        return out, torch.full((3,), denominator, device=device).log()

    out, lse = st.merge_states([state(0.0, 2.0), state(10.0, 8.0)])
    assert (out == 8).all()
    assert_logs_close(lse, state(0.0, 10.0)[1])


def test_merged_parts_give_the_whole():
    case = make_case(dtype=torch.float32)
    sink = torch.linspace(-2, 4, 16)
    parts = (
        st.sparse_mla(case["q"], case["kv"], picks, sink=sink if position == 0 else None)
        for position, picks in enumerate(case["indices"].chunk(3, dim=-1))
    )
    assert_accurate(st.merge_states(parts), case | {"sink": sink})


def test_merge_into_one_of_the_parts(device):
    parts = [st.sparse_mla(**make_case(device, seed=seed)) for seed in range(3)]
    expected = st.merge_states(parts)
    result = st.merge_states(parts, out=parts[1][0])
    assert result[0] is parts[1][0]
    assert_same_bits(result, expected)
