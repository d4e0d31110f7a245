"""A mixture-of-experts layer over several ranks, checked against one process in float64.

    python examples/moe_layer.py --ranks 4 --nodes 2
    mpirun -n 4 python examples/moe_layer.py --nodes 2
    torchrun --nproc-per-node 4 examples/moe_layer.py --device cuda

Each rank routes its own tokens, dispatches them, runs its share of the SwiGLU experts and combines
the results. The CPU uses NumPy in float32, and the GPU PyTorch in bfloat16. The digests of the
outputs do not depend on the launcher.
"""

import argparse
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import sparsetile as st

EXPERTS, TOP_K, HIDDEN, INNER, MAX_TOKENS = 16, 4, 256, 64, 48
SIZES = {"experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
# Of the largest output. bfloat16 rounds the experts' three products and the three sums.
TOLERANCE = {"cpu": 1e-5, "cuda": 2e-2}


def random_matrix(seed: list[int], rows: int, columns: int, scale: float = 1) -> Any:
    """Numbers that bfloat16 holds exactly, so that all back ends start from the same layer."""
    numbers = np.random.default_rng(seed).standard_normal((rows, columns), np.float32) * scale
    return (numbers.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(np.float64)


def expert_matrices(expert: int) -> list[Any]:
    shapes = [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)]
    return [
        random_matrix([1, expert, i], *shape, shape[0] ** -0.5) for i, shape in enumerate(shapes)
    ]


def swiglu(x: Any, gate: Any, up: Any, down: Any) -> Any:
    gates = x @ gate
    sigmoid = 1 / (1 + np.exp(-gates)) if isinstance(x, np.ndarray) else gates.sigmoid()
    return (gates * sigmoid * (x @ up)) @ down


def routed_tokens(rank: int) -> tuple[Any, Any, Any]:
    """A rank's tokens, with the router's best experts and their weights. The counts differ."""
    x = random_matrix([2, rank], MAX_TOKENS - 7 * rank % MAX_TOKENS, HIDDEN)
    logits = x @ random_matrix([0], HIDDEN, EXPERTS, HIDDEN**-0.5)
    expert_ids = np.argsort(-logits, axis=1)[:, :TOP_K]
    scores = np.exp(np.take_along_axis(logits, expert_ids, axis=1))
    return x, expert_ids, (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)


def reference(x: Any, expert_ids: Any, weights: Any) -> Any:
    """Every expert on every token, in this process."""
    outputs = np.stack([swiglu(x, *expert_matrices(expert)) for expert in range(EXPERTS)])
    return np.einsum("tk,tkh->th", weights, outputs[expert_ids, np.arange(len(x))[:, None]])


def moved(array: Any, device: str) -> Any:
    """On the device, with float64 in the layer's type."""
    if device == "cpu":
        return array.astype(np.float32) if array.dtype == np.float64 else array
    import torch

    dtype = torch.bfloat16 if array.dtype == np.float64 else None
    return torch.as_tensor(array, dtype=dtype, device=device)


def moe_layer(rank: st.moe.Rank, experts: list[Any], x: Any, expert_ids: Any, weights: Any) -> Any:
    got = rank.dispatch(x, expert_ids, weights)
    rank.check()
    # An engine gives the bounds to a grouped GEMM instead, and reads nothing back.
    bounds = zip(got.expert_starts.tolist(), got.expert_ends.tolist(), strict=True)
    for matrices, (start, end) in zip(experts, bounds, strict=True):
        got.rows[start:end] = swiglu(got.rows[start:end], *matrices)
    return rank.combine(got.rows, got)


def run_rank(rank: st.moe.Rank, device: str) -> str:
    experts = [[moved(m, device) for m in expert_matrices(e)] for e in rank.local_experts]
    tokens = routed_tokens(rank.index)
    y = moe_layer(rank, experts, *[moved(array, device) for array in tokens])
    rank.check()

    y = y if isinstance(y, np.ndarray) else y.float().cpu().numpy()
    expected = reference(*tokens)
    error = np.abs(y - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE[device]:
        raise AssertionError(f"rank {rank.index} is off by {error:.1e} of the largest output")
    return (
        f"rank {rank.index} of {rank.ranks}: {len(y)} tokens, "
        f"{rank.traffic().dispatch_payload_bytes} bytes to other nodes, error {error:.1e}, "
        f"digest {hashlib.sha256(y.tobytes()).hexdigest()[:12]}, correct\n"
    )


def options(ranks: int, nodes: int | None, device: str) -> dict[str, Any]:
    placed = None if nodes is None else [rank * nodes // ranks for rank in range(ranks)]
    return {**SIZES, "nodes": placed, "like": moved(np.zeros(1), device)}


def run_process(group: Any, ranks: int, nodes: int | None, device: str, local_rank: int) -> None:
    if device == "cuda":
        import torch

        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    with st.moe.join(group, **options(ranks, nodes, device)) as rank:
        print(run_rank(rank, device), end="", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=4, help="threads, if there is no launcher")
    parser.add_argument("--nodes", type=int, help="split the ranks evenly, whatever their hosts")
    given = parser.parse_args(arguments)

    mpi_rank = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("MPI_LOCALRANKID")
    if "LOCAL_RANK" in os.environ:
        import torch.distributed as dist

        dist.init_process_group("nccl" if given.device == "cuda" else "gloo")
        local_rank = int(os.environ["LOCAL_RANK"])
        run_process(dist.group.WORLD, dist.get_world_size(), given.nodes, given.device, local_rank)
        dist.destroy_process_group()
    elif mpi_rank:
        from mpi4py import MPI

        run_process(MPI.COMM_WORLD, MPI.COMM_WORLD.size, given.nodes, given.device, int(mpi_rank))
    else:
        ranks = st.moe.local_group(given.ranks, **options(given.ranks, given.nodes, given.device))
        with ThreadPoolExecutor(given.ranks) as threads:
            print(*threads.map(run_rank, ranks, [given.device] * given.ranks), sep="", end="")


if __name__ == "__main__":
    main()
