"""Attention of one sequence as the plain formula, and pages to hold its keys."""

from math import inf, nan

import torch

from reference import assert_logs_close

E4M3 = torch.float8_e4m3fn


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def distances(queries, keys):
    """How far each key lies before each query, when the last of both stand together."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def _attend(q, k, v, visible, dtype, scale=None, softcap=0, bias=0, sink=None):
    wide = torch.promote_types(dtype, torch.float32)
    k, v = (x.cpu().to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    x = torch.einsum("qhd,khd->hqk", q.cpu().to(dtype), k).to(wide) * (scale or q.shape[2] ** -0.5)
    x = (softcap * torch.tanh(x / softcap) if softcap else x) + bias
    x = x.masked_fill(~visible, -inf)
    lse = x.logsumexp(-1)
    if sink is not None:
        lse = torch.logaddexp(lse, sink.cpu().to(wide)[:, None])
    weights = (x - lse[..., None]).exp().nan_to_num(0).to(dtype)
    return torch.einsum("hqk,khd->qhd", weights, v), lse.T


def assert_sequence(out, lse, q, k, v, visible=None, **options):
    """`q [S, H, D]` over `k [L, Hkv, D]`, by the accuracy rule. `lse` is `[S, H]`, or None."""
    if visible is None:
        visible = torch.ones(len(q), len(k), dtype=torch.bool)
    exact, exact_lse = _attend(q, k, v, visible, torch.float64, **options)
    plain = _attend(q, k, v, visible, out.dtype, **options)[0]
    unit = 1e-5 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps
    assert out.shape == exact.shape
    allowed = 2 * (plain - exact).abs().max() + unit * exact.abs().max()
    assert (out.cpu() - exact).abs().max() <= allowed
    if lse is not None:
        assert_logs_close(lse.cpu(), exact_lse)


def in_pages(arrays, lengths, page_size):
    """Each of `arrays [B, L, Hkv, D]` as shuffled pages with NaN past the lengths, and a table."""
    batch, keys = arrays[0].shape[:2]
    table = torch.randperm(batch * keys // page_size).view(batch, -1)
    pools = []
    for array in arrays:
        rows = array.cpu().float()
        rows[torch.arange(keys) >= torch.tensor(lengths)[:, None]] = nan
        pages = rows.view(-1, page_size, *array.shape[2:])[table.flatten().argsort()]
        pools.append(pages.to(array.device, array.dtype))
    return *pools, table.to(arrays[0].device, torch.int32)
