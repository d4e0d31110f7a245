"""st.moe.reduce_rows, against PyTorch in float64."""

import pytest
import torch

import sparsetile as st
from support import assert_same_bits, converted, from_numpy, to_numpy


def make_rows(device="cpu", dtype=torch.bfloat16, tokens=9, hidden=200):
    generator = torch.Generator().manual_seed(tokens)
    case = {
        "rows": torch.randn(20, hidden, generator=generator).to(dtype),
        "sources": torch.randint(-1, 21, (tokens, 8), generator=generator),
        "weights": torch.rand(tokens, 8, generator=generator),
        "bias": torch.randn(tokens, hidden, generator=generator).to(dtype),
    }
    return converted(case, lambda tensor: tensor.to(device))


@pytest.mark.parametrize("hidden", [1, 200, 7168])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_the_rounded_sum_with_the_bits_of_numpy_on_the_cpu(device, dtype, hidden):
    case = make_rows(device, dtype, hidden=hidden)
    out = st.moe.reduce_rows(**case, max_sms=3)
    rows = torch.nn.functional.pad(case["rows"].double(), (0, 0, 0, 1))[case["sources"]]
    exact = torch.einsum("tk,tkh->th", case["weights"].double(), rows) + case["bias"]
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
    assert_same_bits([out], [from_numpy(st.moe.reduce_rows(**converted(case, to_numpy)))])


def test_accumulates_in_place(device):
    case = make_rows(device)
    expected = st.moe.reduce_rows(**case)
    assert st.moe.reduce_rows(**case, out=case["bias"]) is case["bias"]
    assert_same_bits([case["bias"]], [expected])


def test_compiles(device):
    def twice(rows, sources, weights, bias):
        first = st.moe.reduce_rows(rows, sources, weights=weights, bias=bias, max_sms=8)
        return st.moe.reduce_rows(rows, sources, bias=first, out=first)

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 14):
        case = make_rows(device, tokens=tokens)
        assert_same_bits([compiled(**case)], [twice(**case)])


@pytest.mark.gpu
def test_replays_with_other_sources():
    case = make_rows("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = st.moe.reduce_rows(**case)
    case["sources"].copy_(case["sources"].flip(0))
    graph.replay()
    assert_same_bits([out], [st.moe.reduce_rows(**case)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": torch.zeros(4)}, r"rows has shape \[4\], expected \[N, hidden\]"),
        ({"sources": torch.tensor(1)}, r"sources has shape \[\], expected \[T, K\]"),
        ({"sources": [[0]]}, "sources"),
        ({"bias": torch.zeros(9, 200)}, "bias"),
        ({"max_sms": 2.5}, "max_sms"),
    ],
)
def test_errors(change, message):
    with pytest.raises(st.InvalidArgument, match=f"^reduce_rows: {message}"):
        st.moe.reduce_rows(**make_rows() | change)
