"""Write, select and attend as one step: on a stream, in a CUDA graph and under torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import sparsetile as st
from paging import E4M3, make_pages, random, shuffled_table
from sparsetile.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from support import assert_same_bits, converted, stall

PAGE_SIZE = 64


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step_on_pages(latents, keys, table, slots, ends, rows, q, index_q, weights):
    """Every operation on pages. Each depends on the writes, and the first read precedes them.

    There is no arithmetic between them, for which Inductor would spend a minute in a compiler.
    """
    before = latents.read(slots)
    latents.write(slots, rows)
    keys.write(slots, rows[..., :128])
    options = {"ends": ends, "block_table": table}
    picks = st.select_tokens(index_q, keys, weights, 32, **options)
    scores = st.index_scores(index_q, keys, weights, **options)
    extra = st.Source(latents, slots[..., None])
    sparse = st.sparse_mla(q, latents, picks, block_table=table, extra=extra)
    dense = st.dense_mla(q, latents, table, ends[:, -1])
    flash = flash_mla_with_kvcache(
        q, latents.data, None, None, 512, *get_mla_metadata(), is_fp8_kvcache=True, indices=picks
    )
    return before, latents.read(slots), picks, scores, st.top_k(scores, 7), *sparse, *dense, *flash


def step(latents, keys, **rest):
    keys = keys.view(-1, st.Pages.page_bytes("fp8_index", PAGE_SIZE))
    return step_on_pages(
        st.Pages(latents, "fp8_v32"), st.Pages(keys, "fp8_index", PAGE_SIZE), **rest
    )


def step_inputs(device, batch=3, seed=0):
    table = shuffled_table(device, batch, 2)
    positions = torch.arange(2 * batch, device=device).view(batch, 2) + 25 + 30 * seed
    return {
        "latents": make_pages(device, "fp8_v32", 2 * batch, PAGE_SIZE)[0].data,
        "keys": make_pages(device, "fp8_index", 2 * batch, PAGE_SIZE)[0].data,
        "table": table,
        "slots": table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE,
        "ends": positions + 1,
        "rows": random(device, batch, 2, 576, seed=seed + 1),
        "q": random(device, batch, 2, 16, 576, seed=seed + 2),
        "index_q": random(device, batch, 2, 64, 128, dtype=E4M3, seed=seed + 3),
        "weights": random(device, batch, 2, 64, dtype=torch.float32, seed=seed + 4),
    }


def assert_same_as_eager(function, inputs):
    eager = converted(inputs, torch.clone)
    assert_same_bits(function(**inputs), step(**eager))
    for cache in ("latents", "keys"):
        assert torch.equal(inputs[cache].view(torch.uint8), eager[cache].view(torch.uint8))


def test_one_graph_serves_all_sizes_with_pages_made_inside(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for batch in (3, 5, 7):
        assert_same_as_eager(compiled, step_inputs(device, batch))
    assert counter.frame_count == 2  # The first is for fixed sizes.


@pytest.mark.parametrize("dtype", [torch.uint8, E4M3], ids=str)
def test_inductor_writes_pages_made_outside_in_place(device, dtype):
    compiled, sources = torch.compile(step_on_pages, fullgraph=True), []

    def outside(latents, keys, **rest):
        pages = st.Pages(latents, "fp8_v32"), st.Pages(keys, "fp8_index")
        result, code = run_and_get_code(compiled, *pages, **rest)
        sources.extend(code)
        return result

    inputs = step_inputs(device)
    inputs |= {cache: inputs[cache].view(dtype) for cache in ("latents", "keys")}
    with torch._inductor.config.patch(compile_threads=1), torch.inference_mode():
        assert_same_as_eager(outside, inputs)
    allocations = [line for line in sources[0].splitlines() if " = empty_strided" in line]
    assert allocations
    assert not [line for line in allocations if str(dtype) in line]


def test_a_source_made_outside():
    inputs = step_inputs("cpu")
    pages, indices = st.Pages(inputs["latents"], "fp8_v32"), inputs["ends"][..., None]
    extra = st.Source(pages, indices, block_table=inputs["table"], kv_stride=2)
    arguments = {"q": inputs["q"], "kv": pages, "indices": indices, "extra": extra}
    arguments |= {"causal": True, "q_offset": 55}
    compiled = torch.compile(st.sparse_mla, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(**arguments), st.sparse_mla(**arguments))


def test_the_page_size_may_change_between_calls():
    def last_byte(data, page_size):
        return data[st.Pages.page_bytes("fp8_index", page_size) - 1]

    compiled = torch.compile(last_byte, fullgraph=True, backend="eager")
    assert [compiled(torch.arange(999), size) for size in (2, 3, 4)] == [263, 395, 527]


def test_meta_and_fake_tensors_give_shapes():
    inputs = step_inputs("cpu")
    expected = [(array.shape, array.dtype) for array in step(**inputs)]
    results = [step(**converted(inputs, lambda array: array.to("meta")))]
    with FakeTensorMode() as mode:
        results.append(step(**converted(inputs, mode.from_tensor)))
    for result in results:
        assert [(array.shape, array.dtype) for array in result] == expected


@pytest.mark.gpu
def test_a_step_is_queued_on_the_current_stream_and_does_not_wait():
    stream = torch.cuda.Stream()

    def late(**inputs):
        zeros = converted(inputs, torch.zeros_like)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(**zeros)  # Loads the kernels, and fills this stream's memory pool.
            stall()
            for name, array in inputs.items():
                zeros[name].copy_(array)
            result = step(**zeros)
            assert not stream.query()
            for name, array in inputs.items():
                array.copy_(zeros[name])
        stream.synchronize()
        return result

    assert_same_as_eager(late, step_inputs("cuda"))


@pytest.mark.gpu
def test_a_graph_replays_with_longer_sequences():
    static, graph = step_inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(**static)
    for seed in (1, 2, 3):
        for name, array in step_inputs("cuda", seed=seed).items():
            static[name].copy_(array)
        assert_same_as_eager(lambda **_: graph.replay() or result, static)


def test_tracing_does_not_read_sys_modules():
    """Dynamo fails at random on a dictionary that its own imports change."""
    guards = torch._dynamo.explain(step)(**step_inputs("cpu")).out_guards
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]
