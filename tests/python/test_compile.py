"""torch.compile, torch.export and tensors without data."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import sparsetile as st
from sparsetile.compat.flash_mla import flash_mla_sparse_fwd
from support import assert_same_bits, converted, make_case, run_python


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(q, kv, indices, lengths, sink, out):
    """All three operations, with and without `out`."""
    near = st.sparse_mla(q, kv, indices, causal=True, q_offset=kv.shape[0] // 2, sink=sink)
    far = st.sparse_mla(q, kv, indices, lengths=lengths, scale=0.05, out=out)
    flash = flash_mla_sparse_fwd(q, kv, indices, 0.05, attn_sink=sink, topk_length=lengths)
    return (*st.merge_states([near, far]), *st.merge_states([near, far], out=out), *flash)


def layer_inputs(device, queries=5, keys=96):
    return make_case(device, queries=queries, keys=keys) | {
        "lengths": torch.arange(queries, device=device) + 20,
        "sink": torch.linspace(-1, 1, 16, device=device),
        "out": torch.zeros(queries, 16, 512, dtype=torch.bfloat16, device=device),
    }


def assert_same_as_eager(compiled, inputs):
    eager = converted(inputs, torch.clone)
    assert_same_bits(compiled(**inputs), layer(**eager))
    assert_same_bits([inputs["out"]], [eager["out"]])


def test_one_graph_serves_all_sizes(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for queries, keys in [(5, 96), (9, 70), (33, 200)]:
        assert_same_as_eager(compiled, layer_inputs(device, queries, keys))
    assert counter.frame_count == 1


def test_inductor(device):
    with torch._inductor.config.patch(compile_threads=1), torch.inference_mode():
        assert_same_as_eager(torch.compile(layer, fullgraph=True), layer_inputs(device))


def test_batched_with_offsets_in_a_tensor():
    case = make_case(batch=2) | {"causal": True, "q_offset": torch.tensor([10, 60])}
    compiled = torch.compile(st.sparse_mla, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**case), st.sparse_mla(**case))


@pytest.mark.parametrize(("real", "integer"), [(float, int), (np.float64, np.int64)])
def test_scalars_may_change_between_calls(real, integer):
    case = make_case() | {"causal": True}
    compiled = torch.compile(st.sparse_mla, fullgraph=True, backend="aot_eager")
    for step in (1, 2, 3):
        case |= {"scale": real(step / 20), "q_offset": integer(20 * step)}
        assert_same_bits(compiled(**case), st.sparse_mla(**case))


def test_errors_keep_their_type():
    case = make_case()
    whole = torch.compile(st.sparse_mla, fullgraph=True, backend="aot_eager")
    with pytest.raises(st.InvalidArgument, match="kv is float16"):
        whole(**case | {"kv": case["kv"].half()})
    case["q"].requires_grad_()
    with torch.no_grad():
        assert_same_bits(whole(**case), st.sparse_mla(**case))
    with pytest.raises(Exception, match="q requires a gradient"):
        whole(**case)
    with pytest.raises(st.InvalidArgument, match="q requires a gradient"):
        torch.compile(st.sparse_mla, backend="aot_eager")(**case)


def test_export_with_dynamic_sizes():
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    sizes = {name: {0: queries} for name in ("q", "indices", "lengths", "out")}
    sizes |= {"kv": {0: keys}, "sink": None}
    program = torch.export.export(Layer(), (), layer_inputs("cpu"), dynamic_shapes=sizes)
    assert_same_as_eager(program.module(), layer_inputs("cpu", 9, 70))


def test_meta_and_fake_tensors_give_shapes():
    inputs = layer_inputs("cpu")
    expected = [(array.shape, array.dtype) for array in layer(**inputs)]
    results = [layer(**converted(inputs, lambda array: array.to("meta")))]
    with FakeTensorMode() as mode:
        results.append(layer(**converted(inputs, mode.from_tensor)))
    for result in results:
        assert [(array.shape, array.dtype) for array in result] == expected


def test_the_first_call_of_a_process_may_be_compiled():
    """With the imports in the opposite order from this process's."""
    run_python("""
        import sparsetile as st, torch
        from support import assert_same_bits, make_case

        torch._dynamo.config.error_on_recompile = True
        case = make_case()
        compiled = torch.compile(st.sparse_mla, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(**case), st.sparse_mla(**case))
        import ftplib  # Neither a new module nor an eager call may cause a recompilation.
        assert_same_bits(compiled(**case), st.sparse_mla(**case))
    """)
