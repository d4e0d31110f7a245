"""Times sparse MLA prefill on the CPU against the fastest way to write it in float32 PyTorch.

    python benchmarks/cpu_vs_torch.py [--threads N] [CASE...]

Both sides get the same threads, and the best of several runs counts. PyTorch is tried in four
forms at several chunk sizes. It gets float32 inputs at no charge, and need not compute `lse`.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import sparsetile as st

HEAD_DIM, VALUE_DIM, PICKS = 576, 512, 2048
SCALE = HEAD_DIM**-0.5
RUNS = 3


@dataclass(frozen=True)
class Case:
    heads: int
    keys: int
    queries: int  # the last of a causal sequence
    common_variance: float = 0.0


CASES = {
    "prefill-main": Case(16, 4096, 4096),
    "prefill-h16": Case(16, 32768, 1024),
    "prefill-h16-shared": Case(16, 32768, 1024, 0.9),
    "prefill-h64": Case(64, 32768, 256),
    "prefill-h128": Case(128, 32768, 128),
    "prefill-h128-long": Case(128, 131072, 128),
}


def make_inputs(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 `q` and `kv` that bfloat16 holds exactly, and each query's top visible keys."""
    torch.manual_seed(0)
    q = torch.randn(case.queries, case.heads, HEAD_DIM).bfloat16().float()
    kv = torch.randn(case.keys, HEAD_DIM).bfloat16().float()
    scores = math.sqrt(1 - case.common_variance) * torch.randn(case.queries, case.keys)
    scores += math.sqrt(case.common_variance) * torch.randn(case.keys)
    positions = torch.arange(case.keys - case.queries, case.keys)
    scores.masked_fill_(torch.arange(case.keys) > positions[:, None], -math.inf)
    top, indices = scores.topk(PICKS)
    return q, kv, indices.masked_fill(top == -math.inf, -1)


# A form maps a chunk of queries, the keys that it can see, and its lists, to its output.
Form = Callable[[Tensor, Tensor, Tensor], Tensor]


def gather(kv: Tensor, indices: Tensor) -> tuple[Tensor, Tensor | None]:
    """The picked rows, and which of them are present, unless all are."""
    rows = kv.index_select(0, indices.clamp(min=0).flatten()).view(*indices.shape, HEAD_DIM)
    return rows, None if indices.shape[1] < len(kv) else (indices >= 0)[:, None]


def dense_bias(kv: Tensor, indices: Tensor) -> Tensor:
    bias = torch.full((len(indices), len(kv) + 1), -math.inf)
    return bias.scatter_(1, indices + 1, 0.0)[:, 1:]


def gather_bmm(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows, present = gather(kv, indices)
    scores = torch.bmm(q * SCALE, rows.mT)
    if present is not None:
        scores.masked_fill_(~present, -math.inf)
    return torch.bmm(scores.softmax(-1), rows[..., :VALUE_DIM])


def gather_sdpa(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows, present = gather(kv, indices)
    mask = None if present is None else present[:, None]
    # The fused kernel needs values as wide as the keys.
    out = scaled_dot_product_attention(q[:, None], rows[:, None], rows[:, None], mask)
    return out[:, 0, :, :VALUE_DIM]


def masked_matmul(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    scores = ((q * SCALE) @ kv.T).add_(dense_bias(kv, indices)[:, None])
    return scores.softmax(-1) @ kv[:, :VALUE_DIM]


def masked_sdpa(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    rows = kv.expand(1, q.shape[1], -1, -1)
    out = scaled_dot_product_attention(q.transpose(0, 1)[None], rows, rows, dense_bias(kv, indices))
    return out[0, :, :, :VALUE_DIM].transpose(0, 1)


def time_form(
    form: Form, chunk: int, inputs: tuple[Tensor, Tensor, Tensor], expected: Tensor, limit: float
) -> float:
    """The seconds of one run, or infinity once it is on course to take longer than `limit`."""
    q, kv, indices = inputs
    out = torch.empty_like(expected)
    start = time.perf_counter()
    for first in range(0, len(q), chunk):
        part = slice(first, first + chunk)
        visible = len(kv) - max(len(q) - part.stop, 0)
        out[part] = form(q[part], kv[:visible], indices[part, :visible])
        # No query has less work than an earlier one. The tenth allows for a slow start.
        if time.perf_counter() - start > limit * (part.stop / len(q) + 0.1):
            return math.inf
    seconds = time.perf_counter() - start
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    return seconds


def best_of_torch(inputs: tuple[Tensor, Tensor, Tensor], expected: Tensor) -> tuple[float, str]:
    threads = torch.get_num_threads()
    few = sorted({1, threads, 2 * threads, 8 * threads})
    sparse = [(form, chunk) for form in (gather_bmm, gather_sdpa) for chunk in few]
    dense = [(form, chunk) for form in (masked_matmul, masked_sdpa) for chunk in (64, 16, 256)]
    # The likely winner goes first, so that the others end early.
    trials = dense + sparse if len(inputs[1]) <= 2 * PICKS else sparse + dense
    best, name = math.inf, ""
    for _ in range(RUNS):
        contenders = []
        for form, chunk in trials:
            seconds = time_form(form, chunk, inputs, expected, limit=1.3 * best)
            if seconds < math.inf:
                contenders.append((form, chunk))
            if seconds < best:
                best, name = seconds, f"{form.__name__}, chunks of {chunk}"
        trials = contenders
    return best, name


def time_ours(q: Tensor, kv: Tensor, indices: Tensor) -> tuple[float, Tensor]:
    best = math.inf
    for _ in range(RUNS):
        start = time.perf_counter()
        out, _ = st.sparse_mla(q, kv, indices, causal=True)
        best = min(best, time.perf_counter() - start)
    return best, out


def report(name: str) -> None:
    q, kv, indices = inputs = make_inputs(CASES[name])
    flops = 2 * int((indices >= 0).sum()) * q.shape[1] * (HEAD_DIM + VALUE_DIM)
    float32_seconds, out = time_ours(q, kv, indices)
    bfloat16_seconds, rounded = time_ours(q.bfloat16(), kv.bfloat16(), indices)
    torch.testing.assert_close(rounded.float(), out, atol=2**-7 * float(out.abs().max()), rtol=0)
    peer, form = best_of_torch(inputs, out)
    for dtype, ours in (("bfloat16", bfloat16_seconds), ("float32", float32_seconds)):
        print(
            f"{name:<19} {len(q):>7} {dtype:<9} {ours * 1e3:>8.0f} {flops / ours / 1e9:>7.0f} "
            f"{peer * 1e3:>11.0f} {peer / ours:>6.2f}  {form}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(arguments.threads)
    st.set_threads(arguments.threads)
    target = st.info()["cpu"]["simd_target"]
    print(f"{target}, {arguments.threads} threads, PyTorch {torch.__version__}")
    print(
        "case                queries inputs    ours, ms  GFLOPS PyTorch, ms  ratio  its best form"
    )
    for name in arguments.cases or CASES:
        report(name)


if __name__ == "__main__":
    main()
