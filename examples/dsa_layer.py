"""A whole DeepSeek Sparse Attention layer on FP8 caches: `python examples/dsa_layer.py [cpu|cuda]`.

Three prompts are prefilled as one ragged batch, and then decoded together. Both kinds of step run
the same code: write both caches, select tokens, attend. On a GPU the decode step is one CUDA graph,
which also advances the positions. Each step is checked against plain PyTorch.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import inf

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, rms_norm

import sparsetile as st

HIDDEN, HEADS, HEAD_DIM = 256, 16, 32
LATENT, ROTARY = 512, 64
INDEX_HEADS, INDEX_DIM, TOP_K = 64, 128, 64
SCALE = (HEAD_DIM + ROTARY) ** -0.5
PAGE_SIZE, PAGES_PER_SEQUENCE = 64, 3
# In decode the first outgrows TOP_K, and the first two start a new page.
PROMPTS, DECODE_STEPS = [61, 126, 90], 6


@dataclass
class Batch:
    """The tokens of a step, sequence after sequence."""

    hidden: Tensor  # [T, HIDDEN]
    sequences: Tensor  # [T]
    positions: Tensor  # [T]
    q_starts: Tensor  # [B + 1]
    block_table: Tensor  # [B, P]


@dataclass
class Step:
    """A step's output, and the values on the way there, for `check`."""

    output: Tensor
    latent: Tensor
    index_key: Tensor
    index_q: Tensor
    weights: Tensor
    picks: Tensor
    q: Tensor
    attended: Tensor


def slots_of(block_table: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
    return block_table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary embedding of the last ROTARY numbers of `x [T, heads, D]`."""
    frequencies = 10000 ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    plain, a, b = x.split([x.shape[-1] - ROTARY, ROTARY // 2, ROTARY // 2], -1)
    return torch.cat([plain, a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def new_cache(format: str, num_pages: int, device: str) -> st.Pages:
    shape = (num_pages, st.Pages.page_bytes(format, PAGE_SIZE))
    return st.Pages(torch.empty(shape, dtype=torch.uint8, device=device), format, PAGE_SIZE)


class Layer(nn.Module):
    def __init__(self, num_pages: int, device: str) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, device=device, dtype=torch.bfloat16)
        self.to_q = linear(HIDDEN, HEADS * (HEAD_DIM + ROTARY))
        self.to_latent = linear(HIDDEN, LATENT + ROTARY)
        self.latent_to_keys = linear(LATENT, HEADS * HEAD_DIM)
        self.latent_to_values = linear(LATENT, HEADS * HEAD_DIM)
        self.to_output = linear(HEADS * HEAD_DIM, HIDDEN)
        self.to_index_q = linear(HIDDEN, INDEX_HEADS * INDEX_DIM)
        self.to_index_key = linear(HIDDEN, INDEX_DIM)
        self.to_weights = linear(HIDDEN, INDEX_HEADS)
        self.latents = new_cache("fp8_v32", num_pages, device)
        self.index_keys = new_cache("fp8_index", num_pages, device)

    def forward(self, batch: Batch) -> Step:
        x, positions = batch.hidden, batch.positions
        paging = {"block_table": batch.block_table, "q_starts": batch.q_starts}

        # Write both caches.
        content, rotary = self.to_latent(x).split([LATENT, ROTARY], -1)
        latent = torch.cat([rms_norm(content, [LATENT]), rotary], -1)
        latent = rotate(latent[:, None], positions)[:, 0]
        index_key = layer_norm(self.to_index_key(x), [INDEX_DIM])
        index_key = rotate(index_key[:, None], positions)[:, 0]
        slots = slots_of(batch.block_table, batch.sequences, positions)
        self.latents.write(slots, latent)
        self.index_keys.write(slots, index_key)

        # Select. The scale that brings a head into e4m3 is positive, so it moves into its weight.
        index_q = rotate(self.to_index_q(x).unflatten(1, (INDEX_HEADS, -1)), positions).float()
        q_scale = index_q.abs().amax(-1).clamp(min=1e-4) / 448
        index_q = (index_q / q_scale[..., None]).to(torch.float8_e4m3fn)
        weights = self.to_weights(x) * q_scale
        picks = st.select_tokens(
            index_q, self.index_keys, weights, TOP_K, ends=positions + 1, **paging
        )

        # Attend to the latents themselves: the keys' projection moves to the queries, and the
        # values' to the result. Picks are positions, which sparse_mla takes as they are.
        q = rotate(self.to_q(x).unflatten(1, (HEADS, -1)), positions)
        to_keys = self.latent_to_keys.weight.unflatten(0, (HEADS, -1))
        to_values = self.latent_to_values.weight.unflatten(0, (HEADS, -1))
        absorbed = torch.einsum("thd,hdc->thc", q[..., :HEAD_DIM], to_keys)
        q = torch.cat([absorbed, q[..., HEAD_DIM:]], -1)
        attended, _ = st.sparse_mla(q, self.latents, picks, scale=SCALE, **paging)
        output = self.to_output(torch.einsum("thc,hdc->thd", attended, to_values).flatten(1))
        return Step(output, latent, index_key, index_q, weights, picks, q, attended)


def check(layer: Layer, batch: Batch, step: Step, lengths: list[int]) -> None:
    """Repeats the step in float64, on what the caches hold of each sequence's `lengths` tokens."""
    starts = batch.q_starts.tolist()
    for sequence, length in enumerate(lengths):
        rows, count = (
            slice(*starts[sequence : sequence + 2]),
            starts[sequence + 1] - starts[sequence],
        )
        tokens = torch.arange(length, device=batch.hidden.device)
        slots = slots_of(batch.block_table, torch.full_like(tokens, sequence), tokens)
        latents, keys = layer.latents.read(slots).double(), layer.index_keys.read(slots).double()
        for stored, written in ((latents, step.latent), (keys, step.index_key)):
            torch.testing.assert_close(
                stored[-count:], written[rows].double(), rtol=1 / 16, atol=1e-3
            )

        visible = tokens <= tokens[-count:, None]
        picked = (step.picks[rows, :, None] == tokens).any(1)
        assert not (picked & ~visible).any(), "a future token was picked"
        assert torch.equal(picked.sum(1), visible.sum(1).clamp(max=TOP_K)), "picks are missing"
        index_q, weights = step.index_q[rows].double(), step.weights[rows].double()
        scores = torch.einsum("th,thn->tn", weights, (index_q @ keys.T).relu())
        error = 2**-9 * torch.einsum("th,thn->tn", weights.abs(), index_q.abs() @ keys.abs().T)
        worst_picked = (scores + error).where(picked, inf).amin(1)
        best_left = (scores - error).where(visible & ~picked, -inf).amax(1)
        assert (worst_picked >= best_left).all(), "a better token was left out"

        logits = (SCALE * step.q[rows].double() @ latents.T).where(picked[:, None], -inf)
        expected = logits.softmax(-1) @ latents[:, :LATENT]
        torch.testing.assert_close(step.attended[rows].double(), expected, rtol=1e-2, atol=1e-2)


def new_batch(block_table: Tensor, first: list[int], counts: list[int]) -> Batch:
    """`counts[b]` random tokens of each sequence `b`, from position `first[b]` on."""
    integers = partial(torch.tensor, dtype=torch.int32, device=block_table.device)
    tokens = [(b, first[b] + i) for b, count in enumerate(counts) for i in range(count)]
    sequences, positions = map(integers, zip(*tokens, strict=True))
    hidden = torch.randn(len(tokens), HIDDEN, dtype=torch.bfloat16, device=block_table.device)
    return Batch(hidden, sequences, positions, integers([0, *accumulate(counts)]), block_table)


def decoder(layer: Layer, batch: Batch) -> Callable[[], Step]:
    """A function that decodes the tokens in `batch.hidden`, and moves on by one position."""

    def decode() -> Step:
        step = layer(batch)
        batch.positions += 1
        return step

    if not batch.hidden.is_cuda:
        return decode
    layer(batch)  # cuBLAS cannot start up in a capture. The first replay overwrites these tokens.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step = decode()

    def replay() -> Step:
        graph.replay()
        return step

    return replay


@torch.inference_mode()
def main(device: str) -> None:
    torch.manual_seed(0)
    count = len(PROMPTS)
    layer = Layer(count * PAGES_PER_SEQUENCE, device)
    block_table = torch.randperm(count * PAGES_PER_SEQUENCE, device=device).int().view(count, -1)

    batch = new_batch(block_table, [0] * count, PROMPTS)
    check(layer, batch, layer(batch), PROMPTS)
    print(f"prefill on {device}: lengths {PROMPTS}, correct")

    batch = new_batch(block_table, PROMPTS, [1] * count)
    decode = decoder(layer, batch)
    for done in range(1, DECODE_STEPS + 1):
        batch.hidden.normal_()  # In a model, the embeddings of the tokens just sampled.
        lengths = [prompt + done for prompt in PROMPTS]
        check(layer, batch, decode(), lengths)
        print(f"decode on {device}: lengths {lengths}, correct")


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available() and st.info()["cuda"]["available"]
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if has_gpu else "cpu")
