"""Dispatch and combine between threads. The C++ tests cover routings and topologies."""

import copy
import time
from functools import partial

import numpy as np
import pytest
import torch

import sparsetile as st
from moe_cases import (
    HIDDEN,
    SIZES,
    TWO_NODES,
    assert_layer_is_right,
    dequantised,
    in_threads,
    layer,
    layer_output,
    rows_for,
    run_experts,
    tokens_of,
    torch_groups,
)
from sparsetile.moe import _torch_launcher
from support import BareArray, from_numpy, stall, to_jax, to_numpy

LIKE = torch.empty(0, dtype=torch.bfloat16)


def make_group(device="cpu", n=4, **options):
    options = {"nodes": TWO_NODES if n == 4 else None, "timeout": 20, **SIZES, **options}
    return st.moe.local_group(n, like=LIKE.to(device), **options)


@pytest.mark.parametrize("fp8", [False, True])
def test_rows_arrive_by_expert_and_sums_return(device, fp8):
    everyone = [tokens_of(rank, device) for rank in range(4)]

    def run(rank):
        got = rank.dispatch(*everyone[rank.index], fp8=fp8)
        rows = dequantised(got.rows, got.scales) if fp8 else got.rows
        if fp8:
            assert got.scales.stride() == (1, rank.capacity + -rank.capacity % 4)
        for e, expert in enumerate(rank.local_experts):
            start, end = int(got.expert_starts[e]), int(got.expert_ends[e])
            assert start % 3 == 0
            assert torch.equal(rows[start:end].cpu(), rows_for(expert, everyone))
        y = rank.combine(run_experts(rank, got), got)
        assert torch.equal(y.double().cpu(), layer_output(*everyone[rank.index]))

        _, ids, _ = everyone[rank.index]
        crossings = int(((ids >= 0) & (ids % 4 // 2 != rank.nodes[rank.index])).any(1).sum())
        sent = rank.traffic()
        assert sent.dispatch_payload_bytes == crossings * (HIDDEN + 16 if fp8 else 2 * HIDDEN)
        assert sent.dispatch_wire_bytes > sent.dispatch_payload_bytes

    in_threads(run, make_group(device, align=3, placement=[0, 1, 2, 3] * 2))


@pytest.mark.parametrize("convert", [to_numpy, to_jax, BareArray])
@pytest.mark.parametrize("fp8", [False, True])
def test_other_kinds_of_array(convert, fp8):
    (rank,) = st.moe.local_group(1, like=convert(LIKE.new_empty(1)), **SIZES)
    x, ids, weights = tokens_of(0)
    got = rank.dispatch(convert(x), convert(ids.int()), convert(weights), fp8=fp8)
    assert str(got.rows.dtype).endswith("float8_e4m3fn" if fp8 else "bfloat16")
    ones = torch.ones(rank.capacity, HIDDEN, dtype=torch.bfloat16)
    y = rank.combine(convert(ones), got)
    y = y if isinstance(y, torch.Tensor) else from_numpy(np.asarray(y))
    assert torch.equal(y[:, 0].float(), (weights * (ids >= 0)).sum(1))


def test_quantised_tokens_tags_late_weights_and_reused_results(device):
    def run(rank):
        x, ids, weights = tokens_of(rank.index, device)
        pair = (2 * x).to(torch.float8_e4m3fn), torch.full((len(x), 4), 0.5, device=device)
        tags = x[:, :2].int()
        first = rank.dispatch(pair, ids, weights, tags=tags)
        got = rank.dispatch(pair, ids, 0 * weights, tags=tags, out=first)
        assert got.rows is first.rows
        used = int(got.expert_ends[-1])
        assert torch.equal(got.tags[:used], dequantised(got.rows, got.scales)[:used, :2].int())
        out = torch.empty_like(x)
        late = rank.route(ids, weights, got)
        assert rank.combine(run_experts(rank, got)[:used], late, out=out) is out
        assert torch.equal(out.double().cpu(), layer_output(x, ids, weights))

    in_threads(run, make_group(device, tag_words=2))


def test_two_dispatches_in_flight(device):
    def run(rank):
        batches = [tokens_of(rank.index, device, seed) for seed in (1, 2)]
        results = [rank.dispatch(*tokens) for tokens in batches]
        for tokens, got in zip(batches[::-1], results[::-1], strict=True):
            y = rank.combine(run_experts(rank, got), got)
            assert torch.equal(y.double().cpu(), layer_output(*tokens))

    in_threads(run, make_group(device))


def spoilt_dispatch(**changes):
    def call(rank, x, ids, weights):
        arguments = {"x": x, "expert_ids": ids, "weights": weights}
        changed = {name: change(arguments.get(name)) for name, change in changes.items()}
        rank.dispatch(**arguments | changed)

    return call


def spoilt_combine(change):
    def call(rank, *tokens):
        got = rank.dispatch(*tokens)
        rank.combine(change(got.rows), got)

    return call


def too_many_tokens(rank, x, ids, weights):
    rank.dispatch(*tokens_of(0, x.device, count=13))


# Python, the binding and the library each refuse some of them.
BAD_CALLS = {
    "x is of type list": spoilt_dispatch(x=lambda x: [1.0]),
    "fp8 is of type str": spoilt_dispatch(fp8=lambda _: "yes"),
    "out is of type int": spoilt_dispatch(out=lambda _: 3),
    "weights is missing": spoilt_dispatch(weights=lambda _: None),
    "weights is uint16": spoilt_dispatch(weights=lambda w: w.to(torch.uint16)),
    "x requires a gradient": spoilt_dispatch(x=lambda x: x.clone().requires_grad_()),
    "x has shape": spoilt_dispatch(x=lambda x: x[:, :100]),
    "rank 1 has 13 tokens": too_many_tokens,
    "expert_rows is of type NoneType": spoilt_combine(lambda rows: None),
    "is float32, expected bfloat16": spoilt_combine(lambda rows: rows.float()),
}


def test_one_ranks_bad_call_is_an_error_on_all_and_the_group_goes_on(device):
    def run(rank):
        tokens = tokens_of(rank.index, device)
        for message, call in BAD_CALLS.items():
            if rank.index == 1:
                with pytest.raises(st.InvalidArgument, match=message):
                    call(rank, *tokens)
            else:
                with pytest.raises(st.InvalidArgument, match="rank 1 "):  # noqa: PT012
                    layer(rank, *tokens)
                    rank.check()
            assert_layer_is_right(rank, device)

    in_threads(run, make_group(device))


def test_a_rank_that_has_left_is_named(device):
    ranks = make_group(device)
    ranks[3].close()
    with pytest.raises(st.InvalidArgument, match="the rank is closed"):
        ranks[3].dispatch(*tokens_of(3, device))

    def run(rank):
        for _ in range(2):
            with pytest.raises(st.Timeout, match="rank 3 "):
                assert_layer_is_right(rank, device)

    in_threads(run, ranks[:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "ranks is 0"),
        ({"n": -(2**40)}, "n holds"),
        ({"hidden": 1.5}, "hidden is of type float"),
        ({"nodes": [0, 1]}, "nodes has 2 entries"),
        ({"nodes": []}, "nodes is empty"),
        ({"placement": [9] * 8}, r"placement\[0\] is 9"),
        ({"timeout": "long"}, "timeout is of type str"),
        ({"node": 1}, "node is not an option"),
        ({"like": None}, "like is of type NoneType"),
        ({"like": LIKE.to("meta")}, "like is on meta"),
        ({"like": LIKE.int()}, "the type is int32"),
        ({"like": [LIKE] * 3}, "like has 3 arrays"),
        ({"like": [LIKE] * 3 + [LIKE.half()]}, "like's arrays differ"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(st.InvalidArgument, match=f"local_group: {message}"):
        st.moe.local_group(**{"n": 4, "like": LIKE, **SIZES, **options})


def test_group_bytes_counts_the_results(device):
    like = LIKE.to(device)
    need = st.moe.group_bytes(1, like=like, **SIZES)
    (rank,) = st.moe.local_group(1, like=[like], **SIZES)
    got = rank.dispatch(*tokens_of(0, device))
    arrays = got.rows, got.expert_starts, got.expert_ends, got.routes
    assert need.results == sum(array.nbytes for array in arrays)
    assert need == need.buffers + need.results > need.results
    assert st.moe.group_bytes(4, **SIZES, fp8_only=True).results < st.moe.group_bytes(4, **SIZES)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.copy(rank)


@pytest.mark.parametrize("fp8", [False, True])
def test_the_layer_compiles(device, fp8):
    (rank,) = make_group(device, 1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for seed in range(2):
        tokens = tokens_of(0, device, seed)
        assert torch.equal(compiled(rank, *tokens, fp8=fp8).double().cpu(), layer_output(*tokens))


def test_a_torch_group_on_the_cpu():
    def run(group):
        def join(**options):
            return st.moe.join(group, **{"like": LIKE, "nodes": TWO_NODES, **SIZES, **options})

        odd = group.rank() == 2
        with pytest.raises(st.InvalidArgument, match="hidden is 64 on rank 2"):
            join(hidden=64 if odd else HIDDEN)
        with pytest.raises(st.InvalidArgument, match="align is of type" if odd else "rank 2 could"):
            join(align="x" if odd else 1)
        with join() as rank:
            assert_layer_is_right(rank)
            assert_layer_is_right(rank, fp8=True)
            if not odd:
                with pytest.raises(st.Timeout, match="dispatch: gloo: rank 2 has gone"):
                    assert_layer_is_right(rank)

    in_threads(run, torch_groups(4))


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(st.Timeout, match="join: rank 1 has gone"):
        st.moe.join(torch_groups(2)[0], like=LIKE, timeout=0.05, **SIZES)
    with pytest.raises(st.InvalidArgument, match="join: group is of type str"):
        st.moe.join("world", like=LIKE, **SIZES)


def test_setting_up_may_outlast_the_timeout(monkeypatch):
    gather = _torch_launcher._Peers.gather

    def slow_second_step(peers, *arguments):
        if (peers.rank, peers._gathers) == (1, 1):
            time.sleep(1.2)
        gather(peers, *arguments)

    monkeypatch.setattr(_torch_launcher._Peers, "gather", slow_second_step)
    join = partial(st.moe.join, like=LIKE, timeout=1, **SIZES)
    assert [rank.index for rank in in_threads(join, torch_groups(2))] == [0, 1]


@pytest.mark.gpu
def test_eight_ranks_replay_graphs_with_new_routing():
    ranks = make_group("cuda", 8, nodes=[0] * 4 + [1] * 4, max_sms=8)
    inputs = [tokens_of(rank.index, "cuda") for rank in ranks]
    in_threads(lambda rank: assert_layer_is_right(rank, "cuda", fp8=True), ranks)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in ranks], []
    for rank, graph, tokens in zip(ranks, graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append(layer(rank, *tokens, fp8=True))
    streams = [torch.cuda.Stream() for _ in ranks]
    for seed in range(1, 4):
        for index, tokens in enumerate(inputs):
            for held, new in zip(tokens, tokens_of(index, "cuda", seed), strict=True):
                held.copy_(new)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for rank, y, tokens in zip(ranks, outputs, inputs, strict=True):
            rank.check()
            assert torch.equal(y.double().cpu(), layer_output(*tokens))


@pytest.mark.gpu
def test_calls_are_ordered_by_the_current_stream():
    def run(rank):
        x, ids, weights = tokens_of(rank.index, "cuda")
        expected = layer_output(x, ids, weights)
        stream, reader = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            stall()
            got = rank.dispatch(late.copy_(x), ids, weights)
            del late
            torch.full_like(x, torch.nan)  # In the freed memory.
            y = rank.combine(run_experts(rank, got), got)
        with torch.cuda.stream(reader):
            reader.wait_stream(stream)
            assert torch.equal(y.double().cpu(), expected)
        rank.check()

    in_threads(run, make_group("cuda"))
