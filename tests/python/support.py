"""Inputs, conversions and child interpreters that the tests share."""

import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import pytest
import torch


def make_case(
    device="cpu",
    dtype=torch.bfloat16,
    *,
    batch=None,
    queries=5,
    keys=96,
    heads=16,
    groups=1,
    picks=40,
    head_dim=576,
    seed=0,
):
    """`q`, `kv` and `indices` by name. Indices repeat, and a few are absent."""
    generator = torch.Generator(device).manual_seed(seed)
    lead = () if batch is None else (batch,)
    on = {"generator": generator, "device": device}
    return {
        "q": torch.randn(*lead, queries, heads, head_dim, **on).to(dtype),
        "kv": torch.randn(*lead, keys, groups, head_dim, **on).to(dtype),
        "indices": torch.randint(-1, keys + 1, (*lead, queries, groups, picks), **on).int(),
    }


def overlapping_case(queries=1024, seed=0):
    """Many queries that each pick half of the keys: a GPU call of several kernels."""
    case = make_case("cuda", batch=1, queries=queries, keys=1024, seed=seed)
    generator = torch.Generator("cuda").manual_seed(seed)
    scores = torch.rand(1, queries, 1, 1024, generator=generator, device="cuda")
    return case | {"indices": scores.topk(512).indices.int()}


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.cpu().view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    return tensor.cpu().numpy()


def from_numpy(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.copy().view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def to_jax(tensor):
    jax = pytest.importorskip("jax")
    return jax.device_put(to_numpy(tensor), jax.devices(tensor.device.type)[0])


class BareArray:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def converted(case, convert):
    return {name: convert(array) for name, array in case.items()}


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one.cpu(), other.cpu(), rtol=0, atol=0)


def stall():
    """Keeps the current stream busy for far longer than the host needs to queue a call."""
    torch.cuda._sleep(800_000_000)


def run_python(source):
    """Runs `source` in a new interpreter that can import these modules, and gives its output."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", start + textwrap.dedent(source)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert child.returncode == 0, child.stderr
    return child.stdout
