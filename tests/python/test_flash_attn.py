"""The drop-in for FlashAttention-3."""

from itertools import pairwise
from math import nan

import pytest
import torch

import sparsetile as st
from sequence_reference import E4M3, assert_sequence, distances, in_pages, normal
from sparsetile.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from support import assert_same_bits


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def qkv(device, q_rows, k_rows, dtype=torch.bfloat16):
    shapes = ((*q_rows, 4), (*k_rows, 2), (*k_rows, 2))
    return [normal(device, *shape, 128, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, lambda q, kv: None),
        ({"causal": True}, lambda q, kv: kv <= q),
        ({"causal": True, "window_size": (9, 5)}, lambda q, kv: (q - 9 <= kv) & (kv <= q)),
        ({"window_size": (9, 5)}, lambda q, kv: (q - 9 <= kv) & (kv <= q + 5)),
        ({"window_size": (0, -1)}, lambda q, kv: q <= kv),
        ({"window_size": [-1, 3]}, lambda q, kv: kv <= q + 3),
        ({"attention_chunk": 16, "causal": True}, lambda q, kv: (q // 16 * 16 <= kv) & (kv <= q)),
    ],
)
def test_windows_align_to_the_last_key(options, rule, device):
    for queries, keys in ((20, 70), (70, 20)):
        q, k, v = qkv(device, (2, queries), (2, keys))
        out, lse = flash_attn_func(q, k, v, 0.1, **options, return_attn_probs=True)
        assert lse.is_contiguous()
        visible = rule(torch.arange(keys - queries, keys)[:, None], torch.arange(keys))
        assert_sequence(out[1], lse[1].T, q[1], k[1], v[1], visible, scale=0.1)


@pytest.mark.parametrize("shared", [True, False])
def test_e4m3_inputs_are_descaled(shared, device):
    q, k, v = qkv(device, (2, 9), (2, 50), E4M3)
    scales = (torch.rand(3, 1 if shared else 2, 2, device=device) + 0.5).expand(3, 2, 2)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    starts = ints(device, 0, 9, 18), ints(device, 0, 50, 100)
    flat = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *starts, 9, 50, **descales)
    for out in (flash_attn_func(q, k, v, **descales), flat.unflatten(0, (2, 9))):
        assert out.dtype == torch.bfloat16
        factors = scales[0, 1].repeat_interleave(2), scales[1, 1], scales[2, 1]
        exact = (x[1].double() * f[:, None] for x, f in zip((q, k, v), factors, strict=True))
        assert_sequence(out[1], None, *exact)


def test_varlen_reads_only_the_used_rows(device):
    q, k, v = qkv(device, (30,), (90,))
    starts = ints(device, 0, 10, 30), ints(device, 0, 50, 90)
    out, lse = flash_attn_varlen_func(q, k, v, *starts, 20, 50, causal=True, return_attn_probs=True)
    assert_sequence(out[10:], lse.T[10:], q[10:], k[50:], v[50:], distances(20, 40) >= 0)
    k[83:] = v[83:] = q[25:] = nan
    used = ints(device, 10, 15), ints(device, 50, 33)
    out = flash_attn_varlen_func(q, k, v, *starts, 20, 50, *used, causal=True)
    assert_sequence(out[10:25], None, q[10:25], k[50:83], v[50:83], distances(15, 33) >= 0)


def test_the_call_that_vllm_makes(device):
    q, k, v = qkv(device, (21,), (2, 96))
    lengths, starts = [70, 33], [0, 1, 21]
    *pages, table = in_pages((k, v), lengths, 16)
    sink, slopes = normal(device, 4), torch.rand(4, device=device) / 8
    out, ones = torch.empty_like(q), torch.ones(1, device=device).expand(2, 2)
    schedule = get_scheduler_metadata(2, 20, 70, 4, 2, 128, ints(device, *lengths), page_size=16)
    result, lse = flash_attn_varlen_func(
        q=q, k=pages[0], v=pages[1], out=out, cu_seqlens_q=ints(device, *starts), max_seqlen_q=20,
        seqused_k=ints(device, *lengths), max_seqlen_k=70, softmax_scale=0.1, causal=True,
        alibi_slopes=slopes, window_size=None, block_table=table, softcap=5, fa_version=3,
        scheduler_metadata=schedule, q_descale=ones, k_descale=ones, v_descale=ones, num_splits=0,
        s_aux=sink, dropout_p=0.0, cp_world_size=1, cp_tot_seqused_k=None, return_softmax_lse=True,
    )  # fmt: skip
    assert result is out
    for b, (begin, end) in enumerate(pairwise(starts)):
        distance = distances(end - begin, lengths[b])
        assert_sequence(
            out[begin:end], lse.T[begin:end], q[begin:end], k[b, : lengths[b]], v[b, : lengths[b]],
            distance >= 0, scale=0.1, softcap=5, sink=sink,
            bias=-slopes.cpu()[:, None, None] * distance,
        )  # fmt: skip


def turned(x, turns, interleaved):
    """`x [S, H, D]`, whose pairs as complex numbers are multiplied by `turns [S, pairs]`."""
    pairs = turns.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result = x.cpu().double()
    product = torch.complex(result[..., first], result[..., second]) * turns[:, None]
    result[..., first], result[..., second] = product.real, product.imag
    return result.to(x.device, x.dtype)


@pytest.mark.parametrize(("causal", "interleaved"), [(True, False), (False, True)])
def test_appending_with_rotation_to_picked_and_padded_rows(causal, interleaved, device):
    q, k, v = qkv(device, (2, 3), (2, 3))
    caches = qkv(device, (0,), (4, 40))[1:]
    past, rows, pads = [20, 9], [3, 1], [0, 4]
    for cache in caches:
        cache[1, :4] = cache[1, 9:] = nan
    expected = [cache.clone() for cache in caches]
    angles = normal(device, 40, 32)
    cos, sin = angles.cos(), angles.sin()
    out, lse, *_ = flash_attn_with_kvcache(
        q, *caches, k, v, None, cos, sin, ints(device, *past), ints(device, *rows),
        ints(device, *pads), causal=causal, rotary_interleaved=interleaved, return_softmax_lse=True,
    )  # fmt: skip
    turns = torch.complex(cos.cpu().double(), sin.cpu().double())
    for b in range(2):
        new, seen = slice(past[b], past[b] + 3), slice(pads[b], past[b] + 3)
        expected[0][rows[b], new] = turned(k[b], turns[new], interleaved)
        expected[1][rows[b], new] = v[b]
        queries = turned(q[b], turns[new] if causal else turns[new][:1], interleaved)
        keys, values = (cache[rows[b], seen] for cache in expected)
        visible = distances(3, len(keys)) >= 0 if causal else None
        assert_sequence(out[b], lse[b].T, queries, keys, values, visible)
    torch.testing.assert_close(caches, expected, equal_nan=True)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_appending_ragged_rows_to_pages(dtype, head_major, device):
    q, k, v = qkv(device, (21,), (2, 48), dtype)
    *pages, table = in_pages((k, v), [30, 10], 16)
    if head_major:
        pages = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pages]
    starts = ints(device, 0, 1, 21)
    # The last row is padding.
    new = [torch.cat([x[0, 30:31], x[1, 10:30], x[0, :1]]) for x in (k, v)]
    out = flash_attn_with_kvcache(
        q, *pages, *new, cache_seqlens=ints(device, 30, 10), page_table=table, cu_seqlens_q=starts,
        cu_seqlens_k_new=starts, max_seqlen_q=20, causal=True, sinks=None, ver=3,
    )  # fmt: skip
    assert_sequence(out[:1], None, q[:1], k[0, :31], v[0, :31])
    assert_sequence(out[1:], None, q[1:], k[1, :30], v[1, :30], distances(20, 30) >= 0)
    assert int(pages[0].float().isfinite().all((2, 3)).sum()) == 31 + 30


def test_rows_that_do_not_fit_are_dropped(device):
    q, k, v = qkv(device, (2, 3), (2, 3))
    caches = qkv(device, (0,), (2, 16))[1:]
    expected = caches[0].clone()
    expected[:, 15] = k[:, 0]
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=15)
    assert torch.equal(caches[0], expected)
    assert torch.equal(out, flash_attn_with_kvcache(q, *caches))


@pytest.mark.parametrize(("widths", "joined"), [((512, 64), True), ((128, 64), False)])
def test_qv_adds_products_with_the_values(widths, joined, device):
    q, rows = normal(device, 2, 2, 16, sum(widths)), normal(device, 2, 64, 1, sum(widths))
    pages, table = in_pages((rows,), [64, 37], 16)
    v_cache, k_cache = (x if joined else x.clone() for x in pages.split(widths, -1))
    qv, q_rope = q.split(widths, -1)
    out, lse, *_ = flash_attn_with_kvcache(
        q_rope, k_cache, v_cache, qv=qv, cache_seqlens=ints(device, 64, 37), page_table=table,
        causal=True, return_softmax_lse=True,
    )  # fmt: skip
    keys = rows[1, :37]
    assert_sequence(out[1], lse[1].T, q[1], keys, keys[..., : widths[0]], distances(2, 37) >= 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_no_sequences_queries_or_keys(batch, queries, keys, dtype, device):
    q, k, v = qkv(device, (batch, queries), (batch, keys), dtype)
    starts = [torch.arange(batch + 1, device=device) * rows for rows in (queries, keys)]
    pads, new = starts[0][1:] * 0, qkv(device, (0,), (batch, queries), dtype)[1:]
    for out in (
        flash_attn_func(q, k, v),
        flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *starts, queries, keys),
        flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=0, cache_leftpad=pads),
    ):
        assert out.numel() == q.numel()
        assert not out.any()


def decode_step(device):
    """A function of the lengths that appends to caches of its own."""
    torch.manual_seed(0)
    q, k, v = qkv(device, (2, 1), (2, 1))
    caches, cos = qkv(device, (0,), (2, 64))[1:], normal(device, 64, 16)
    return lambda lengths: flash_attn_with_kvcache(
        q, *caches, k, v, None, cos, cos, lengths, window_size=(20, 0)
    )


def test_a_step_compiles(device):
    torch.compiler.reset()
    compiled = torch.compile(decode_step(device), fullgraph=True, backend="aot_eager")
    lengths = ints(device, 40, 7)
    assert_same_bits([compiled(lengths)], [decode_step(device)(lengths)])


@pytest.mark.gpu
def test_a_step_replays_in_a_graph():
    captured, eager, lengths = decode_step("cuda"), decode_step("cuda"), ints("cuda", 40, 7)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = captured(lengths)
    for _ in range(2):
        lengths += 1
        graph.replay()
        assert_same_bits([out], [eager(lengths)])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"dropout_p": 0.1}, st.Unsupported, "dropout_p is 0.1"),
        ({"score_mod": abs}, st.Unsupported, "score_mod is given"),
        ({"cache_seqlens": None}, st.InvalidArgument, "expected all three"),
        ({"cache_seqlens": torch.ones(2)}, st.InvalidArgument, "expected int32 or int64"),
        ({"v": torch.ones(2, 1, 2, 128)}, st.InvalidArgument, "v is torch.float32"),
        ({"k": torch.ones(2, 1, 1, 128)}, st.InvalidArgument, r"expected \[2, S, 2, 128\]"),
        ({"rotary_cos": torch.ones(9, 8)}, st.InvalidArgument, "rotary_sin"),
        ({"window_size": 4}, st.InvalidArgument, "window_size"),
        ({"softmax_scale": nan}, st.InvalidArgument, "scale is nan"),
        ({"out": torch.ones(2, 1, 4, 128)}, st.InvalidArgument, "out is float32"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(change, error, cause):
    q, k, v = qkv("cpu", (2, 1), (2, 1))
    caches = [torch.zeros(2, 8, 2, 128, dtype=torch.bfloat16) for _ in "kv"]
    with pytest.raises(error, match=cause):
        flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v, "cache_seqlens": 3} | change)
    assert not any(cache.any() for cache in caches)
