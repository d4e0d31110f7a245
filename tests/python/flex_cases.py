"""Functions as they are written for FlexAttention, and PyTorch's own results for them.

On the GPU each distinct function, type and head size is a kernel to compile, so the tests there
keep to `PAIRS` in bfloat16 at a head size of 64.
"""

from unittest.mock import patch

import torch
import torch.nn.attention.flex_attention as flex

from reference import assert_logs_close

HEADS = 4
LONGEST = 400


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def document(ids):
    def same_document(b, h, q_idx, kv_idx):
        return ids[q_idx] == ids[kv_idx]

    return flex.and_masks(causal, same_document)


def prefix_lm(lengths):
    def in_prefix(b, h, q_idx, kv_idx):
        return kv_idx < lengths[b]

    return flex.or_masks(in_prefix, causal)


def dilated(b, h, q_idx, kv_idx):
    distance = torch.abs(q_idx - kv_idx)
    return (distance <= 40 * (h + 1)) & (distance % 3 == 0)


def neighbourhood(width=20, height=20, side=7):
    def to_xy(idx):
        return idx // width, idx % width

    def near(b, h, q_idx, kv_idx):
        (q_x, q_y), (kv_x, kv_y) = to_xy(q_idx), to_xy(kv_idx)
        centre_x = q_x.clamp(side // 2, height - 1 - side // 2)
        centre_y = q_y.clamp(side // 2, width - 1 - side // 2)
        return ((centre_x - kv_x).abs() <= side // 2) & ((centre_y - kv_y).abs() <= side // 2)

    return near


def alibi(score, b, h, q_idx, kv_idx):
    slope = torch.exp2(-((h + 1) * 8.0 / HEADS))
    return score + (kv_idx - q_idx) * slope


def biased(bias):
    return lambda score, b, h, q_idx, kv_idx: score + bias[h][q_idx, kv_idx].to(score.dtype)


def soft_cap(score, b, h, q_idx, kv_idx):
    return 1.5 * torch.tanh(score / 1.5)


def document_ids(device, length=70):
    return torch.arange(LONGEST, device=device) // length


def random_bias(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(HEADS, LONGEST, LONGEST, generator=generator).to(device)


PAIRS = {
    "document, ALiBi": lambda device: (document(document_ids(device)), alibi),
    "prefix, bias table": lambda device: (
        prefix_lm(torch.tensor([150, 17], device=device)),
        biased(random_bias(device)),
    ),
    "dilated, soft cap": lambda device: (dilated, soft_cap),
    "neighbourhood": lambda device: (neighbourhood(), None),
}


def make_qkv(device="cpu", queries=200, keys=200, dtype=torch.bfloat16, seed=0):
    """Two sequences, with two query heads for each key head."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(queries, HEADS), (keys, HEADS // 2), (keys, HEADS // 2)]
    return [torch.randn(2, *shape, 64, generator=generator).to(device, dtype) for shape in shapes]


def shifted(function, offset):
    """The function as FlexAttention needs it when the first query stands at `offset`."""
    if function is None:
        return None
    if function.__code__.co_argcount == 4:
        return lambda b, h, q_idx, kv_idx: function(b, h, q_idx + offset, kv_idx)
    return lambda score, b, h, q_idx, kv_idx: function(score, b, h, q_idx + offset, kv_idx)


def pytorch_attention(q, k, v, mask=None, score=None, scale=None):
    """Eager `flex_attention`, in sparsetile's layout."""
    blocks = mask and flex.create_block_mask(mask, len(q), HEADS, q.shape[1], k.shape[1], q.device)
    # The same formula, without a second of torch.compile for each call.
    with patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, create=True):
        out, aux = flex.flex_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            score,
            blocks,
            scale,
            enable_gqa=True,
            return_aux=flex.AuxRequest(lse=True),
        )
    return out.transpose(1, 2), aux.lse.transpose(1, 2)


def assert_as_pytorch(result, q, k, v, mask=None, score=None, scale=None):
    """`result` is within the promised accuracy of PyTorch's in float64."""
    out, lse = result
    exact, exact_lse = pytorch_attention(q.double(), k.double(), v.double(), mask, score, scale)
    plain = pytorch_attention(q, k, v, mask, score, scale)[0]
    assert (out.dtype, out.shape, out.device) == (q.dtype, exact.shape, q.device)
    unit = 1e-5 if q.dtype == torch.float32 else torch.finfo(q.dtype).eps
    assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max() + unit * exact.abs().max()
    assert_logs_close(lse, exact_lse)
