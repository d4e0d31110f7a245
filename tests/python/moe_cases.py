"""A layer whose expert `e` multiplies by `e + 1`, and ways to run the ranks of a group."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import torch
import torch.distributed as dist

EXPERTS, HIDDEN, TOP_K, MAX_TOKENS = 8, 512, 3, 12
SIZES = {"experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
TWO_NODES = [0, 0, 1, 1]


def tokens_of(rank, device="cpu", seed=0, count=None):
    """`x`, ids and weights. Every sum is exact in bfloat16, in any order. Rank 2 has no tokens."""
    on = {"generator": torch.Generator().manual_seed(100 * seed + rank)}
    count = (MAX_TOKENS, 5, 0, 9)[rank % 4] if count is None else count
    x = torch.randint(-2, 3, (count, HIDDEN), **on).bfloat16()
    ids = torch.rand(count, EXPERTS + 1, **on).topk(TOP_K).indices - 1
    weights = torch.randint(1, 5, (count, TOP_K), **on) / 4
    return x.to(device), ids.to(device), weights.to(device)


def layer_output(x, ids, weights):
    return (x.double() * (weights.double() * (ids + 1)).sum(1, keepdim=True)).cpu()


def rows_for(expert, everyone):
    return torch.cat([x[(ids == expert).any(1)].cpu() for x, ids, _ in everyone])


def dequantised(rows, scales):
    return (rows.float() * scales.repeat_interleave(128, -1)).bfloat16()


def run_experts(rank, got):
    """Reads nothing back, so that it can be captured."""
    rows = got.rows if got.scales is None else dequantised(got.rows, got.scales)
    places = torch.arange(rank.capacity, device=rows.device)[:, None]
    factors = sum(
        (expert + 1) * ((places >= got.expert_starts[e]) & (places < got.expert_ends[e]))
        for e, expert in enumerate(rank.local_experts)
    )
    return rows * factors


def layer(rank, x, ids, weights, **options):
    got = rank.dispatch(x, ids, weights, **options)
    return rank.combine(run_experts(rank, got), got)


def assert_layer_is_right(rank, device="cpu", seed=0, **options):
    tokens = tokens_of(rank.index, device, seed)
    y = layer(rank, *tokens, **options)
    rank.check()
    assert torch.equal(y.double().cpu(), layer_output(*tokens))


def in_threads(function, members):
    """Raises the earliest error, since the later ones follow from it."""
    with ThreadPoolExecutor(len(members)) as threads:
        calls = [threads.submit(function, member) for member in members]
        for call in as_completed(calls):
            call.result()
    return [call.result() for call in calls]


def torch_groups(ranks):
    """What each of several processes would hold, for threads to use."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return list(map(partial(_member, dist.HashStore(), ranks), range(ranks)))


def _member(store, ranks, rank):
    return dist.ProcessGroup(store, rank, ranks)
