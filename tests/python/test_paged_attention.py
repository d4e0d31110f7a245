"""`attention` over pages."""

import pytest
import torch

import sparsetile as st
from sequence_reference import E4M3, assert_sequence, distances, in_pages, normal
from support import assert_same_bits, from_numpy, to_numpy

STARTS, LENGTHS = [0, 1, 41, 44], [150, 40, 97]


class Step:
    """A decode step, a prefill and a draft, in one call."""

    def __init__(self, device, stored=torch.bfloat16, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.q = normal(device, STARTS[-1], 8, 128, dtype=dtype)
        self.k, self.v = (normal(device, 3, 160, 2, 128, dtype=stored) for _ in "kv")
        k, v, table = in_pages((self.k, self.v), LENGTHS, 16)
        self.arrays = {
            "q": self.q,
            "k": k,
            "v": v,
            "block_table": table,
            "kv_lengths": torch.tensor(LENGTHS, device=device),
            "q_starts": torch.tensor(STARTS, device=device),
        }
        self.scales = (1, 1)
        if stored == E4M3:
            self.scales = (torch.tensor([[0.5], [1.3]]), 0.7)
            self.arrays["k_scale"] = torch.tensor([0.5, 1.3], device=device)
            self.arrays["v_scale"] = torch.tensor(0.7, device=device)

    def check(self, result, rule=lambda distance: distance >= 0):
        for b, length in enumerate(self.arrays["kv_lengths"].tolist()):
            out, lse, q = (x[STARTS[b] : STARTS[b + 1]] for x in (*result, self.q))
            k, v = (
                x[b, :length].cpu().double() * scale
                for x, scale in zip((self.k, self.v), self.scales, strict=True)
            )
            assert_sequence(out, lse, q, k, v, rule(distances(len(q), length)))


@pytest.mark.parametrize("stored", [torch.bfloat16, E4M3])
def test_pages_in_either_order(stored, device):
    step = Step(device, stored)
    step.check(st.attention(**step.arrays, causal=True))
    for name in "kv":
        step.arrays[name] = step.arrays[name].transpose(1, 2).contiguous().transpose(1, 2)
    step.check(st.attention(**step.arrays, causal=True))


@pytest.mark.parametrize("stored", [torch.float32, E4M3])
def test_float32_numpy_arrays(stored):
    step = Step("cpu", stored, torch.float32)
    arrays = {name: to_numpy(array) for name, array in step.arrays.items()}
    step.check([from_numpy(x) for x in st.attention(**arrays, causal=True)])


def test_a_mask_function_sees_positions_in_the_sequence(device):
    step = Step(device)
    result = st.attention(**step.arrays, mask=lambda b, h, q, kv: (q - kv) % 3 == 0)
    step.check(result, lambda distance: distance % 3 == 0)


def test_a_block_mask_need_not_be_as_long_as_the_table(device):
    step = Step(device)
    q = step.q[None, :20]
    mask = st.block_mask(lambda b, h, q, kv: (q - kv) % 3 == 0, None, None, 20, 150, like=q)
    first = {name: step.arrays[name][:1] for name in ("block_table", "kv_lengths")}
    out, lse = st.attention(q, step.arrays["k"], step.arrays["v"], mask=mask, **first)
    visible = distances(20, 150) % 3 == 0
    assert_sequence(out[0], lse[0], q[0], step.k[0, :150], step.v[0, :150], visible)


@pytest.mark.parametrize("form", ["dense", "ragged", "paged"])
def test_a_document_mask_over_131072_tokens(form, device):
    """An array of all pairs would take 16 GiB."""
    tokens, last = 2**17, slice(131_000, None)
    x = normal(device, 4096, 1, 64).repeat(tokens // 4096, 1, 1)
    ids, starts = torch.arange(tokens, device=device) // 100, torch.tensor([0, tokens]).to(device)
    keys, options = x, {"q_starts": starts, "kv_starts": starts}
    if form == "paged":
        keys = x.view(-1, 16, 1, 64).flip(0)
        table = torch.arange(len(keys), device=device).flip(0)[None]
        options = {"q_starts": starts, "block_table": table, "kv_lengths": starts[1:]}
    if form == "dense":
        out, lse = (y[0] for y in st.attention(*[x[None]] * 3, mask=st.masks.document(ids)))
    else:
        out, lse = st.attention(x, keys, keys, mask=st.masks.document(ids), **options)
    assert_sequence(out[last], lse[last], x[last], x[last], x[last])


def test_a_call_compiles(device):
    arrays = Step(device, E4M3).arrays

    def layer(arrays):
        return st.attention(**arrays, window=30)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_bits(compiled(arrays), layer(arrays))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    step = Step("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = st.attention(**step.arrays, causal=True)
    for lengths in (LENGTHS, [3, 40, 60]):
        step.arrays["kv_lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        step.check(result)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kv_lengths": None}, "kv_lengths is not given"),
        ({"block_table": [[0]]}, "block_table"),
        ({"k_scale": 0.5}, "k_scale"),
        ({"v_scale": torch.ones(3)}, r"v_scale has shape \[3\]"),
    ],
)
def test_bad_input(change, cause):
    with pytest.raises(st.InvalidArgument, match=cause):
        st.attention(**Step("cpu", E4M3).arrays | change)
