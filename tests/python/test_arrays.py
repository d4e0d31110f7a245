"""Each library's arrays give the bits that PyTorch's give, in results of their own kind."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch

import sparsetile as st
from reference import assert_accurate
from support import BareArray, assert_same_bits, converted, from_numpy, make_case, to_jax, to_numpy

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
all_types = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    assert not moved.flags.aligned
    return moved


def byte_swapped(array):
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder())


def reversed_strides(array):
    return np.flip(np.flip(array).copy())


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def odd_strides(array):
    records = np.empty(array.shape, [("value", array.dtype), ("padding", np.uint8)])
    records["value"] = array
    return records["value"]


WRITABLE_LAYOUTS = [np.copy, np.asfortranarray, reversed_strides, unaligned, odd_strides]


@all_types
@pytest.mark.parametrize("layout", [*WRITABLE_LAYOUTS, byte_swapped, read_only])
def test_numpy_inputs(dtype, layout):
    case = make_case(dtype=dtype) | {"lengths": torch.arange(30, 35), "sink": torch.ones(16)}
    result = st.sparse_mla(**converted(converted(case, to_numpy), layout))
    assert [type(array) for array in result] == [np.ndarray] * 2
    assert_same_bits(map(from_numpy, result), st.sparse_mla(**case))
    merged = st.merge_states([(layout(result[0]), layout(result[1]))] * 2)
    assert_same_bits(map(from_numpy, merged), st.merge_states([st.sparse_mla(**case)] * 2))


@all_types
@pytest.mark.parametrize("layout", [*WRITABLE_LAYOUTS, byte_swapped])
def test_numpy_out(dtype, layout):
    case = make_case(dtype=dtype)
    expected = to_numpy(st.sparse_mla(**case)[0])
    out = layout(np.zeros_like(expected))
    assert st.sparse_mla(**converted(case, to_numpy), out=out)[0] is out
    assert out.tobytes() == layout(expected).tobytes()


def test_numpy_broadcast_inputs():
    case = make_case(batch=3)
    case["kv"] = case["kv"][:1].expand(3, -1, -1, -1)
    arrays = converted(case, to_numpy)
    arrays["kv"] = np.broadcast_to(arrays["kv"][0], arrays["kv"].shape)
    assert_accurate(map(from_numpy, st.sparse_mla(**arrays)), case)


def test_read_only_out_is_refused():
    out = read_only(np.zeros((5, 16, 512), np.float32))
    for given in (out, BareArray(out)):
        with pytest.raises(st.InvalidArgument, match="sparse_mla: out is read-only"):
            st.sparse_mla(**make_case(dtype=torch.float32), out=given)
    assert not out.any()


def test_torch_parameters_subclasses_and_negated_views():
    class Subclass(torch.Tensor):
        pass

    case = make_case(dtype=torch.float32)
    negated = torch.complex(case["q"], -case["q"]).conj().imag
    assert negated.is_neg()
    parameter = torch.nn.Parameter(case["q"], requires_grad=False)
    for q in (parameter, case["q"].as_subclass(Subclass), negated):
        assert_same_bits(st.sparse_mla(**case | {"q": q}), st.sparse_mla(**case))


def test_ordinary_tensors_take_the_short_way_and_are_let_go(monkeypatch):
    monkeypatch.setattr("sparsetile._arrays.kind._Call", None)
    case = make_case()
    counts = [sys.getrefcount(case[name]) for name in case]
    out, lse = st.sparse_mla(**case, scale=0.1)
    assert st.sparse_mla(**case, out=out)[0] is out
    with pytest.raises(st.InvalidArgument, match="value_dim is 0"):
        st.sparse_mla(**case, value_dim=0, out=out)
    assert [sys.getrefcount(case[name]) for name in case] == counts
    results = weakref.ref(out), weakref.ref(lse)
    del out, lse
    gc.collect()
    assert [result() for result in results] == [None, None]


@pytest.mark.parametrize("count", range(60, 65))
def test_more_tensors_than_the_short_way_holds(count):
    out, lse = st.merge_states([(torch.ones(2, 4), torch.zeros(2))] * count)
    torch.testing.assert_close(out, torch.ones(2, 4))
    torch.testing.assert_close(lse.exp(), torch.full((2,), float(count)))


def test_autograd_notices_that_out_was_overwritten():
    out = torch.ones(5, 16, 512, dtype=torch.bfloat16)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    st.sparse_mla(**make_case(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@halves
def test_jax(device, dtype):
    case = make_case(device, dtype)
    arrays = converted(case, to_jax)
    result = st.sparse_mla(**arrays)
    merged = st.merge_states([result, result])
    for array in (*result, *merged):
        assert type(array) is type(arrays["q"])
        assert array.devices() == arrays["q"].devices()
    expected = st.sparse_mla(**case)
    assert_same_bits([from_numpy(np.asarray(x)) for x in result], expected)
    assert_same_bits([from_numpy(np.asarray(x)) for x in merged], st.merge_states([expected] * 2))


def test_jax_refuses_out_and_tracers():
    jax = pytest.importorskip("jax")
    arrays = converted(make_case(), to_jax)
    with pytest.raises(st.InvalidArgument, match="out is read-only"):
        st.sparse_mla(**arrays, out=st.sparse_mla(**arrays)[0])
    with pytest.raises(st.Unsupported, match="q is traced by JAX"):
        jax.jit(st.sparse_mla)(**arrays)


@pytest.mark.gpu
@halves
def test_cupy(dtype):
    cupy = pytest.importorskip("cupy")
    case = make_case("cuda", dtype)
    arrays = converted(converted(case, to_numpy), cupy.asarray)
    arrays["indices"] = cupy.asarray(to_numpy(case["indices"].flip(0)))[::-1]
    result = st.sparse_mla(**arrays)
    merged = st.merge_states([result, result])
    assert {type(array) for array in (*result, *merged)} == {cupy.ndarray}
    expected = st.sparse_mla(**case)
    assert_same_bits([from_numpy(x.get()) for x in result], expected)
    assert_same_bits([from_numpy(x.get()) for x in merged], st.merge_states([expected] * 2))


def test_mixed_kinds(device):
    case = make_case(device)
    other = to_numpy if device == "cpu" else BareArray
    mixed = case | {"kv": to_jax(case["kv"]), "indices": other(case["indices"])}
    assert_same_bits(st.sparse_mla(**mixed), st.sparse_mla(**case))


class OldArray(BareArray):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class StandardArray(BareArray):
    """The part of the array API that allocates. It is its own namespace."""

    float32 = torch.float32
    dtype = property(lambda self: self.array.dtype)
    device = property(lambda self: self.array.device)

    def __array_namespace__(self):
        return self

    def empty(self, shape, *, dtype, device):
        return StandardArray(torch.empty(shape, dtype=dtype, device=device))


@halves
@pytest.mark.parametrize("kind", [BareArray, OldArray, StandardArray])
def test_other_dlpack_arrays(device, dtype, kind):
    case = make_case(device, dtype)
    result = st.sparse_mla(**converted(case, kind))
    stand_in = np.ndarray if (device, dtype) == ("cpu", torch.float16) else torch.Tensor
    assert {type(array) for array in result} == {kind if kind is StandardArray else stand_in}
    assert_same_bits(map(torch.from_dlpack, result), st.sparse_mla(**case))


def test_a_library_with_from_dlpack_gets_its_own_kind():
    import tvm_ffi

    case = make_case()
    result = st.sparse_mla(**converted(case, tvm_ffi.from_dlpack))
    assert {type(array) for array in result} == {tvm_ffi.Tensor}
    assert_same_bits(map(torch.from_dlpack, result), st.sparse_mla(**case))
