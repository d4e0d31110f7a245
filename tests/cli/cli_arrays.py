"""Inputs, files and the float64 reference for the tests of `run`."""

import json
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16, finfo

OUTPUT = "out.safetensors"
RUN = ("run", "sparse-mla", "-o", OUTPUT)


def make_inputs(dtype=np.float32, batch=(), queries=5, heads=16, keys=40, picks=12):
    random = np.random.default_rng(0)
    return {
        "q": random.standard_normal((*batch, queries, heads, 576)).astype(dtype),
        "kv": random.standard_normal((*batch, keys, 1, 576)).astype(dtype),
        "indices": random.integers(-1, keys, (*batch, queries, 1, picks)).astype(np.int32),
    }


def save_npy(tensors):
    """Saves each tensor in the current folder, and gives the arguments that name them."""
    for name, array in tensors.items():
        np.save(f"{name}.npy", array)
    return [f"{name}={name}.npy" for name in tensors]


def load_output():
    """Needs no safetensors package, so that the GPU tests run wherever NumPy does."""
    content = Path(OUTPUT).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:start])
    del entries["__metadata__"]
    types = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32, "I32": np.int32}
    return {
        name: np.frombuffer(
            content[start:][slice(*entry["data_offsets"])], types[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in entries.items()
    }


def attend(q, kv, indices, visible, sink, scale, value_dim, dtype):
    """One flat call by the plain formula, with each product rounded to `dtype`."""

    def rounded(array):
        return array.astype(dtype).astype(np.float64)

    keys = kv[np.where(visible, indices, 0)]
    scores = rounded(np.einsum("thd,tkd->thk", q, keys)) * scale
    weights = np.where(visible[:, None], np.exp(scores), 0)
    total = weights.sum(-1) + np.exp(sink)
    probabilities = rounded(weights / np.where(total == 0, 1, total)[..., None])
    with np.errstate(divide="ignore"):
        lse = np.log(total)
    return rounded(np.einsum("thk,tkd->thd", probabilities, keys[..., :value_dim])), lse


def check_output(tensors, dtype, scale=576**-0.5, value_dim=512, q_offset=None, kv_stride=1):
    """Compares the output with float64, by the accuracy rule. A `q_offset` means causal."""
    result = load_output()
    batched = tensors["q"].ndim == 4
    for sequence in range(len(tensors["q"])) if batched else [...]:
        q, kv = (tensors[name][sequence].astype(dtype).astype(np.float64) for name in ("q", "kv"))
        indices = tensors["indices"][sequence][:, 0].astype(np.int64)
        visible = (indices >= 0) & (indices < len(kv))
        if "lengths" in tensors:
            visible &= np.arange(indices.shape[1]) < tensors["lengths"][sequence][:, None]
        if q_offset is not None:
            first = q_offset[sequence] if np.ndim(q_offset) else q_offset
            visible &= (indices + 1) * kv_stride - 1 <= first + np.arange(len(q))[:, None]
        sink = np.asarray(tensors.get("sink", -np.inf)).astype(np.float64)
        arguments = (q, kv[:, 0], indices, visible, sink, scale, value_dim)

        out, lse = attend(*arguments, np.float64)
        plain, _ = attend(*arguments, dtype)
        largest = np.abs(out).max()
        ulp = 2 ** np.floor(np.log2(largest)) * float(finfo(dtype).eps)
        allowed = 2 * np.abs(plain - out).max() + (1e-5 * largest if dtype == np.float32 else ulp)
        np.testing.assert_allclose(
            result["out"][sequence].astype(np.float64), out, rtol=0, atol=allowed
        )
        empty = np.isinf(lse)
        np.testing.assert_array_equal(result["lse"][sequence][empty], lse[empty])
        error = np.abs(result["lse"][sequence][~empty] - lse[~empty])
        assert (error <= 1e-3 * np.maximum(1, np.abs(lse[~empty]))).all()
    return result
