"""Bad arguments get a typed error that names the cause, and nothing is written."""

import pickle

import numpy as np
import pytest
import torch

import sparsetile as st
from support import assert_same_bits, converted, make_case, to_numpy

CASE = make_case()

INVALID = [
    ({"q": None}, "q is of type NoneType, expected an array"),
    ({"q": [[1.0]]}, "q is of type list, expected an array"),
    ({"kv": None}, "kv is missing"),
    ({"kv": "cache"}, "kv is of type str"),
    ({"lengths": 3}, "lengths is of type int"),
    ({"q_offset": 1.5}, "q_offset is of type float"),
    ({"q_offset": 2**70}, "q_offset is not an integer of at most 64 bits"),
    ({"scale": "1"}, "scale is of type str, expected a real number"),
    ({"scale": float("nan")}, "scale is nan"),
    ({"scale": 10**400}, "scale is inf"),
    ({"value_dim": 512.0}, "value_dim is of type float, expected an integer"),
    ({"value_dim": True}, "value_dim is of type bool"),
    ({"value_dim": -1}, "value_dim is -1"),
    ({"value_dim": 2**60}, f"value_dim is {2**60}"),
    ({"kv_stride": 0}, "kv_stride is 0"),
    ({"causal": "no"}, "causal is of type str, expected a bool"),
    ({"q": CASE["q"].double()}, "q is float64"),
    ({"q": CASE["q"].to(torch.float8_e4m3fn)}, "q is float8_e4m3fn"),
    ({"kv": CASE["kv"].half()}, "kv is float16"),
    ({"indices": CASE["indices"].short()}, "indices is int16"),
    ({"indices": np.zeros((5, 1, 40), object)}, "indices is object"),
    ({"indices": np.full((5, 1, 40), "a")}, "indices is <U1"),
    ({"indices": np.zeros((5, 1, 40), np.uint32)}, "indices is uint32"),
    ({"indices": CASE["indices"].to_sparse()}, "indices cannot be shared through DLPack"),
    ({"indices": CASE["indices"].to("meta")}, "indices is on meta"),
    ({"q": CASE["q"][0, 0, 0]}, r"q has shape \[\]"),
    ({"q": torch.zeros([1] * 9)}, "q has 9 dimensions"),
    ({"kv": CASE["kv"][..., :64]}, "kv .* has head size 64, expected 576"),
    ({"sink": torch.zeros(3)}, r"sink has shape \[3\]"),
]


@pytest.mark.parametrize(("change", "message"), INVALID, ids=[text for _, text in INVALID])
@pytest.mark.parametrize("convert", [torch.clone, to_numpy])
def test_invalid_arguments(convert, change, message):
    if convert is to_numpy and "meta" in message:
        message = "indices holds no data"
    arguments = converted(CASE, convert) | change
    out = torch.zeros(5, 16, 512, dtype=torch.bfloat16)
    for given in (None, out):
        with pytest.raises(st.InvalidArgument, match=f"^sparse_mla: {message}"):
            st.sparse_mla(**arguments, out=given)
    assert not out.any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([], "out is of type list"),
        (torch.zeros(5, 16, 512), "out is float32"),
        (torch.zeros(5, 16, 576, dtype=torch.bfloat16), "out has shape"),
        (torch.zeros(512, dtype=torch.bfloat16).expand(5, 16, 512), "out overlaps itself"),
        (CASE["q"][..., :512], "out .* q"),
    ],
)
def test_invalid_out(out, message):
    with pytest.raises(st.InvalidArgument, match=f"^sparse_mla: {message}"):
        st.sparse_mla(**CASE, out=out)


STATE = (torch.zeros(2, 8), torch.zeros(2))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (3, "parts is of type int"),
        ([], "there are 0 parts"),
        (STATE, r"parts\[0\] is of type Tensor, expected an \(out, lse\) pair"),
        ([STATE, STATE[:1]], r"parts\[1\] has 1 items"),
        ([STATE, (STATE[0], None)], r"parts\[1\].lse is missing"),
        ([STATE, (STATE[0], 0.0)], r"parts\[1\].lse is of type float"),
        ([STATE, (STATE[0].double(), STATE[1])], r"parts\[1\].out is float64"),
        ([STATE, (STATE[0][:1], STATE[1])], r"parts\[1\].out has shape"),
    ],
)
def test_invalid_parts(parts, message):
    with pytest.raises(st.InvalidArgument, match=f"^merge_states: {message}"):
        st.merge_states(parts)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("name", ["q", "kv", "out"])
def test_nested_tensors_are_refused(name, layout):
    nested = torch.nested.nested_tensor(list(CASE["q"]), layout=layout)
    with pytest.raises(st.InvalidArgument, match=f"^sparse_mla: {name} is a nested tensor"):
        st.sparse_mla(**CASE | {name: nested})


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("number", [2**63, -(2**63) - 1, np.uint64(2**63)])
@pytest.mark.parametrize("name", ["q_offset", "value_dim", "kv_stride"])
def test_integers_over_64_bits_are_refused(name, number, place):
    with pytest.raises(st.InvalidArgument, match=f"{name} is not an integer of at most 64 bits"):
        st.sparse_mla(**converted(CASE, lambda array: array.to(place)), **{name: number})


def test_a_limit_is_unsupported():
    with pytest.raises(st.Unsupported, match="257 heads"):
        st.sparse_mla(**make_case(heads=257))


@pytest.mark.gpu
def test_a_gpu_call_never_falls_back_to_the_cpu():
    with pytest.raises(st.Error, match="float32"):
        st.sparse_mla(**make_case("cuda", torch.float32))
    for indices in (CASE["indices"], to_numpy(CASE["indices"])):
        with pytest.raises(st.InvalidArgument, match="indices is on cpu"):
            st.sparse_mla(**make_case("cuda") | {"indices": indices})


@pytest.mark.parametrize("name", ["q", "kv", "sink", "out"])
def test_gradients_are_refused_only_while_they_are_on(device, name):
    case = make_case(device)
    case["sink"] = torch.zeros(16, device=device)
    expected = st.sparse_mla(**case)
    case["out"] = torch.empty_like(expected[0])
    case[name].requires_grad_()
    with pytest.raises(st.InvalidArgument, match=f"{name} requires a gradient"):
        st.sparse_mla(**case)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits(st.sparse_mla(**case), expected)


def test_gradients_are_refused_beside_other_kinds():
    case = converted(CASE, to_numpy) | {"kv": CASE["kv"].clone().requires_grad_()}
    with pytest.raises(st.InvalidArgument, match="kv requires a gradient"):
        st.sparse_mla(**case)
    with torch.no_grad():
        assert np.array_equal(st.sparse_mla(**case)[1], st.sparse_mla(**CASE)[1].numpy())


def test_the_error_classes():
    for error in (st.InvalidArgument, st.Unsupported, st.CacheFull, st.DeviceError, st.Timeout):
        assert issubclass(error, st.Error)
    with pytest.raises(ValueError, match="kv_stride") as caught:
        st.sparse_mla(**CASE, kv_stride=0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (st.InvalidArgument, str(caught.value))
