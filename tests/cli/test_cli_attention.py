"""`run attention` and `bench mask-build`."""

import numpy as np
import pytest
from cli_arrays import OUTPUT, load_output, save_npy
from ml_dtypes import bfloat16, finfo, float8_e4m3fn

RUN = ("run", "attention", "-o", OUTPUT)


def make_inputs(queries, keys, batch=(), dtype=bfloat16):
    random = np.random.default_rng(0)
    shapes = {"q": (queries, 4, 64), "k": (keys, 2, 64), "v": (keys, 2, 64)}
    return {name: random.standard_normal(batch + s).astype(dtype) for name, s in shapes.items()}


def check_sequence(out, lse, q, k, v, visible, softcap=None, sink=-np.inf):
    """Compares with float64 by the accuracy rule. Every query sees a key."""

    def attend(dtype):
        def rounded(array):
            return array.astype(dtype).astype(np.float64)

        keys, values = (rounded(array).repeat(2, axis=1) for array in (k, v))
        x = rounded(np.einsum("qhd,khd->qhk", rounded(q), keys)) / 8
        x = softcap * np.tanh(x / softcap) if softcap else x
        weights = np.where(visible[:, None], np.exp(x), 0)
        total = weights.sum(-1) + np.exp(sink)
        shares = rounded(weights / total[..., None])
        return rounded(np.einsum("qhk,khd->qhd", shares, values)), np.log(total)

    exact, exact_lse = attend(np.float64)
    largest = np.abs(exact).max()
    ulp = 2 ** np.floor(np.log2(largest)) * float(finfo(q.dtype).eps)
    allowed = 2 * np.abs(attend(q.dtype)[0] - exact).max()
    allowed += 1e-5 * largest if q.dtype == np.float32 else ulp
    np.testing.assert_allclose(out.astype(np.float64), exact, rtol=0, atol=allowed)
    assert (np.abs(lse - exact_lse) <= 1e-3 * np.maximum(1, np.abs(exact_lse))).all()


def test_dense_with_a_window_a_cap_and_a_sink(cli, device):
    tensors = make_inputs(20, 50, batch=(2,))
    lengths, sink = np.array([50, 31]), np.linspace(-1, 2, 4)
    files = save_npy(tensors | {"kv_lengths": lengths, "sink": sink})
    cli.succeed(*RUN, *files, "--window", 9, "--softcap", 2, "--device", device)
    result = load_output()
    for b, length in enumerate(lengths):
        distance = length - 20 + np.arange(20)[:, None] - np.arange(50)
        arrays = (array[b] for array in (result["out"], result["lse"], *tensors.values()))
        check_sequence(*arrays, (distance >= 0) & (distance < 9), softcap=2, sink=sink)


def test_ragged_float32(cli):
    tensors = make_inputs(12, 30, dtype=np.float32)
    starts = {"q_starts": np.array([0, 5, 12]), "kv_starts": np.array([0, 20, 30], np.int32)}
    cli.succeed(*RUN, *save_npy(tensors | starts), "--causal", "--q-offset", 1, "--device", "cpu")
    result = load_output()
    for rows, keys in ((slice(0, 5), slice(0, 20)), (slice(5, 12), slice(20, 30))):
        q, k, v = tensors["q"][rows], tensors["k"][keys], tensors["v"][keys]
        visible = np.tri(len(q), len(k), 1, dtype=bool)
        check_sequence(result["out"][rows], result["lse"][rows], q, k, v, visible)


@pytest.mark.parametrize("stored", [bfloat16, float8_e4m3fn, np.uint8])
def test_pages(cli, device, stored):
    q = make_inputs(3, 0, batch=(1,))["q"]
    pools = make_inputs(0, 16, batch=(4,), dtype=float8_e4m3fn if stored == np.uint8 else stored)
    tensors = {name: pools[name].view(stored) for name in "kv"}
    tensors |= {"q": q, "block_table": np.array([[3, 0, 2]]), "kv_lengths": np.array([40])}
    scale = 1 if stored == bfloat16 else 0.5
    if scale != 1:
        tensors |= {"k_scale": np.array(scale), "v_scale": np.full(2, scale, np.float32)}
    cli.succeed(*RUN, *save_npy(tensors), "--causal", "--device", device)
    result = load_output()
    assert result["out"].dtype == bfloat16
    k, v = (np.concatenate(pools[x][[3, 0, 2]])[:40].astype(np.float64) * scale for x in "kv")
    check_sequence(result["out"][0], result["lse"][0], q[0], k, v, np.tri(3, 40, 37, dtype=bool))


@pytest.mark.parametrize("names", [["blocks"], ["documents"], ["blocks", "documents"]])
def test_masks_from_files(cli, device, names):
    tensors = make_inputs(40, 40, batch=(1,))
    blocks = np.asfortranarray([[True, False], [True, True], [False, True]])
    documents = np.arange(40) // 25
    masks = {"blocks": blocks, "documents": documents}
    pairs = {
        "blocks": blocks.repeat(16, 0).repeat(32, 1)[:40, :40],
        "documents": documents[:, None] == documents,
    }
    files = save_npy(tensors | {name: masks[name] for name in names})
    cli.succeed(*RUN, *files, "--block-rows", 16, "--block-columns", 32, "--device", device)
    result = load_output()
    arrays = (array[0] for array in (result["out"], result["lse"], *tensors.values()))
    check_sequence(*arrays, np.logical_and.reduce([pairs[name] for name in names]))


@pytest.mark.parametrize(
    ("extra", "flags", "cause"),
    [
        ({"blocks": np.ones((2, 2), bool)}, [], "expected [1, 1, 1, 1]"),
        ({"blocks": np.ones((1, 1))}, [], "blocks has type float64, expected bool"),
        ({"blocks": np.ones((1, 1), bool)}, ["--block-rows", 48], "block is 48 x 128"),
        ({"documents": np.zeros((1, 1, 1), int)}, [], "expected [L] or [B, L]"),
        ({"documents": np.zeros(3, int)}, [], "expected an id for each of 4 keys"),
        ({"documents": np.zeros((2, 4), int)}, [], "one for each of 1 sequences"),
        ({"q_starts": np.array([0, 4])}, [], "expected a flat q"),
        ({"q_offset": np.int64(1)}, ["--q-offset", 1], "given twice"),
        ({}, ["--window", 0], "--window"),
    ],
)
def test_bad_input(cli, extra, flags, cause):
    files = save_npy(make_inputs(4, 4, batch=(1,)) | extra)
    cli.refuse(cause, *RUN, *files, *flags, "--device", "cpu")


def test_bench_checks_the_mask(cli, device):
    row = cli.succeed("bench", "mask-build", "--replays", 1, "--device", device).splitlines()[-1]
    assert " ok " in row
    assert "8192 tokens in 7 documents" in row
