"""Streams, graphs and memory on the card."""

import gc

import pytest
import torch

import sparsetile as st
from reference import assert_accurate
from support import assert_same_bits, converted, make_case, overlapping_case, run_python, stall

pytestmark = pytest.mark.gpu


def small_case(seed=0):
    return make_case("cuda", batch=2, seed=seed)


both_paths = pytest.mark.parametrize("make", [small_case, overlapping_case])


def warmed(case):
    """The case's result, and a `q` of zeros for a later copy to fill."""
    expected = st.sparse_mla(**case)
    late_q = torch.zeros_like(case["q"])
    torch.cuda.synchronize()
    return expected, late_q


@both_paths
def test_a_call_is_queued_on_the_current_stream_and_does_not_wait(make):
    case, stream = make(), torch.cuda.Stream()
    expected, late_q = warmed(case)
    with torch.cuda.stream(stream):
        # Loads the kernels, and fills this stream's memory pool.
        st.merge_states([st.sparse_mla(**case | {"q": late_q})])
        stall()
        late_q.copy_(case["q"])
        merged = st.merge_states([st.sparse_mla(**case | {"q": late_q})])
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(merged, st.merge_states([expected]))


def test_results_obey_record_stream():
    case, reader = small_case(), torch.cuda.Stream()
    out, _ = st.sparse_mla(**case)
    address = out.data_ptr()
    with torch.cuda.stream(reader):
        stall()
    out.record_stream(reader)
    del out
    assert st.sparse_mla(**case)[0].data_ptr() != address
    reader.synchronize()


@both_paths
def test_a_graph_replays_with_new_contents(make):
    def contents(seed):
        case = make(seed=seed)
        batch, queries, _, picks = case["indices"].shape
        keys = case["kv"].shape[1]
        torch.manual_seed(seed)
        return case | {
            "lengths": torch.randint(picks // 2, picks + 1, (batch, queries), device="cuda"),
            "q_offset": torch.randint(keys // 4, keys, (batch,), device="cuda"),
        }

    static = contents(0)
    st.merge_states([st.sparse_mla(**static, causal=True)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = st.sparse_mla(**static, causal=True)
        merged = st.merge_states([result, result])
    for seed in (1, 2, 3):
        for name, array in contents(seed).items():
            static[name].copy_(array)
        if seed == 2:  # Few picks, so that neighbours share next to none.
            static["lengths"].clamp_(max=3)
        graph.replay()
        assert_accurate(result, static | {"causal": True})
        assert_same_bits(merged, st.merge_states([result, result]))


def test_the_first_call_of_a_process_may_be_captured():
    run_python("""
        import torch, sparsetile as st
        from support import stall, assert_same_bits, make_case, overlapping_case

        cases = [make_case("cuda"), overlapping_case()]
        call = lambda case: st.merge_states([st.sparse_mla(**case)] * 2)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [call(case) for case in cases]
        graph.replay()
        for result, case in zip(results, cases):
            assert_same_bits(result, call(case))
    """)


def test_all_memory_comes_from_pytorch_and_goes_back():
    st.sparse_mla(**overlapping_case())
    case = overlapping_case(queries=4096)
    # Fills PyTorch's pools of large and small blocks, so that it need not ask the driver.
    spare = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (2**30, 2**20, 2**20)]
    del spare
    gc.collect()
    torch.cuda.synchronize()
    free, allocated = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
    st.sparse_mla(**case)
    torch.cuda.synchronize()
    assert torch.cuda.mem_get_info()[0] == free
    assert torch.cuda.memory_allocated() == allocated


def test_a_card_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    case = make_case("cuda:1")
    assert_accurate(st.sparse_mla(**case), case)
    assert torch.cuda.current_device() == 0


def half_case():
    """The case of several kernels, in a type that CuPy's DLPack takes in every version."""
    case = overlapping_case()
    return case | {"q": case["q"].half(), "kv": case["kv"].half()}


def test_cupy_calls_use_its_stream_and_pool():
    cupy = pytest.importorskip("cupy")
    case = half_case()
    expected, late_q = warmed(case)
    arrays = converted(case | {"q": late_q}, cupy.from_dlpack)
    stream, pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        st.sparse_mla(**arrays)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
            late_q.copy_(case["q"])
        result = st.sparse_mla(**arrays)
        assert not stream.done
    stream.synchronize()
    assert pool.used_bytes() == sum(array.nbytes for array in result)
    assert_same_bits([torch.from_numpy(array.get()) for array in result], expected)


@pytest.mark.parametrize("first", ["torch", "cupy"])
def test_mixed_kinds_are_ordered_with_both_streams(first):
    cupy = pytest.importorskip("cupy")
    case = half_case()
    expected, _ = warmed(case)
    late_kv, out = torch.zeros_like(case["kv"]), torch.zeros_like(expected[0])
    copy = torch.zeros_like(out)
    arguments = case | {"kv": late_kv, "out": out}
    for name in ("q",) if first == "cupy" else ("kv", "out"):
        arguments[name] = cupy.from_dlpack(arguments[name])
    torch.cuda.synchronize()

    torch_stream, cupy_stream = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    other = torch_stream if first == "cupy" else torch.cuda.ExternalStream(cupy_stream.ptr)
    with torch.cuda.stream(torch_stream), cupy_stream:
        with torch.cuda.stream(other):
            stall()
            late_kv.copy_(case["kv"])
        st.sparse_mla(**arguments)
        assert not other.query()
        with torch.cuda.stream(other):
            copy.copy_(out)
    torch.cuda.synchronize()
    assert_same_bits([copy], expected[:1])
