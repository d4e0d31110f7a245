"""One of four processes under torchrun, as two nodes on one card: IPC within, NCCL between."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import deep_ep_cases as cases
import sparsetile as st
from moe_cases import SIZES, TWO_NODES, assert_layer_is_right, layer, layer_output, tokens_of
from sparsetile.compat import deep_ep


def check_replays(function, member, index):
    tokens = tokens_of(index, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(member, *tokens)
    for seed in (1, 2):
        for held, new in zip(tokens, tokens_of(index, "cuda", seed), strict=True):
            held.copy_(new)
        graph.replay()
        member.check()
        assert torch.equal(y.double().cpu(), layer_output(*tokens))


def check_groups():
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    with st.moe.join(None, like=like, nodes=TWO_NODES, **SIZES) as rank:
        assert_layer_is_right(rank, "cuda")
        whole = rank.traffic()
        assert_layer_is_right(rank, "cuda", fp8=True)
        with pytest.raises(st.InvalidArgument, match="fp8 is of" if rank.index == 1 else "rank 1 "):
            assert_layer_is_right(rank, "cuda", fp8="no" if rank.index == 1 else False)
        check_replays(layer, rank, rank.index)
    with st.moe.join(None, like=like, nodes=TWO_NODES, exact=True, **SIZES) as rank:
        assert_layer_is_right(rank, "cuda")
        exact = rank.traffic()
    assert exact.dispatch_payload_bytes == whole.dispatch_payload_bytes
    assert exact.dispatch_wire_bytes < whole.dispatch_wire_bytes


def check_normal_mode():
    buffer = deep_ep.Buffer(dist.group.WORLD, nodes=TWO_NODES)
    cases.check_layout(buffer)
    cases.check_normal_mode(buffer)
    cases.check_normal_mode(buffer, overlap=True)


def check_graph_modes():
    buffer = deep_ep.Buffer(dist.group.WORLD, nodes=TWO_NODES)
    cases.check_layers(buffer)
    check_replays(cases.low_latency_layer, buffer, buffer.rank)
    check_replays(cases.padded_layer, buffer, buffer.rank)
    cases.check_low_latency_layouts(buffer)
    cases.check_errors(buffer)


if __name__ == "__main__":
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    dist.init_process_group("nccl")
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"{name} passed\n", end="", flush=True)
    dist.destroy_process_group()
