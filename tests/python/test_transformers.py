"""Models of transformers give the same results through sparsetile as through their own code."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import sparsetile as st
from sparsetile.transformers import Cache, register
from support import run_python

SMALL = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.15,  # Attention is then far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LENGTHS = (21, 3, 10)


def make_model(kind="llama", device="cpu", dtype=torch.float32):
    register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sparsetile")
    return model.to(device, dtype).eval().requires_grad_(False)


def own(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


def prompts(side="left", device="cpu"):
    ids = torch.randint(1, 97, (len(LENGTHS), 21), generator=torch.Generator().manual_seed(1))
    real = torch.arange(21) < torch.tensor(LENGTHS)[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": (ids * real).to(device), "attention_mask": real.long().to(device)}


def generate(model, batch, **options):
    return model.generate(**batch, **{"max_new_tokens": 12, "do_sample": False} | options)


def logits_in_pieces(model, batch, cache):
    """Of the real tokens, from a prefill, a second one and some decode steps."""
    ids, real = batch["input_ids"], batch["attention_mask"]
    pieces = [
        model(ids[:, begin:end], attention_mask=real[:, :end], past_key_values=cache).logits
        for begin, end in [(0, 12), (12, 18), (18, 19), (19, 20), (20, 21)]
    ]
    return torch.cat(pieces, 1)[real.bool()].double()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_logits(kind, side, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model, batch = make_model(kind, device, dtype), prompts(side, device)
    real = batch["attention_mask"].bool()
    exact = own(model).float()(**batch).logits[real].double()
    plain_error = (own(model)(**batch).logits[real] - exact).abs().max()
    allowed = 2 * plain_error + exact.abs().max() * max(torch.finfo(dtype).eps, 1e-5)
    for cache in (Cache(model.config, page_size=4), transformers.DynamicCache(config=model.config)):
        assert (logits_in_pieces(model, batch, cache) - exact).abs().max() <= allowed


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_tokens(kind):
    model, batch = make_model(kind), prompts()
    expected = generate(own(model), batch)
    assert torch.equal(generate(model, batch, past_key_values=Cache(page_size=2)), expected)
    assert torch.equal(generate(model, batch), expected)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_other_caches(options):
    model, batch = make_model("gemma2"), prompts()
    assert torch.equal(generate(model, batch, **options), generate(own(model), batch))


def test_beam_search():
    model, batch = make_model("gemma2"), prompts()
    tokens = generate(model, batch, num_beams=3, past_key_values=Cache(page_size=4))
    assert torch.equal(tokens, generate(own(model), batch, num_beams=3))


def test_rejected_drafts_are_cropped():
    model = make_model("gemma2")
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4 + [5, 6]])}
    cache = Cache(page_size=2)
    tokens = generate(model, batch, prompt_lookup_num_tokens=3, past_key_values=cache)
    assert torch.equal(tokens, generate(own(model), batch))
    length = cache.get_seq_length()
    with pytest.raises(st.InvalidArgument, match="freed history"):
        cache.crop(-15)
    assert {layer.get_seq_length() for layer in cache.layers} == {length}


def test_a_copied_prefix_serves_several_continuations():
    model, ids = make_model(), prompts()["input_ids"][:1]
    prefix = Cache()
    model(ids[:, :9], past_key_values=prefix)
    for length in (10, 21):
        batch = {"input_ids": ids[:, :length]}
        tokens = generate(model, batch, past_key_values=copy.deepcopy(prefix))
        assert torch.equal(tokens, generate(own(model), batch))


def test_a_window_frees_its_pages_and_a_full_cache_changes_nothing():
    model, cache = make_model("gemma2"), Cache(num_pages=6, page_size=4)
    ids = torch.arange(1, 26)[None]
    for token in range(23):
        model(ids[:, token : token + 1], past_key_values=cache)
    assert [layer.pages.free_pages for layer in cache.layers] == [3, 0]
    with pytest.raises(st.CacheFull):
        model(ids[:, 23:], past_key_values=cache)
    logits = model(ids[:, 23:24], past_key_values=cache).logits
    torch.testing.assert_close(logits[0, 0], own(model)(ids).logits[0, 23], rtol=0, atol=1e-4)


def test_masks_of_other_kinds():
    model, ids = make_model("mistral"), prompts()["input_ids"][:1]
    seen = torch.rand(1, 1, 21, 21).lt(0.5) | torch.eye(21, dtype=torch.bool)
    added = torch.randn(1, 1, 21, 21).masked_fill(~seen, torch.finfo(torch.float32).min)
    packed = {"position_ids": torch.tensor([[*range(12), *range(9)]]), "use_cache": False}
    for ours, theirs in [
        ({"attention_mask": seen}, {"attention_mask": torch.where(seen, 0, added)}),
        ({"attention_mask": added},) * 2,
        (packed,) * 2,
    ]:
        expected = own(model)(ids, **theirs).logits
        torch.testing.assert_close(model(ids, **ours).logits, expected, rtol=0, atol=1e-4)


def test_an_encoder():
    register()
    config = transformers.BertConfig(**SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="sparsetile")
    model, batch = model.eval().requires_grad_(False), prompts("right")
    torch.testing.assert_close(model(**batch)[0], own(model)(**batch)[0], rtol=0, atol=1e-4)


def test_misuse_is_refused():
    model, batch = make_model(), prompts()
    with pytest.raises(st.Unsupported, match='attn_implementation="sparsetile"'):
        own(model)(**batch, past_key_values=Cache())
    with pytest.raises(st.Unsupported, match=r"attention_mask of shape \[3, 1, 21, 21\]"):
        model(batch["input_ids"], attention_mask=torch.zeros(3, 1, 21, 21), past_key_values=Cache())
    cache = Cache()
    model(**batch, past_key_values=cache)
    with pytest.raises(st.InvalidArgument, match=r"expected the \[21, 3, 10\]"):
        model(batch["input_ids"][:, -1:], past_key_values=cache)
    model.config.layer_types = ["full_attention", "linear_attention"]
    with pytest.raises(st.Unsupported, match="linear_attention"):
        Cache(model.config)
    with pytest.raises(st.InvalidArgument, match="the model's config"):
        Cache(model)


def test_a_hybrid_model_runs_only_on_its_own_cache():
    register()
    config = transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sparsetile")
    batch = prompts()
    assert torch.equal(generate(model.eval(), batch), generate(own(model), batch))
    with pytest.raises(st.Unsupported, match="convolution layers"):
        generate(model, batch, past_key_values=Cache())


def test_a_model_that_reads_its_mask_is_refused():
    register()
    config = transformers.DogeConfig(**SMALL)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sparsetile")
    with pytest.raises(st.Unsupported, match="reads its mask"):
        generate(model.eval(), prompts())


def test_importing_sparsetile_leaves_transformers_alone():
    assert run_python("import sparsetile; print('transformers' in sys.modules)") == "False\n"


def test_a_real_model_gives_transformers_own_tokens(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))
    for model in (example["MODEL"], "distilbert/distilgpt2"):
        status = example["main"](["--model", model, "--device", "cpu", "--tokens", "10", "--check"])
        output = capsys.readouterr()
        if "cannot load" not in output.err:
            break
    else:
        pytest.skip(f"no model can be had: {output.err}")
    assert status == 0
    assert output.out.endswith("the tokens equal those of transformers' own attention\n")
