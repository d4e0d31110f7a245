"""What each rank of four checks of a Buffer, whether it is a thread or a process."""

import pytest
import torch

import sparsetile as st
from moe_cases import (
    EXPERTS,
    HIDDEN,
    MAX_TOKENS,
    dequantised,
    layer_output,
    rows_for,
    tokens_of,
)
from sparsetile.compat import deep_ep

RANKS = 4
LOCAL = EXPERTS // RANKS


def dispatch(buffer, x, ids, weights, overlap=False, **options):
    """As vLLM and SGLang make the two calls."""
    previous = deep_ep.Buffer.capture() if overlap else None
    streams = {"async_finish": overlap, "allocate_on_comm_stream": overlap}
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids, EXPERTS, previous_event=previous, **streams
    )
    *results, event = buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=weights,
        config=deep_ep.Buffer.get_dispatch_config(RANKS),
        previous_event=event if overlap else None,
        **streams,
        **options,
    )
    event.current_stream_wait()
    return results


def local_sums(buffer, rows, ids, weights):
    factors = (weights * (ids >= 0) * (buffer.rank * LOCAL + ids + 1)).sum(1, keepdim=True)
    return (rows * factors).bfloat16()


def check_layout(buffer):
    _, ids, _ = tokens_of(buffer.rank, buffer.device)
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    choices = ids.tolist()
    homes = [{expert // LOCAL for expert in row if expert >= 0} for row in choices]
    assert in_rank.tolist() == [[rank in home for rank in range(RANKS)] for home in homes]
    assert per_rank.tolist() == [sum(rank in home for home in homes) for rank in range(RANKS)]
    assert per_node.tolist() == [sum(bool(home & n) for home in homes) for n in ({0, 1}, {2, 3})]
    assert per_expert.tolist() == [sum(row.count(e) for row in choices) for e in range(EXPERTS)]
    assert per_rank.dtype == per_node.dtype == per_expert.dtype == torch.int32


def check_normal_mode(buffer, overlap=False, count=None):
    everyone = [tokens_of(rank, buffer.device, count=count) for rank in range(RANKS)]
    x, ids, weights = everyone[buffer.rank]
    rows, local_ids, local_weights, counts, handle = dispatch(
        buffer, x, ids, weights, overlap, expert_alignment=4
    )

    all_x, all_ids, all_weights = map(torch.cat, zip(*everyone, strict=True))
    here = all_ids // LOCAL == buffer.rank
    sent = here.any(1)
    assert torch.equal(rows, all_x[sent])
    assert torch.equal(local_ids, torch.where(here, all_ids % LOCAL, -1)[sent])
    assert torch.equal(local_weights, (all_weights * here)[sent])
    assert counts == [-(-int((local_ids == e).sum()) // 4) * 4 for e in range(LOCAL)]

    sums = local_sums(buffer, rows, local_ids, local_weights)
    y, total, event = buffer.combine(sums, handle, local_weights, (x, x), async_finish=overlap)
    event.current_stream_wait()
    assert torch.equal(y.double().cpu(), layer_output(x, ids, weights) + 2 * x.cpu())
    assert torch.equal(total, weights * (ids >= 0))

    pair = (2 * x).to(torch.float8_e4m3fn), torch.full((len(x), 4), 0.5, device=x.device)
    again, *rest, _ = buffer.dispatch(pair, handle)
    assert rest == [None] * 4
    assert torch.equal(dequantised(*again), rows)
    buffer.check()


def padded_layer(buffer, x, ids, weights):
    worst = RANKS * MAX_TOKENS
    rows, ids, weights, counts, handle = dispatch(buffer, x, ids, weights, num_worst_tokens=worst)
    assert (len(rows), counts) == (worst, [])
    return buffer.combine(local_sums(buffer, rows, ids, weights), handle)[0]


def low_latency_layer(buffer, x, ids, weights):
    (rows, scales), _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, MAX_TOKENS, EXPERTS, return_recv_hook=True
    )
    hook()
    factors = buffer.rank * LOCAL + 1 + torch.arange(LOCAL, device=x.device)
    sums = dequantised(rows, scales) * factors[:, None, None]
    y, event, _ = buffer.low_latency_combine(sums, ids, weights, handle, async_finish=True)
    event.current_stream_wait()
    return y


def check_layers(buffer):
    tokens = tokens_of(buffer.rank, buffer.device)
    for layer in (padded_layer, low_latency_layer):
        assert torch.equal(layer(buffer, *tokens).double().cpu(), layer_output(*tokens))
    buffer.check()


def check_low_latency_layouts(buffer, use_fp8=True):
    everyone = [tokens_of(rank, buffer.device) for rank in range(RANKS)]
    x, ids, weights = everyone[buffer.rank]
    stats = torch.ones(LOCAL, dtype=torch.int32, device=buffer.device)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        x, ids, MAX_TOKENS, EXPERTS, stats, use_fp8=use_fp8, round_scale=True, use_ue8m0=use_fp8
    )
    room = RANKS * MAX_TOKENS
    if use_fp8:
        rows, packed = rows
        assert (packed.shape, packed.stride(1)) == ((LOCAL, room, HIDDEN // 512), 1)
        exponents = packed[..., None] >> torch.arange(0, 32, 8, device=buffer.device) & 255
        rows = dequantised(rows, (exponents.flatten(2).int() << 23).view(torch.float32))
    assert rows.shape == (LOCAL, room, HIDDEN)
    assert torch.equal(stats, counts + 1)
    for e, count in enumerate(counts.tolist()):
        assert torch.equal(rows[e, :count].cpu(), rows_for(buffer.rank * LOCAL + e, everyone))

    buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
    out = torch.empty_like(x)
    y, _, _ = buffer.low_latency_combine(0 * rows, ids, weights, handle, zero_copy=True, out=out)
    assert y is out
    assert torch.equal(y.float(), x * (weights * (ids >= 0)).sum(1, keepdim=True))


def check_errors(buffer):
    x, ids, weights = tokens_of(buffer.rank, buffer.device)
    odd = buffer.rank == 1
    with pytest.raises(st.InvalidArgument, match="hidden is 128 on rank 1"):
        dispatch(buffer, x[:, :128] if odd else x, ids, weights)
    with pytest.raises(st.InvalidArgument, match="topk_weights is of" if odd else "rank 1 refused"):
        dispatch(buffer, x, ids, None if odd else weights)
    with pytest.raises(st.InvalidArgument, match="expected at most num_worst_tokens, 1"):
        dispatch(buffer, x, ids, weights, num_worst_tokens=1)
    check_layers(buffer)
    with pytest.raises(st.InvalidArgument, match="x is of type" if odd else "rank 1 "):  # noqa: PT012
        buffer.low_latency_dispatch(None if odd else x, ids, MAX_TOKENS, EXPERTS)
        buffer.check()
    check_layers(buffer)
