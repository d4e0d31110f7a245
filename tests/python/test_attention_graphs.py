"""Attention with functions on streams, in CUDA graphs and under torch.compile."""

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch._dynamo.testing import CompileCounterWithBackend

import sparsetile as st
from flex_cases import (
    HEADS,
    PAIRS,
    alibi,
    assert_as_pytorch,
    biased,
    causal,
    document,
    document_ids,
    make_qkv,
    prefix_lm,
    random_bias,
    soft_cap,
)
from sparsetile.compat import flex_attention as compat
from support import assert_same_bits


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.gpu
def test_a_call_is_queued_on_the_current_stream_and_does_not_wait():
    q, k, v = make_qkv("cuda")
    ids, stream = document_ids("cuda"), torch.cuda.Stream()
    late_ids = torch.zeros_like(ids)

    def attend(ids):
        mask = st.block_mask(document(ids), None, None, 200, 200)
        return [st.attention(q, k, v, mask=one, score=alibi)[0] for one in (mask, document(ids))]

    expected = attend(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        attend(late_ids)  # Fills this stream's memory pool.
        torch.cuda._sleep(800_000_000)
        late_ids.copy_(ids)
        results = attend(late_ids)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
def test_a_graph_replays_with_new_tables():
    q, k, v = make_qkv("cuda")
    lengths, bias = torch.tensor([0, 0], device="cuda"), random_bias("cuda")
    mask, score = prefix_lm(lengths), biased(bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        built = st.block_mask(mask, 2, None, 200, 200, like=q)
        results = [st.attention(q, k, v, mask=one, score=score) for one in (mask, built)]
    for seed in (1, 2):
        lengths.copy_(torch.tensor([90 * seed, 10]))
        bias.copy_(random_bias("cuda", seed))
        graph.replay()
        for result in results:
            assert_as_pytorch(result, q, k, v, mask, score)


@pytest.mark.parametrize("name", PAIRS)
def test_functions_and_block_masks_compile(name, device):
    q, k, v = make_qkv(device)
    mask, score = PAIRS[name](device)
    built = st.block_mask(mask, 2, HEADS, 200, 200, like=q)

    def layer(q, k, v, built):
        return [st.attention(q, k, v, mask=one, score=score)[0] for one in (mask, built)]

    assert_same_bits(compiled(layer)(q, k, v, built), layer(q, k, v, built))


def test_a_number_in_a_cpu_tensor_serves_any_device(device):
    q, k, v = make_qkv(device)
    cap = torch.tensor(1.5)

    def layer(q, k, v):
        return st.attention(q, k, v, score=lambda x, b, h, i, j: cap * torch.tanh(x / cap))

    assert_as_pytorch(layer(q, k, v), q, k, v, score=soft_cap)
    assert_same_bits(compiled(layer)(q, k, v), layer(q, k, v))


def test_inductor_with_a_mask_built_in_the_graph(device):
    def layer(q, k, v, ids, out):
        mask = compat.create_block_mask(document(ids), None, None, 200, 200, q.device)
        views = [x.transpose(1, 2) for x in (q, k, v)]
        flexed = compat.flex_attention(*views, alibi, mask, enable_gqa=True)
        return flexed, *st.attention(q, k, v, mask=mask, score=alibi, scale=0.2, out=out)

    q, k, v = make_qkv(device)
    fast = compiled(layer, "inductor")
    for length in (70, 33):
        inputs = (q, k, v, document_ids(device, length))
        with torch._inductor.config.patch(compile_threads=1):
            result = fast(*inputs, torch.empty_like(q))
        assert_same_bits(result, layer(*inputs, torch.empty_like(q)))


def test_one_graph_serves_all_sizes_and_captured_integers():
    def layer(q, k, v, ids, reach):
        def score(x, b, h, i, j):
            far = ~(reach > torch.abs(i - j)) & (st.table(ids)[j] > 3)
            x += st.where(far, torch.tensor(-2.5), -(+h) / k.shape[1])
            return x

        mask = st.masks.document(ids) | st.masks.sliding_window(reach)
        built = st.block_mask(mask, None, None, q.shape[1], k.shape[1], block=16, like=q)
        return [st.attention(q, k, v, mask=one, score=score)[0] for one in (mask, built)]

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter, dynamic=True)
    for queries, keys, reach in [(40, 90, 7), (33, 600, 21), (130, 131, 50)]:
        inputs = (*make_qkv("cpu", queries, keys), torch.arange(keys) // 9, reach)
        assert_same_bits(fast(*inputs), layer(*inputs))
    assert counter.frame_count == 1


def test_the_built_in_abs_is_right_or_refused():
    def layer(q, k, v):
        return st.attention(q, k, v, score=lambda x, b, h, i, j: x - abs(i - j))

    inputs = make_qkv("cpu", 40, 90)
    try:
        result = compiled(layer)(*inputs)
    except torch._dynamo.exc.TorchDynamoException as error:
        # Later releases hide the call from the tracer.
        if torch.__version__ >= "2.12" and "Write torch.abs(x)" in str(error):
            return
        raise
    assert_same_bits(result, layer(*inputs))


def test_captured_floats_may_change():
    def layer(q, k, v, cap):
        return st.attention(q, k, v, score=lambda x, b, h, i, j: cap * st.tanh(x / cap))

    fast, inputs = compiled(layer), make_qkv()
    for cap in (1.0, 2.5, 4.0):
        assert_same_bits(fast(*inputs, cap), layer(*inputs, cap))


def test_the_drop_in_compiles_as_scripts_use_it():
    mask, score = PAIRS["document, ALiBi"]("cpu")
    views = [x.transpose(1, 2) for x in make_qkv()]
    attend = compiled(compat.flex_attention)
    for create in (compiled(compat.create_block_mask), flex.create_block_mask):
        blocks = create(mask, None, None, 200, 200, "cpu")
        expected = compat.flex_attention(*views, score, blocks, enable_gqa=True)
        assert_same_bits([attend(*views, score, blocks, enable_gqa=True)], [expected])


def test_an_eager_call_with_a_ready_mask_causes_no_recompilation():
    mask, inputs = st.masks.sliding_window(33) | st.masks.prefix(5), make_qkv()

    def layer(q, k, v):
        return st.attention(q, k, v, mask=mask)

    fast = compiled(layer)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            assert_same_bits(fast(*inputs), layer(*inputs))


def test_ready_masks_combine_within_a_graph():
    window, inputs = st.masks.sliding_window(33), make_qkv()

    def layer(q, k, v):
        return st.attention(q, k, v, mask=(window | st.masks.prefix(5)) & st.masks.causal())

    assert_same_bits(compiled(layer)(*inputs), layer(*inputs))


def test_export():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", random_bias("cpu"))

        def forward(self, q, k, v):
            return st.attention(q, k, v, mask=causal, score=biased(self.bias))

    program, inputs = torch.export.export(Layer(), tuple(make_qkv())), make_qkv(seed=1)
    assert_same_bits(program.module()(*inputs), Layer()(*inputs))


def test_a_branch_keeps_its_error_where_the_graph_may_break():
    attend = torch.compile(st.attention, backend="eager")
    with pytest.raises(st.InvalidArgument, match=r"st\.where"):
        attend(*make_qkv(), score=lambda x, b, h, q, kv: x if q > kv else -x)
