"""Block masks against PyTorch's, and the ready masks."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention as flex

import sparsetile as st
from flex_cases import HEADS, PAIRS, assert_as_pytorch, dilated, make_qkv, soft_cap
from support import assert_same_bits


def kinds_of(function, batch, heads, queries, keys, block, device="cpu", offset=0):
    """From every pair of the mask."""

    def moved(b, h, q, kv):
        return function(b, h, q + offset, kv)

    pairs = flex.create_mask(moved, batch, heads, queries, keys, device).float()
    pool = torch.nn.MaxPool2d(block, ceil_mode=True)
    return (pool(pairs) + 1 - pool(1 - pairs)).to(torch.int8)


@pytest.mark.parametrize("name", PAIRS)
def test_blocks_are_those_of_every_pair(name, device):
    function = PAIRS[name](device)[0]
    like = torch.empty(0, device=device)
    for block in (16, (32, 64), (256, 128)):
        mask = st.block_mask(function, 2, HEADS, 301, 389, block=block, like=like)
        expected = kinds_of(function, 2, HEADS, 301, 389, block, device, offset=88)
        assert_same_bits([mask.to_blocks()], [expected])
        assert mask.to_blocks().device == like.device
        assert mask.density == pytest.approx((expected > 0).float().mean().item())


IDS = torch.arange(2 * 96).view(2, 96) // 40
PREFIXES = torch.tensor([50, 3])


@pytest.mark.parametrize(
    ("ready", "written"),
    [
        (st.masks.causal(), lambda b, h, q, kv: q >= kv),
        (st.masks.sliding_window(33), lambda b, h, q, kv: (kv <= q) & (kv >= q - 32)),
        (st.masks.document(IDS[0].numpy()), lambda b, h, q, kv: q // 40 == kv // 40),
        (st.masks.document(IDS), lambda b, h, q, kv: (96 * b + q) // 40 == (96 * b + kv) // 40),
        (st.masks.prefix(32) | st.masks.causal(), lambda b, h, q, kv: (kv < 32) | (q >= kv)),
        (
            (lambda b, h, q, kv: q >= 20) & st.masks.prefix(PREFIXES),
            lambda b, h, q, kv: (q >= 20) & (kv < PREFIXES[b]),
        ),
    ],
)
def test_ready_masks(ready, written):
    mask = st.block_mask(ready, 2, None, 96, 96, block=16, like=IDS)
    assert_same_bits([mask.to_blocks()], [kinds_of(written, 2, 1, 96, 96, 16)])


def test_printing_shows_the_blocks():
    mask = st.block_mask(st.masks.causal(), None, None, 48, 48, block=16)
    assert str(mask).splitlines()[1:4] == ["+ . .", "# + .", "# # +"]
    assert (mask.shape, mask.block) == ((1, 1, 48, 48), (16, 16))
    assert isinstance(mask.to_blocks(), np.ndarray)
    assert str(copy.deepcopy(mask)) == str(mask)


def test_numpy_bools_serve_as_blocks_and_as_tables():
    blocks = np.array([[True, False, True], [False, False, True]])
    listed = st.BlockMask.from_blocks(blocks[None, None], 32, 48, block=16)
    looked_up = st.block_mask(
        lambda b, h, q, kv: st.table(blocks)[q // 16, kv // 16], 1, 1, 32, 48, block=16, q_offset=0
    )
    for mask in (listed, looked_up):
        np.testing.assert_array_equal(mask.to_blocks()[0, 0], 2 * blocks)


def test_a_block_that_is_left_out_is_masked(device):
    q, k, v = make_qkv(device, 300, 270)
    blocks = torch.rand(2, 1, 3, 3, generator=torch.Generator().manual_seed(1)).to(device) < 0.6
    blocks[0, 0, 1] = False

    def listed(b, h, q_idx, kv_idx):
        return blocks[b, 0, q_idx // 128, kv_idx // 128]

    mask = st.BlockMask.from_blocks(blocks, 300, 270)
    assert_as_pytorch(st.attention(q, k, v, mask=mask), q, k, v, listed)
    mask = st.BlockMask.from_blocks(blocks, 300, 270, fn=dilated)
    result = st.attention(q, k, v, mask=mask, score=soft_cap, q_offset=0)
    assert_as_pytorch(result, q, k, v, flex.and_masks(listed, dilated), soft_cap)


@pytest.mark.parametrize("block", [32, (128, 64), 512])
def test_from_flex_keeps_the_lists(block, device):
    function = PAIRS["prefix, bias table"](device)[0]
    theirs = flex.create_block_mask(function, 2, None, 1024, 1536, device, block)
    expected = kinds_of(function, 2, 1, 1024, 1536, block, device)
    if block == 512:
        expected = expected.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_same_bits([st.BlockMask.from_flex(theirs).to_blocks()], [expected])


@pytest.mark.parametrize("block", [(256, 128), (256, 64)])
def test_masks_built_for_flash_attention_4_on_blackwell(block, device):
    q, k, v = make_qkv(device, 390, 400)
    function = PAIRS["prefix, bias table"](device)[0]
    theirs = flex.create_block_mask(function, 2, None, 390, 400, device, block)
    mask = st.BlockMask.from_flex(theirs)
    assert mask.block == block
    assert_as_pytorch(st.attention(q, k, v, mask=mask), q, k, v, function)


def test_from_flex_takes_lists_without_a_function():
    counts, columns = torch.tensor([1, 0, 2]).int(), torch.tensor([[2, 0], [1, 1], [3, 0]]).int()
    theirs = flex.BlockMask.from_kv_blocks(
        counts, columns, BLOCK_SIZE=16, seq_lengths=(40, 60), compute_q_blocks=False
    )
    blocks = st.BlockMask.from_flex(theirs).to_blocks()
    assert blocks.tolist() == [[[[0, 0, 2, 0], [0, 0, 0, 0], [2, 0, 0, 2]]]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.block_mask(None, 1, 1, 16, 16), "fn is of type NoneType"),
        (lambda: st.block_mask(dilated, 1, 1, 16, 16, block=48), "16, 32, 64, 128 or 256"),
        (lambda: st.block_mask(dilated, 1, 1, 16, 16, block=(16,) * 3), r"\(rows, columns\)"),
        (lambda: st.block_mask(dilated, 1, 1, -1, 16), "-1 queries"),
        (lambda: st.block_mask(dilated, 1, 1, 16.0, 16), "Lq is of type float"),
        (lambda: st.block_mask(dilated, 1, 1, 16, 16, like="cuda"), "like is of type str"),
        (lambda: st.BlockMask.from_blocks(torch.ones(2, 2).bool(), 256, 256), "B or 1"),
        (lambda: st.BlockMask.from_blocks(torch.ones(1, 1, 2, 2).bool(), 256, 257), "1, 1, 2, 3"),
        (lambda: st.BlockMask.from_blocks(torch.ones(1, 1, 2, 2), 256, 256), "expected bool"),
        (lambda: st.BlockMask.from_flex(dilated), "FlexAttention's BlockMask"),
        (lambda: st.masks.sliding_window(0), "at least 1"),
        (lambda: st.masks.document([0, 0, 1]), "expected an array"),
        (lambda: st.masks.document(IDS[None]), r"\[L\] or \[B, L\]"),
        (lambda: st.masks.prefix(IDS), r"a number or \[B\]"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(st.InvalidArgument, match=message):
        make()
