"""A random DeepSeek-V3.2 of transformers, against its weights on our kernels and latent caches."""

import copy

import pytest
import torch

import sparsetile as st
from paging import shuffled_table

BATCH, PROMPT, DECODE_STEPS, TOP_K = 2, 45, 5, 16
PAGE_SIZE, PAGES_EACH = 16, 4


@pytest.fixture(scope="module")
def modeling():
    return pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")


def make_model(modeling, device, dtype):
    """Small, but for the rows of both caches. Large weights make each softmax far from uniform."""
    config = modeling.DeepseekV32Config(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=48,
        qk_nope_head_dim=32,
        v_head_dim=24,
        index_topk=TOP_K,
        initializer_range=0.12,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    return modeling.DeepseekV32Model(config).to(device, dtype).eval()


def record_own_code(model):
    """Runs a prefill and decode steps. Gives each layer's steps: input, rotation, picks, output."""
    records = {layer.self_attn: [] for layer in model.layers}
    picks, hooks = [], []

    def record(attention, _, given, output):
        step = given["hidden_states"], given["position_embeddings"], picks.pop(), output[0]
        records[attention].append(step)

    for attention in records:
        hooks.append(attention.indexer.register_forward_hook(lambda *call: picks.append(call[2])))
        hooks.append(attention.register_forward_hook(record, with_kwargs=True))
    cache = None
    for count in [PROMPT] + [1] * DECODE_STEPS:
        tokens = torch.randint(128, (BATCH, count)).to(model.device)
        cache = model(tokens, past_key_values=cache, use_cache=True).past_key_values
    for hook in hooks:
        hook.remove()
    return records


class LatentAttention:
    """One layer's weights, run on our kernels."""

    def __init__(self, modeling, attention):
        self.modeling, self.attention, self.length = modeling, attention, 0
        weight = attention.o_proj.weight
        self.table = shuffled_table(weight.device, BATCH, PAGES_EACH)
        self.latents, self.index_keys = (
            st.Pages(weight.new_full((BATCH * PAGES_EACH, PAGE_SIZE, width), torch.nan))
            for width in (576, 128)
        )

    def __call__(self, x, rotation):
        own = self.attention
        positions = self.length + torch.arange(x.shape[1], device=x.device)
        self.length += x.shape[1]
        slots = self.table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        q_latent = own.q_a_layernorm(own.q_a_proj(x))
        picks = self.select(x, q_latent, rotation, slots, (positions + 1).expand(BATCH, -1))
        return picks, own.o_proj(self.attend(x, q_latent, rotation, slots, picks).flatten(2))

    def select(self, x, q_latent, rotation, slots, ends):
        own = self.attention.indexer
        q, k = own.wq_b(q_latent).unflatten(2, (-1, 128)), own.k_norm(own.wk(x))[:, :, None]
        rotate = self.modeling.apply_rotary_pos_emb
        q[..., :64], k[..., :64] = rotate(q[..., :64], k[..., :64], *rotation, unsqueeze_dim=2)
        self.index_keys.write(slots, k[:, :, 0])
        weights = own.weights_proj(x)  # Its positive constant factors change no pick.
        return st.select_tokens(
            q, self.index_keys, weights, TOP_K, ends=ends, block_table=self.table
        )

    def attend(self, x, q_latent, rotation, slots, picks):
        own = self.attention
        q, q_rotary = own.q_b_proj(q_latent).unflatten(2, (16, -1)).split([32, 64], -1)
        latent, k_rotary = own.kv_a_proj_with_mqa(x).split([512, 64], -1)
        rotate = self.modeling.apply_rotary_pos_emb_interleave
        q_rotary, k_rotary = rotate(q_rotary, k_rotary[:, :, None], *rotation, unsqueeze_dim=2)
        self.latents.write(slots, torch.cat([own.kv_a_layernorm(latent), k_rotary[:, :, 0]], -1))

        to_keys, to_values = own.kv_b_proj.weight.unflatten(0, (16, -1)).split([32, 24], 1)
        q = torch.cat([torch.einsum("bshd,hdc->bshc", q, to_keys), q_rotary], -1)
        out, _ = st.sparse_mla(q, self.latents, picks, scale=own.scaling, block_table=self.table)
        return torch.einsum("bshc,hdc->bshd", out, to_values)


def as_ours(picks, length):
    """Ascending, then -1 for what an early query fills its list up with: -1 or future tokens."""
    positions = torch.arange(length - picks.shape[1], length, device=picks.device)
    picks = picks.masked_fill((picks < 0) | (picks > positions[:, None]), length).sort().values
    return picks.masked_fill(picks == length, -1)


def exact_outputs(attention, steps):
    """The layer's own code in float64, on all tokens at once and with the same picks."""
    inputs, rotations, picks, _ = zip(*steps, strict=True)
    x = torch.cat(inputs, 1).double()
    rotation = [torch.cat(parts, 1).double() for parts in zip(*rotations, strict=True)]
    exact = copy.deepcopy(attention).double()
    exact.indexer.forward = lambda *_, **__: torch.cat(picks, 1)
    causal = x.new_full((BATCH, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
    return exact(x, rotation, causal)[0].split([part.shape[1] for part in inputs], 1)


@pytest.mark.parametrize(
    ("place", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_same_picks_and_output_in_prefill_and_decode(modeling, place, dtype):
    unit = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    for attention, steps in record_own_code(make_model(modeling, place, dtype)).items():
        ours = LatentAttention(modeling, attention)
        for step, exact in zip(steps, exact_outputs(attention, steps), strict=True):
            x, rotation, own_picks, own_output = step
            picks, output = ours(x, rotation)
            assert torch.equal(picks, as_ours(own_picks, ours.length))
            own_error = (own_output - exact).abs().max()
            assert own_error <= 4 * unit * exact.abs().max()
            assert (output - exact).abs().max() <= 2 * own_error + unit * exact.abs().max()
        assert ours.length == PROMPT + DECODE_STEPS
