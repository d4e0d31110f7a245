"""Pages built from their byte layouts alone, and the indexer as its plain formula."""

from math import inf

import torch

import sparsetile as st

E4M3 = torch.float8_e4m3fn
# The numbers in a row, those of them that are quantised, and how many of these share a scale.
FP8_FORMATS = {"fp8_v32": (576, 512, 128), "fp8_v4": (512, 448, 64), "fp8_index": (128, 128, 128)}


def random(device, *shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def random_integers(device, low, high, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int32).to(device)


def encode(rows, format):
    """`rows [pages, n, D]` as bytes `[pages, n, 1, width]`, and the values that those stand for."""
    _, quantised, group = FP8_FORMATS[format]
    groups = rows[..., :quantised].double().unflatten(-1, (-1, group))
    exponents = (groups.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil()
    scales = exponents.exp2()
    codes = (groups / scales[..., None]).float().to(E4M3)
    rest = rows[..., quantised:].bfloat16()
    values = torch.cat([(codes.double() * scales[..., None]).flatten(-2).bfloat16(), rest], -1)

    codes, scales = codes.flatten(-2).view(torch.uint8), scales.float().view(torch.uint8)
    if format == "fp8_index":
        runs = [codes, scales]
    elif format == "fp8_v32":
        runs = [torch.cat([codes, scales, rest.view(torch.uint8)], -1)]
    else:
        exponents = torch.nn.functional.pad((exponents + 127).to(torch.uint8), (0, 1))
        runs = [torch.cat([codes, rest.view(torch.uint8)], -1), exponents]
    data = torch.cat([run.flatten(1) for run in runs], 1)
    return data.view(*rows.shape[:2], 1, -1), values


def make_pages(device, format, count=6, page_size=16, width=576, seed=0):
    """Full pages as engines hold them, and their values by slot. `width` is for plain ones."""
    width = FP8_FORMATS[format][0] if format in FP8_FORMATS else width
    rows = random("cpu", count, page_size, width, seed=seed)
    data, values = (rows[:, :, None].clone(), rows) if format == "plain" else encode(rows, format)
    return st.Pages(data.to(device), format), values.flatten(0, 1).to(device)


def shuffled_table(device, batch, pages_each):
    order = torch.randperm(batch * pages_each, generator=torch.Generator().manual_seed(1))
    return order.int().view(batch, pages_each).to(device)


def by_sequence(values, block_table, page_size):
    """`[B, P * page_size, D]` from values by slot."""
    return values.unflatten(0, (-1, page_size))[block_table.long()].flatten(1, 2)


def assert_scores_accurate(scores, q, keys, weights, starts=None, ends=None, clean=True):
    """`keys` is `[N, D]` or `[B, N, D]`, with its scales applied."""
    keys = keys.double().transpose(-1, -2)
    keys = keys[:, None] if keys.dim() == 3 else keys
    q, weights = q.double(), weights.double()[..., None]
    exact = (weights * (q @ keys).relu()).sum(-2)
    magnitude = (weights.abs() * (q.abs() @ keys.abs())).sum(-2)
    assert (scores.dtype, scores.shape) == (torch.float32, exact.shape)

    columns = torch.arange(exact.shape[-1], device=q.device)
    inside = torch.ones_like(exact, dtype=torch.bool)
    if starts is not None:
        inside &= columns >= starts[..., None]
    if ends is not None:
        inside &= columns < ends[..., None]
    assert ((scores - exact).abs() <= 2**-9 * magnitude)[inside].all()
    assert not clean or (scores[~inside] == -inf).all()


def sorted_picks(scores, k):
    """`top_k` by a stable sort of rows that are at least `k` long."""
    values, order = scores.float().sort(descending=True, stable=True)
    absent = scores.shape[-1]
    picks = order[..., :k].masked_fill(values[..., :k] == -inf, absent).sort().values
    return picks.masked_fill(picks == absent, -1).int()
