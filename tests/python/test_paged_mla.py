"""Sparse and dense MLA over pages: every argument arrives where it belongs."""

import pytest
import torch

import sparsetile as st
from paging import by_sequence, make_pages, random, random_integers, shuffled_table
from reference import as_sparse, assert_accurate
from support import assert_same_bits, from_numpy, to_numpy


@pytest.mark.parametrize("format", ["plain", "fp8_v32", "fp8_v4"])
def test_slots(device, format):
    pages, values = make_pages(device, format)
    case = {
        "q": random(device, 5, 16, values.shape[1], seed=1),
        "indices": random_integers(device, -1, 97, 5, 40),
        "lengths": random_integers(device, 0, 41, 5),
        "sink": random(device, 16),
    }
    assert_accurate(st.sparse_mla(**case, kv=pages), case | {"kv": values})


def test_positions_in_a_batch_and_in_a_ragged_one(device):
    pages, values = make_pages(device, "fp8_v32")
    table = shuffled_table(device, 2, 3)
    q, indices = random(device, 2, 3, 16, 576, seed=1), random_integers(device, -1, 49, 2, 3, 20)
    options = {"causal": True, "q_offset": torch.tensor([30, 70], device=device), "kv_stride": 2}
    case = {"q": q, "kv": by_sequence(values, table, 16), "indices": indices, **options}
    assert_accurate(st.sparse_mla(q, pages, indices, block_table=table, **options), case)

    rows = torch.tensor([0, 1, 2, 3, 4, 5, 0], device=device)  # The last is padding.
    options |= {"block_table": table, "q_starts": torch.tensor([0, 3, 6], device=device)}
    out, lse = st.sparse_mla(q.flatten(0, 1)[rows], pages, indices.flatten(0, 1)[rows], **options)
    assert_accurate((out[:6].unflatten(0, (2, 3)), lse[:6].unflatten(0, (2, 3))), case)
    assert not out[6].any()
    assert lse[6].isneginf().all()


def test_a_window_and_a_compressed_cache_share_one_softmax(device):
    window, window_values = make_pages(device, "fp8_v4", count=3, page_size=16)
    compressed, values = make_pages(device, "fp8_v4", count=8, page_size=2, seed=2)
    table, q = shuffled_table(device, 2, 4), random(device, 2, 3, 16, 512, seed=1)
    slots = random_integers(device, 0, 48, 2, 3, 9)
    positions = random_integers(device, 0, 8, 2, 3, 7)
    lengths = random_integers(device, 3, 8, 2, 3)
    extra = st.Source(compressed, positions, lengths=lengths, block_table=table, kv_stride=4)
    result = st.sparse_mla(q, window, slots, extra=extra, causal=True, q_offset=17)

    seen = (positions + 1) * 4 - 1 <= 17 + torch.arange(3, device=device)[:, None]
    seen &= torch.arange(7, device=device) < lengths[..., None]
    kv = torch.cat([window_values.expand(2, -1, -1), by_sequence(values, table, 2)], 1)
    indices = torch.cat([slots, torch.where(seen, positions + 48, -1)], -1)
    assert_accurate(result, {"q": q, "kv": kv, "indices": indices})


@pytest.mark.parametrize("causal", [True, False])
def test_dense(device, causal):
    pages, values = make_pages(device, "plain")
    table, lengths = shuffled_table(device, 2, 3), torch.tensor([41, 2], device=device)
    q, options = random(device, 2, 3, 16, 576, seed=1), {"sink": random(device, 16), "scale": 0.03}
    case = as_sparse(q, by_sequence(values, table, 16), lengths, causal) | options
    options |= {} if causal else {"causal": False}
    assert_accurate(st.dense_mla(q, pages, table, lengths, **options), case)

    out = torch.empty(6, 16, 512, dtype=q.dtype, device=device)
    options |= {"q_starts": torch.tensor([0, 3, 6], device=device), "out": out}
    _, lse = st.dense_mla(q.flatten(0, 1), pages, table, lengths, batch_invariant=True, **options)
    assert_accurate((out.unflatten(0, (2, 3)), lse.unflatten(0, (2, 3))), case)


PAGES = make_pages("cpu", "fp8_v32")[0]
Q, TABLE = random("cpu", 2, 3, 16, 576), shuffled_table("cpu", 2, 3)
INDICES, LENGTHS = random_integers("cpu", 0, 48, 2, 3, 20), torch.tensor([41, 2])


def test_numpy_arrays():
    def calls(convert):
        pages = st.Pages(convert(PAGES.data), "fp8_v32")
        q, table, indices, lengths = map(convert, (Q, TABLE, INDICES, LENGTHS))
        extra = st.Source(pages, indices, block_table=table)
        sparse = st.sparse_mla(q, pages, indices, extra=extra)
        return *sparse, *st.dense_mla(q, pages, table, lengths)

    assert_same_bits(map(from_numpy, calls(to_numpy)), calls(torch.clone))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": TABLE[0]}, "block_table has shape"),
        ({"block_table": TABLE, "causal": True}, "q_offset is not given"),
        ({"causal": True, "q_offset": 0}, "causal is set and indices names slots"),
        ({"kv": make_pages("cpu", "fp8_index")[0]}, "kv has format fp8_index"),
        ({"lengths": LENGTHS}, "lengths has shape"),
        ({"extra": (PAGES, INDICES)}, "extra is of type tuple, expected a sparsetile.Source"),
        ({"extra": st.Source(None, INDICES)}, "extra.kv is missing"),
        ({"extra": st.Source(PAGES, None)}, "extra.indices is missing"),
        ({"extra": st.Source(PAGES, INDICES, lengths=3)}, "extra.lengths is of type int"),
        ({"extra": st.Source(PAGES, INDICES, kv_stride=0)}, "extra.kv_stride is 0"),
    ],
)
def test_invalid_sparse_arguments(change, message):
    with pytest.raises(st.InvalidArgument, match=f"^sparse_mla: {message}"):
        st.sparse_mla(**{"q": Q, "kv": PAGES, "indices": INDICES} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": PAGES.data}, "pages is of type Tensor, expected a sparsetile.Pages"),
        ({"block_table": None}, "block_table is missing"),
        ({"block_table": TABLE[:1]}, "block_table has shape"),
        ({"kv_lengths": 7}, "kv_lengths is of type int"),
        ({"value_dim": 2**60}, "value_dim is"),
    ],
)
def test_invalid_dense_arguments(change, message):
    arguments = {"q": Q, "pages": PAGES, "block_table": TABLE, "kv_lengths": LENGTHS}
    with pytest.raises(st.InvalidArgument, match=f"^dense_mla: {message}"):
        st.dense_mla(**arguments | change)
