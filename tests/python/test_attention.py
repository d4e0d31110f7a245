"""`attention` and the drop-in for FlexAttention, against PyTorch's own."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention as flex

import sparsetile as st
from flex_cases import (
    HEADS,
    PAIRS,
    alibi,
    assert_as_pytorch,
    causal,
    dilated,
    document,
    document_ids,
    make_qkv,
    pytorch_attention,
    shifted,
    soft_cap,
)
from sparsetile.compat import flex_attention as compat
from support import assert_same_bits, from_numpy, to_numpy


@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (203, 331)])
@pytest.mark.parametrize("name", PAIRS)
def test_functions_written_for_flex_attention_run_unchanged(name, queries, keys, device):
    q, k, v = make_qkv(device, queries, keys)
    mask, score = PAIRS[name](device)
    theirs = flex.create_block_mask(mask, 2, HEADS, queries, keys, device)
    built = st.block_mask(mask, 2, HEADS, queries, keys, q_offset=0, like=q)
    for result in (
        st.attention(q, k, v, mask=mask, score=score, q_offset=0),
        st.attention(q, k, v, mask=built, score=score),
        st.attention(q, k, v, mask=st.BlockMask.from_flex(theirs), score=score),
    ):
        assert_as_pytorch(result, q, k, v, mask, score)


@pytest.mark.parametrize("name", PAIRS)
def test_float32_on_the_cpu(name):
    q, k, v = make_qkv("cpu", 77, 150, torch.float32)
    mask, score = PAIRS[name]("cpu")
    result = st.attention(q, k, v, mask=mask, score=score, q_offset=0, scale=0.2)
    assert_as_pytorch(result, q, k, v, mask, score, scale=0.2)


def test_the_last_query_stands_at_the_last_key_unless_told(device):
    q, k, v = make_qkv(device, 70, 200)
    offsets = torch.tensor([130, 130], device=device)
    for options in (
        {"mask": dilated},
        {"mask": dilated, "q_offset": offsets},
        {"mask": st.block_mask(dilated, None, HEADS, 70, 200, like=q)},
        {"mask": st.block_mask(dilated, 2, HEADS, 70, 200, q_offset=offsets)},
    ):
        result = st.attention(q, k, v, score=soft_cap, **options)
        assert_as_pytorch(result, q, k, v, shifted(dilated, 130), soft_cap)


def test_built_in_options(device):
    q, k, v = make_qkv(device)
    lengths = torch.tensor([200, 90], device=device)
    out = torch.empty_like(q)

    def visible(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (q_idx - kv_idx < 50) & (kv_idx < lengths[b])

    result = st.attention(
        q, k, v, window=50, kv_lengths=lengths, q_offset=0, scale=0.2, batch_invariant=True, out=out
    )
    assert result[0] is out
    assert_as_pytorch(result, q, k, v, visible, scale=0.2)
    assert_as_pytorch(st.attention(q, k, v, causal=True), q, k, v, causal)


def test_softcap_and_sink():
    q, k, v = make_qkv(dtype=torch.float32)
    sink = torch.linspace(2, 6, HEADS)
    out, lse = st.attention(q, k, v, softcap=1.5, sink=sink)
    plain, plain_lse = pytorch_attention(q.double(), k.double(), v.double(), score=soft_cap)
    expected_lse = torch.logaddexp(plain_lse, sink.double())
    torch.testing.assert_close(lse, expected_lse.float())
    torch.testing.assert_close(out, (plain * (plain_lse - expected_lse).exp()[..., None]).float())


def test_ragged_sequences_count_positions_from_their_own_start(device):
    mask, score = PAIRS["document, ALiBi"](device)
    parts = [[x[:1] for x in make_qkv(device, n, n, seed=n)] for n in (150, 1, 77)]
    starts = torch.tensor([0, 150, 151, 228], device=device)
    flat = [torch.cat(arrays, 1)[0] for arrays in zip(*parts, strict=True)]
    for given in (mask, st.block_mask(mask, None, None, 150, 150)):
        result = st.attention(*flat, mask=given, score=score, q_starts=starts, kv_starts=starts)
        pieces = [x[None].split([150, 1, 77], 1) for x in result]
        for part, *piece in zip(parts, *pieces, strict=True):
            assert_as_pytorch(piece, *part, mask, score)


def test_numpy_arrays():
    q, k, v = make_qkv()
    ids, slopes = document_ids("cpu"), torch.linspace(0.1, 0.4, HEADS)

    def attend(convert):
        table = convert(slopes)
        return st.attention(
            *map(convert, (q, k, v[..., :24])),
            mask=st.block_mask(st.masks.document(convert(ids)), None, None, 200, 200),
            score=lambda x, b, h, q, kv: x - st.table(table)[h] * abs(q - kv),
        )

    result = attend(to_numpy)
    assert isinstance(result[0], np.ndarray)
    assert_same_bits(map(from_numpy, result), attend(torch.clone))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mask": torch.ones(200, 200).bool()}, "BlockMask or a function"),
        (lambda: {"mask": flex.create_block_mask(causal, 1, 1, 200, 200, "cpu")}, "from_flex"),
        (lambda: {"mask": st.block_mask(causal, 1, 1, 200, 199)}, "build it again for these"),
        (lambda: {"mask": st.block_mask(causal, 1, 2, 200, 200)}, "H=4"),
        (lambda: {"mask": st.block_mask(dilated, 1, None, 200, 200)}, "reads h"),
        (lambda: {"mask": alibi}, r"mask cannot be traced as a function of \(b, h, q, kv\)"),
        (lambda: {"score": causal}, r"score cannot be traced as a function of \(x, b, h, q, kv\)"),
        (lambda: {"score": lambda x, b, h, q, kv: x if q > kv else 0}, "st.where"),
        (lambda: {"score": 1.0}, "score is of type float"),
        (lambda: {"mask": document(torch.zeros(200, requires_grad=True))}, "requires a gradient"),
        (lambda: {"window": 1.5}, "window is of type float"),
        (lambda: {"v": None}, "v is of type NoneType"),
        (lambda: {"v": torch.ones(()).bfloat16()}, "v has shape"),
    ],
)
def test_bad_arguments(options, message):
    arguments = dict(zip("qkv", make_qkv(), strict=True)) | options()
    with pytest.raises(st.InvalidArgument, match=message):
        st.attention(**arguments)


@pytest.mark.gpu
def test_a_mask_or_a_table_on_another_device():
    q, k, v = make_qkv("cuda")
    with pytest.raises(st.InvalidArgument, match="build it again on cuda"):
        st.attention(q, k, v, mask=st.block_mask(causal, 1, 1, 200, 200, like=q.cpu()))
    with pytest.raises(st.InvalidArgument, match="table of the mask function is on cpu"):
        st.attention(q, k, v, mask=document(document_ids("cpu")))


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_drop_in_has_pytorchs_signatures(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(one.name, one.kind, one.default) for one in parameters]

    ours, theirs = described(compat), described(flex)
    if torch.__version__ >= "2.12":  # Later releases append options.
        theirs = theirs[: len(ours)]
    assert ours == theirs


@pytest.mark.parametrize("module", [compat, flex])
def test_the_drop_in_takes_either_block_mask(module, device):
    q, k, v = make_qkv(device, 131, 290)
    mask, score = PAIRS["prefix, bias table"](device)
    head_major = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    blocks = module.create_block_mask(mask, 2, None, 131, 290, device)
    out, lse = compat.flex_attention(*head_major, score, blocks, 0.2, True, return_lse=True)
    assert out.is_contiguous()
    assert_as_pytorch((out.transpose(1, 2), lse.transpose(1, 2)), q, k, v, mask, score, 0.2)


def test_the_drop_in_follows_pytorchs_conventions():
    q, k, v = make_qkv("cpu", 90, 150)
    views = [x.transpose(1, 2) for x in (q, k[:1], v[:1])]
    request = compat.AuxRequest(lse=True)
    out, aux = compat.flex_attention(*views, alibi, enable_gqa=True, return_aux=request)
    assert out.stride() == views[0].stride()
    shared = [x[:1].expand_as(x) for x in (k, v)]
    assert_as_pytorch((out.transpose(1, 2), aux.lse.transpose(1, 2)), q, *shared, score=alibi)
    assert_same_bits([compat.flex_attention(*views, alibi, enable_gqa=True)], [out])
    with pytest.raises(ValueError, match="enable_gqa=True"):
        compat.flex_attention(*views)
    with pytest.raises(st.Unsupported, match="max_scores"):
        compat.flex_attention(*views, enable_gqa=True, return_aux=flex.AuxRequest(max_scores=True))

    ours, theirs = (one.create_block_mask(causal, 2, 1, 512, 640, "cpu") for one in (compat, flex))
    for name in ("shape", "seq_lengths", "BLOCK_SIZE", "mask_mod"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.to("cpu") is ours
    assert ours.sparsity() == pytest.approx(theirs.sparsity())
    assert_same_bits([ours.to_dense()], [theirs.to_dense()])
