"""`run select-tokens` and the selection cases of `bench`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from cli_arrays import OUTPUT, load_output, save_npy
from ml_dtypes import bfloat16, float8_e4m3fn

RUN = ("run", "select-tokens", "-o", OUTPUT)
KEYS = 48


def make_inputs(dtype):
    """Small integers, so that every type and device gives the same scores."""
    random = np.random.default_rng(0)
    return {
        "q": random.integers(-2, 3, (3, 8, 128)).astype(dtype),
        "k": random.integers(-2, 3, (KEYS, 128)).astype(dtype),
        "weights": random.integers(-3, 4, (3, 8)).astype(np.float64),
        "k_scale": random.choice([0.5, 1, 2], KEYS).astype(np.float32),
        "starts": np.array([0, 7, 20]),
        "ends": np.array([KEYS, 30, 23], np.int16),
    }


def expected_picks(tensors, top_k):
    q, k = (tensors[name].astype(np.float64) for name in ("q", "k"))
    scores = np.einsum("th,thn->tn", tensors["weights"], np.maximum(q @ k.T, 0))
    scores *= tensors["k_scale"]
    picks = np.full((len(q), top_k), -1)
    for row, (start, end) in enumerate(zip(tensors["starts"], tensors["ends"], strict=True)):
        best = start + np.argsort(-scores[row, start:end], kind="stable")[:top_k]
        picks[row, : len(best)] = np.sort(best)
    return picks


@pytest.mark.parametrize("dtype", [float8_e4m3fn, bfloat16, np.float32])
def test_flat_keys(cli, device, dtype):
    tensors = make_inputs(dtype)
    cli.succeed(*RUN, *save_npy(tensors), "--top-k", 5, "--device", device)
    np.testing.assert_array_equal(load_output()["picks"], expected_picks(tensors, 5))


def test_e4m3_in_safetensors_mixed_with_float32(cli):
    torch = pytest.importorskip("torch")
    tensors = make_inputs(np.float32)
    saved = {name: torch.from_numpy(array) for name, array in tensors.items()}
    saved["k"] = saved["k"].to(torch.float8_e4m3fn)
    pytest.importorskip("safetensors.torch").save_file(saved, "in.safetensors")
    assert "converted k from float8_e4m3fn to float32" in cli.succeed(*RUN, "in.safetensors")
    np.testing.assert_array_equal(load_output()["picks"], expected_picks(tensors, 2048))


def test_fp8_pages(cli, device):
    tensors = make_inputs(float8_e4m3fn)
    parts = [tensors[name].view(np.uint8).reshape(3, -1) for name in ("k", "k_scale")]
    paged = tensors | {
        "k": np.concatenate(parts, axis=1)[::-1],
        "block_table": np.array([[2, 1, 0]]),
        "q_starts": np.array([0, 3]),
    }
    del paged["k_scale"]
    files = save_npy(paged)
    cli.refuse("k has no page size", *RUN, *files, "--device", device)
    cli.succeed(*RUN, *files, "--page-size", 16, "--top-k", 9, "--device", device)
    np.testing.assert_array_equal(load_output()["picks"], expected_picks(tensors, 9))


def test_bad_input(cli):
    tensors = make_inputs(np.float32)
    cli.refuse("top_k is 65537", *RUN, *save_npy(tensors), "--top-k", 65537)
    cli.refuse("k has type uint8", *RUN, *save_npy(tensors | {"k": np.zeros((9, 128), np.uint8)}))
    cli.refuse("weights has shape [3]", *RUN, *save_npy(tensors | {"weights": np.zeros(3)}))


def test_bench_counts_only_visible_pairs(cli, device):
    shape = ("--queries", 10, "--keys", 300, "--picks", 50)
    flags = ("--device", device, "--replays", 1, "--json", "report.json")
    text = cli.succeed("bench", "select-prefill", "select-decode-b64", *shape, *flags)
    assert len(re.findall(r"^select-.* ok .*top 50 of 300 keys", text, re.MULTILINE)) == 2
    prefill, decode = json.loads(Path("report.json").read_text())["cases"]
    assert prefill["flops"] == sum(range(291, 301)) * 64 * 256
    assert decode["bytes"] == 10 * (300 * 132 + 64 * 132 + 50 * 4)
