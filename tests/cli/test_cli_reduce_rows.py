"""`run reduce-rows` and its cases of `bench`."""

import json
from pathlib import Path

import numpy as np
import pytest
from cli_arrays import OUTPUT, load_output, save_npy
from ml_dtypes import bfloat16

RUN = ("run", "reduce-rows", "-o", OUTPUT)


def make_inputs(dtype):
    """Small integers, so that every sum is exact."""
    random = np.random.default_rng(0)
    return {
        "rows": random.integers(-8, 9, (6, 40)).astype(dtype),
        "sources": np.array([[0, 5, 5], [-1, 2, 6], [-1, -1, -1]]),
        "weights": random.integers(-3, 4, (3, 3)).astype(np.float64),
        "bias": random.integers(-8, 9, (3, 40)).astype(dtype),
    }


@pytest.mark.parametrize("dtype", [bfloat16, np.float64])
def test_sums(cli, device, dtype):
    tensors = make_inputs(dtype)
    rows = np.vstack([tensors["rows"].astype(np.float64), np.zeros(40)])[tensors["sources"]]
    cli.succeed(*RUN, *save_npy(tensors), "--max-sms", 2, "--device", device)
    expected = np.einsum("tk,tkh->th", tensors["weights"], rows) + tensors["bias"].astype(float)
    np.testing.assert_array_equal(load_output()["out"].astype(float), expected)

    cli.succeed(*RUN, "rows.npy", "sources.npy", "--device", device)
    np.testing.assert_array_equal(load_output()["out"].astype(float), rows.sum(axis=1))


def test_bench_counts_present_rows(cli, device):
    flags = ("--queries", 100, "--keys", 50, "--replays", 1, "--json", "report.json")
    cli.succeed("bench", "reduce-rows", "forwarder", "--device", device, *flags)
    full, forwarder = json.loads(Path("report.json").read_text())["cases"]
    assert full["bytes"] == 100 * 9 * 14336
    assert forwarder["bytes"] == pytest.approx(100 * (2 + 7 * 0.33) * 14336, rel=0.1)
    assert 0 < full["share_of_allowed_error"] <= 1
