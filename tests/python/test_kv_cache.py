"""KVCache from Python: against a naive cache, on each kind of array, compiled and in graphs."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as some
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import sparsetile as st
from support import assert_same_bits, stall, to_jax, to_numpy

HEADS, KV_HEADS, DIM, PAGES = 4, 2, 64, 24


def inputs(rows, device="cpu", dtype=torch.float16):
    return [torch.randn(rows, h, DIM, device=device).to(dtype) for h in (HEADS, KV_HEADS, KV_HEADS)]


def plain_attention(q, keys, values):
    """Of one token, in float64."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (keys, values))
    logits = torch.einsum("hd,nhd->hn", q.double(), k) / DIM**0.5
    return torch.einsum("hn,nhd->hd", logits.softmax(1), v), logits.logsumexp(1)


def kept(tokens, window, sinks):
    """The keys and values that the last of the tokens sees."""
    if window is not None:
        tokens = tokens[:sinks] + tokens[sinks:][-window:]
    return torch.stack([k for k, _ in tokens]), torch.stack([v for _, v in tokens])


class CacheMachine(RuleBasedStateMachine):
    """The naive cache is a list of all its tokens for each sequence."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.device = device
        self.tokens, self.windows = {}, {}

    @initialize(page_size=some.sampled_from([1, 4, 16]))
    def create(self, page_size):
        like = inputs(0, self.device)[0]
        self.cache = st.KVCache(1, KV_HEADS, DIM, num_pages=PAGES, page_size=page_size, like=like)
        self.add(None, 0)

    def pick(self, data):
        return data.draw(some.sampled_from(sorted(self.tokens)))

    @rule(window=some.none() | some.integers(1, 9), sinks=some.integers(0, 3))
    def add(self, window, sinks):
        seq, sinks = max(self.tokens, default=0) + 1, sinks if window else 0
        self.cache.add(seq, window=window, sinks=sinks)
        self.tokens[seq], self.windows[seq] = [], (window, sinks)

    @precondition(lambda self: len(self.tokens) > 1)
    @rule(data=some.data())
    def remove(self, data):
        self.cache.remove(seq := self.pick(data))
        del self.tokens[seq]

    @rule(data=some.data(), forks=some.booleans())
    def cut(self, data, forks):
        seq = self.pick(data)
        count = data.draw(some.integers(0, len(self.tokens[seq])))
        length, target = len(self.tokens[seq]) - count, max(self.tokens) + 1 if forks else seq
        try:
            self.cache.fork(seq, target, length) if forks else self.cache.pop(seq, count)
        except st.InvalidArgument:
            assert self.windows[seq][0] is not None
            return
        self.tokens[target], self.windows[target] = self.tokens[seq][:length], self.windows[seq]

    @rule(data=some.data(), drafts=some.booleans())
    def step(self, data, drafts):
        seqs = data.draw(some.permutations(sorted(self.tokens)))[:3]
        lengths = [data.draw(some.integers(1, 9)) for _ in seqs]
        trees = [
            [data.draw(some.integers(-1, i - 1)) if drafts else i - 1 for i in range(length)]
            for length in lengths
        ]
        try:
            step = self.cache.begin(seqs, lengths, parents=trees if drafts else None)
        except st.CacheFull:
            return
        q, k, v = inputs(sum(lengths), self.device)
        out, lse = step.attend(0, q, k, v)
        rows = iter(range(len(q)))
        for seq, tree in zip(seqs, trees, strict=True):
            paths = {-1: self.tokens[seq]}
            for node, (parent, row) in enumerate(zip(tree, rows, strict=False)):
                paths[node] = [*paths[parent], (k[row], v[row])]
                expected = plain_attention(q[row], *kept(paths[node], *self.windows[seq]))
                torch.testing.assert_close(out[row].double(), expected[0], rtol=0, atol=4e-3)
                torch.testing.assert_close(lse[row].double(), expected[1], rtol=1e-3, atol=1e-3)
            leaf = data.draw(some.integers(-1, len(tree) - 1)) if drafts else len(tree) - 1
            if drafts:
                self.cache.accept(seq, leaf)
            self.tokens[seq] = paths[leaf]

    @invariant()
    def same_contents(self):
        for seq, tokens in self.tokens.items():
            assert self.cache.length(seq) == len(tokens)
            if tokens:
                assert all(
                    map(torch.equal, self.cache.read(seq, 0), kept(tokens, *self.windows[seq]))
                )

    def teardown(self):
        for seq in self.tokens:
            self.cache.remove(seq)
        assert not self.tokens or self.cache.free_pages == PAGES


def test_random_operations(device):
    run_state_machine_as_test(
        lambda: CacheMachine(device), settings=settings(max_examples=15, stateful_step_count=25)
    )


def two_steps(q, k, v, **options):
    cache = st.KVCache(2, KV_HEADS, DIM, num_pages=4, like=q, rope=st.Rope(DIM), **options)
    cache.add(7)
    cache.begin([7], [5]).attend(1, q[:5], k[:5], v[:5])
    return *cache.begin(np.array([7]), (4,)).attend(1, q[5:], k[5:], v[5:]), *cache.read(7, 1)


@pytest.mark.parametrize("kind", ["numpy", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_kinds_of_array(kind):
    tensors = inputs(9, "cuda" if kind == "cupy" else "cpu")
    converters = {"numpy": to_numpy, "jax": to_jax}
    arrays = list(map(converters.get(kind) or pytest.importorskip(kind).from_dlpack, tensors))
    results = two_steps(*arrays)
    assert {type(result) for result in results} == {type(arrays[0])}
    assert_same_bits(map(torch.from_dlpack, results), two_steps(*tensors))


def test_rope_and_e4m3_are_applied_as_keys_are_stored(device):
    q, k, v = inputs(9, device)
    scales = torch.tensor([0.02, 0.05], device=device)
    out, _, keys, values = two_steps(q, k, v, fp8_scales=(scales, 0.25))
    rope, positions = st.Rope(DIM), torch.arange(9, device=device)
    assert torch.equal(values, (v / 0.25).to(torch.float8_e4m3fn).half() * 0.25)
    torch.testing.assert_close(keys, rope.apply(k, positions), rtol=2**-4, atol=1e-3)
    expected = plain_attention(rope.apply(q, positions)[-1], keys, values)[0]
    torch.testing.assert_close(out[-1].double(), expected, rtol=0, atol=4e-3)


def test_an_inline_stream_never_sees_a_position_past_its_window():
    rope, (q, k, v) = st.Rope(DIM), inputs(300, dtype=torch.float32)
    cache = st.KVCache(1, KV_HEADS, DIM, num_pages=3, like=q, rope=rope, inline_rope=True)
    cache.add(0, window=10, sinks=2)
    for token in range(300):
        out, _ = cache.begin([0], [1]).attend(0, *(x[token : token + 1] for x in (q, k, v)))
    keys, values = cache.read(0, 0)
    assert torch.equal(keys, torch.cat([k[:2], k[-10:]]))
    places = torch.arange(12)
    expected = plain_attention(rope.apply(q[-1:], places[-1:])[0], rope.apply(keys, places), values)
    torch.testing.assert_close(out[0].double(), expected[0], rtol=0, atol=1e-5)


def test_options_are_attentions():
    q, k, v = inputs(40)
    cache = st.KVCache(1, KV_HEADS, DIM, num_pages=4, like=q)
    cache.add(0)
    step = cache.begin([0], [40])
    options = {"scale": 0.2, "softcap": 3.0, "window": 30, "sink": torch.randn(HEADS)}
    options["score"] = lambda x, b, h, q, kv: x + (kv - q) / 8
    documents = st.masks.document(torch.arange(40) // 15)
    for mask in (documents, st.block_mask(documents, None, None, 40, 40, like=q)):
        expected = st.attention(q[None], k[None], v[None], mask=mask, **options)[0][0]
        torch.testing.assert_close(step.attend(0, q, k, v, mask=mask, **options)[0], expected)


def test_compiled_layers_serve_step_after_step():
    q, k, v = inputs(3)
    rope, positions = st.Rope(DIM), torch.arange(3)

    def layer(step):
        return step.attend(0, rope.apply(q, positions), k, v)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    cache = st.KVCache(1, KV_HEADS, DIM, num_pages=4, like=q)
    cache.add(0)
    for _ in range(12):  # More than PyTorch would compile anew.
        step = cache.begin([0], [3])
        assert_same_bits(compiled(step), layer(step))


def test_errors_are_typed_and_change_nothing():
    q, k, v = inputs(20)
    cache = st.KVCache(1, KV_HEADS, DIM, num_pages=3, like=q)
    cache.add(0)
    cache.add(1)
    stale = cache.begin([], [])
    cache.begin([0], [20]).attend(0, q, k, v)
    for error, text, call in [
        (st.CacheFull, "needs 2 pages", lambda: cache.begin([0, 1], [13, 1])),
        (st.InvalidArgument, "cache has changed", lambda: stale.attend(0, q, v, k)),
        (st.InvalidArgument, "no sequence 2", lambda: cache.read(2, 0)),
        (st.InvalidArgument, "seqs is of type int", lambda: cache.begin(0, 1)),
        (st.InvalidArgument, "lengths is of type list", lambda: cache.begin([0], [1.5])),
        (st.InvalidArgument, "an entry of parents", lambda: cache.begin([0], [1], parents=[-1])),
        (st.InvalidArgument, "seq is of type str", lambda: cache.add("a")),
        (st.CacheFull, "hold 2 pages", lambda: cache.copy(num_pages=1)),
        (st.InvalidArgument, "int64", lambda: st.KVCache(1, 1, 8, num_pages=1, like=q.long())),
        (TypeError, "cannot be pickled", lambda: pickle.dumps(stale)),
    ]:
        with pytest.raises(error, match=text):
            call()
        assert (cache.length(0), cache.length(1), cache.free_pages) == (20, 0, 1)
        assert_same_bits(cache.read(0, 0), (k, v))


def test_a_scale_for_each_layer_is_not_taken_for_one_for_each_head():
    like, by_layer = torch.zeros(1), torch.tensor([[1.0], [2.0]])
    with pytest.raises(st.InvalidArgument, match=r"rows of 1, expected \[2, 2\]"):
        st.KVCache(2, 2, 8, num_pages=1, like=like, fp8_scales=(by_layer, 1))
    cache = st.KVCache(2, 2, 8, num_pages=1, like=like, fp8_scales=(by_layer.expand(2, 2), 1))
    cache.add(0)
    step, x = cache.begin([0], [1]), torch.full((1, 2, 8), 1e4)
    for layer in range(2):
        step.attend(layer, x, x, x)
        assert (cache.read(0, layer)[0] == 448 * by_layer[layer]).all()


@pytest.mark.gpu
def test_a_graph_replays_while_the_host_runs_ahead():
    q, k, v = inputs(8, "cuda")
    steps = [([0, 1], [5, 3], None), ([1], [4], [[-1, 0, 0, 1]]), ([2, 0, 1], [1, 6, 1], None)]
    steps += [([2, 1], [4, 4], None)] * 40
    fresh = [inputs(8, "cuda") for _ in steps]

    def run(in_graph):
        cache = st.KVCache(1, KV_HEADS, DIM, num_pages=32, like=q, rope=st.Rope(DIM))
        graph, outs = torch.cuda.CUDAGraph(), []
        step = cache.begin([], [])
        with torch.cuda.graph(graph):
            out, _ = step.attend(0, q, k, v)
        cache.add(0)
        cache.add(1, window=6, sinks=1)
        if in_graph:
            stall()
        for (seqs, lengths, parents), new in zip(steps, fresh, strict=True):
            step = cache.begin(seqs, lengths, parents=parents)
            torch._foreach_copy_([q, k, v], new)
            graph.replay() if in_graph else step.attend(0, q, k, v, out=out)
            outs.append(out.clone())
            if parents:
                cache.accept(1, 3)
                cache.fork(0, 2)
        assert not in_graph or not torch.cuda.current_stream().query(), "a call has synchronised"
        return torch.stack(outs)

    expected = run(in_graph=False)
    torch.testing.assert_close(run(in_graph=True), expected, rtol=0, atol=4e-3)
