"""The indexer: every argument arrives where it belongs, from every kind of array."""

from math import inf, nan

import numpy as np
import pytest
import torch

import sparsetile as st
from paging import (
    E4M3,
    assert_scores_accurate,
    by_sequence,
    make_pages,
    random,
    random_integers,
    shuffled_table,
    sorted_picks,
)
from support import BareArray, assert_same_bits, converted, from_numpy, to_jax, to_numpy


def flat_case(device="cpu", dtype=E4M3):
    return {
        "q": random(device, 5, 64, 128, dtype=dtype),
        "k": random(device, 150, 128, dtype=dtype, seed=1),
        "weights": random(device, 5, 64, dtype=torch.float32, seed=2),
        "k_scale": random(device, 150, dtype=torch.float32, seed=3).abs(),
        "starts": torch.tensor([0, 10, 140, 7, 70], device=device),
        "ends": torch.tensor([150, 90, 150, 7, 149], device=device),
    }


@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16], ids=str)
def test_flat_keys(device, dtype):
    case = flat_case(device, dtype)
    q, k, weights, k_scale, starts, ends = case.values()
    scores = st.index_scores(**case)
    assert_scores_accurate(scores, q, k.double() * k_scale[:, None], weights, starts, ends)
    picks = sorted_picks(scores, 32)
    assert_same_bits([st.select_tokens(**case, top_k=32), st.top_k(scores, 32)], [picks, picks])


def test_pages_in_a_batch_and_in_a_ragged_one(device):
    pages, values = make_pages(device, "fp8_index", page_size=64)
    table, ends = shuffled_table(device, 2, 3), random_integers(device, 20, 193, 2, 3)
    q, weights = random(device, 2, 3, 64, 128, dtype=E4M3), random(device, 2, 3, 64, seed=2)
    scores = st.index_scores(q, pages, weights, ends=ends, block_table=table)
    assert_scores_accurate(scores, q, by_sequence(values, table, 64), weights, ends=ends)

    q, weights, ends = (array.flatten(0, 1) for array in (q, weights, ends))
    options = {"ends": ends, "block_table": table, "q_starts": torch.tensor([0, 3, 6]).to(device)}
    out, picks = torch.empty(6, 192, device=device), ends.new_empty(6, 32)
    assert st.index_scores(q, pages, weights, **options, out=out) is out
    assert st.select_tokens(q, pages, weights, 32, **options, out=picks) is picks
    assert_same_bits([out, picks], [scores.flatten(0, 1), sorted_picks(out, 32)])


def test_top_k_rules(device):
    scores = torch.tensor([[1, nan, -0.0, 0.0, 2, -inf, inf]] * 3, device=device)
    starts, ends = torch.tensor([[0, 1, 5], [7, 6, 6]], device=device)
    expected = [[0, 2, 4, 6], [2, 3, 4, -1], [-1] * 4]
    assert st.top_k(scores, 4, starts=starts, ends=ends).tolist() == expected
    assert st.top_k(scores[0], 8).tolist() == [0, 2, 3, 4, 6, -1, -1, -1]
    assert st.top_k(scores[:0], 4).shape == (0, 4)


@pytest.mark.parametrize(
    ("convert", "back"),
    [
        (to_numpy, from_numpy),
        (to_jax, lambda array: from_numpy(np.asarray(array))),
        (BareArray, torch.from_dlpack),
    ],
    ids=["numpy", "jax", "dlpack"],
)
def test_other_kinds(convert, back):
    def calls(case):
        scores = st.index_scores(**case)
        return scores, st.top_k(scores, 9), st.select_tokens(**case, top_k=np.int64(9))

    assert_same_bits(map(back, calls(converted(flat_case(), convert))), calls(flat_case()))


PAGES = make_pages("cpu", "fp8_index")[0]
PAGED = {"k": PAGES, "k_scale": None, "q_starts": torch.tensor([0, 5])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": None}, "q is of type NoneType"),
        ({"q": torch.zeros(128)}, "q has shape"),
        ({"k": [[1.0]]}, "k is of type list"),
        ({"k": torch.zeros(150, 128)}, "k is float32"),
        ({"k": torch.zeros(128).to(E4M3)}, "k has shape"),
        ({"weights": torch.zeros(5)}, "weights has shape"),
        ({"ends": 3}, "ends is of type int"),
        (PAGED, ".*block_table"),
        (PAGED | {"block_table": torch.arange(3)}, "block_table has shape"),
        (PAGED | {"block_table": [[0]]}, "block_table is of type list"),
    ],
)
def test_invalid_arguments(change, message):
    with pytest.raises(st.InvalidArgument, match=f"^index_scores: {message}"):
        st.index_scores(**flat_case() | change)
    with pytest.raises(st.InvalidArgument, match=f"^select_tokens: {message}"):
        st.select_tokens(**flat_case() | change, top_k=4)


def test_rows_past_the_limit_are_refused_before_they_are_allocated():
    table = torch.zeros(1, 1, dtype=torch.int32).expand(1, 2**30)
    with pytest.raises(st.Unsupported, match=r"^index_scores: "):
        st.index_scores(**flat_case() | PAGED, block_table=table)


@pytest.mark.parametrize(
    ("count", "error"),
    [(-1, st.InvalidArgument), (2.0, st.InvalidArgument), (2**60, st.Unsupported)],
)
def test_invalid_counts(count, error):
    with pytest.raises(error, match=r"^top_k: k is"):
        st.top_k(torch.zeros(2, 8), count)
    with pytest.raises(error, match=r"^select_tokens: top_k is"):
        st.select_tokens(**flat_case(), top_k=count)
