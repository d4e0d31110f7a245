"""Sparse MLA as the plain formula over all keys, and the accuracy that the library promises."""

from math import inf

import torch


def pick_counts(indices, keys, lengths, causal, q_offset, kv_stride):
    """How often each query counts each row: [B, S, G, N] from indices [B, S, G, K]."""
    batch, queries, _, picks = indices.shape
    device = indices.device
    indices = indices.long()
    counted = (indices >= 0) & (indices < keys)
    if lengths is not None:
        counted &= torch.arange(picks, device=device) < lengths.reshape(batch, queries, 1, 1)
    if causal:
        offset = torch.as_tensor(keys - queries if q_offset is None else q_offset, device=device)
        position = offset.reshape(-1, 1) + torch.arange(queries, device=device)
        counted &= (indices + 1) * kv_stride - 1 <= position[:, :, None, None]
    counts = torch.zeros(*indices.shape[:3], keys, device=device)
    return counts.scatter_add_(3, indices.clamp(0, keys - 1), counted.float())


def attention(
    q,
    kv,
    indices,
    *,
    scale=None,
    value_dim=512,
    lengths=None,
    sink=None,
    causal=False,
    q_offset=None,
    kv_stride=1,
    batch_invariant=False,
    precision=torch.float64,
):
    """(out, lse, max_logits), with products in `precision` and a softmax of at least float32."""
    rows, heads = q.shape[:-1], q.shape[-2]
    if q.dim() == 3:
        q, kv, indices = q[None], kv[None], indices[None]
    kv, indices = (x if x.dim() == 4 else x[:, :, None] for x in (kv, indices))
    wide = torch.promote_types(precision, torch.float32)
    counts = pick_counts(indices, kv.shape[1], lengths, causal, q_offset, kv_stride)[..., None, :]
    q, kv = q.to(precision).unflatten(2, (kv.shape[2], -1)), kv.to(precision)

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.einsum("bsghd,bngd->bsghn", q, kv).to(wide) * scale
    max_logits = scores.masked_fill(counts == 0, -inf).amax(-1)
    logits = scores + counts.to(wide).log()
    lse = logits.logsumexp(-1)
    if sink is not None:
        lse = torch.logaddexp(lse, sink.to(wide).reshape(-1, heads // kv.shape[2]))
    weights = (logits - lse[..., None]).exp().nan_to_num(0).to(precision)
    out = torch.einsum("bsghn,bngd->bsghd", weights, kv[..., :value_dim])
    return out.reshape(*rows, value_dim), lse.reshape(rows), max_logits.reshape(rows)


def as_sparse(q, kv, kv_lengths, causal):
    """The arguments of `attention` for dense MLA of `q [B, S, H, D]` over `kv [B, N, D]`."""
    every = torch.arange(kv.shape[1], device=q.device).expand(*q.shape[:2], -1)
    lengths, q_offset = kv_lengths[:, None].expand(q.shape[:2]), kv_lengths - q.shape[1]
    return {
        "q": q,
        "kv": kv,
        "indices": every,
        "lengths": lengths,
        "causal": causal,
        "q_offset": q_offset,
    }


def assert_logs_close(actual, expected):
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    close = (actual - expected).abs() <= 1e-3 * expected.abs().clamp(min=1)
    assert torch.where(expected.isfinite(), close, actual == expected).all()


def assert_out_accurate(out, arguments):
    exact = attention(**arguments)[0]
    dtype = arguments["q"].dtype
    assert (out.dtype, out.shape, out.device) == (dtype, exact.shape, exact.device)
    plain = attention(**arguments, precision=dtype)[0]
    unit = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max() + unit * exact.abs().max()


def assert_accurate(result, arguments):
    """`result` is what `sparse_mla(**arguments)` gave."""
    out, lse = result
    assert_out_accurate(out, arguments)
    assert_logs_close(lse, attention(**arguments)[1])
