"""Rope against transformers' own frequencies and rotation."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj.modeling_gptj import rotate_every_two

import sparsetile as st

HEAD_DIM, MODEL_LENGTH = 64, 256
TRAINED = {"original_max_position_embeddings": 64}
TYPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"factor": 4.0, **TRAINED},
    "yarn-deepseek": {
        "factor": 4.0,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
        "truncate": False,
        **TRAINED,
    },
    "longrope": TRAINED,
    "longrope-scaled": {"attention_factor": 1.1, **TRAINED},
}


def parameters(name, share=1.0):
    given = {"rope_type": name.partition("-")[0], "rope_theta": 5e4, **TYPES[name]}
    if name.startswith("longrope"):
        pairs = np.arange(int(HEAD_DIM * share) // 2)
        given |= {"short_factor": list(1 + pairs / 50), "long_factor": list(1.0 + pairs)}
    return given | {"partial_rotary_factor": share}


def their_phases(given, x, positions):
    config = transformers.GPTNeoXConfig(
        hidden_size=2 * HEAD_DIM,
        num_attention_heads=2,
        max_position_embeddings=MODEL_LENGTH,
        rope_parameters=dict(given),
    )
    return neox.GPTNeoXRotaryEmbedding(config)(x, positions[None])


@pytest.mark.parametrize("share", [1.0, 0.25])
@pytest.mark.parametrize("name", TYPES)
def test_each_type_agrees_with_transformers(name, share, device):
    given = parameters(name, share)
    rope = st.Rope(HEAD_DIM, given, max_position_embeddings=MODEL_LENGTH)
    # On both sides of the lengths at which longrope and dynamic change.
    for length in (64, 65, 256, 257, 700):
        positions = torch.arange(length - 1, -1, -7)
        x = torch.randn(len(positions), 3, HEAD_DIM, generator=torch.Generator().manual_seed(0))
        cos, sin = their_phases(given, x, positions)
        expected = neox.apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)[0][0]
        actual = rope.apply(x.to(device), positions.to(device)).cpu()
        # Their angles are float32.
        torch.testing.assert_close(actual, expected, rtol=0, atol=length * 1e-6)


def test_interleaved_pairs_agree_with_transformers():
    x, positions = torch.randn(9, 2, HEAD_DIM), torch.arange(9)
    phases = their_phases(parameters("default"), x, positions)
    cos, sin = (half[0, :, None, : HEAD_DIM // 2].repeat_interleave(2, -1) for half in phases)
    actual = st.Rope(HEAD_DIM, parameters("default"), interleaved=True).apply(x, positions)
    torch.testing.assert_close(actual, x * cos + rotate_every_two(x[None])[0] * sin)


def test_numpy_in_place_and_far_out():
    x = np.random.default_rng(0).standard_normal((3, 1, 8), np.float32)
    positions = np.array([1_000_003, 50_000_000, 2**31 + 5])
    angles = positions[:, None, None] * 1e4 ** (-np.arange(4) / 4)
    expected = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    assert pickle.loads(pickle.dumps(st.Rope(8))).apply(x, positions, out=x) is x
    np.testing.assert_allclose(x[..., :4] + 1j * x[..., 4:], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ("yarn", st.InvalidArgument, "parameters is of type str"),
        ({"full_attention": {}}, st.InvalidArgument, "one layer type"),
        ({"type": "linear"}, st.InvalidArgument, "factor is not given"),
        ({"rope_theta": "1e4"}, st.InvalidArgument, "rope_theta is of type str"),
        ({"short_factor": ["1"]}, st.InvalidArgument, "short_factor"),
        ({"mrope_section": [1, 1, 2]}, st.Unsupported, "mrope_section"),
    ],
)
def test_bad_parameters(given, error, text):
    with pytest.raises(error, match=text):
        st.Rope(8, given)
