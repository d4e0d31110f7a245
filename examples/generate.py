"""Generates text with a Hugging Face model, through sparsetile's paged cache and kernels.

    python examples/generate.py "What is a KV cache?" "Name three rivers."
    python examples/generate.py --model path/to/folder --check

The prompts form one padded batch. On a GPU the model runs in bfloat16, and on the CPU in float32.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BatchEncoding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import sparsetile as st
import sparsetile.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "In one sentence, explain to a child why the sky is blue in the day and dark at night.",
    "Count to five.",
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most new tokens of an answer")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare the tokens with those of transformers' own attention and cache; "
        "in bfloat16, rounding alone can change them",
    )
    options = parser.parse_args(arguments)
    if options.device == "auto":
        has_card = st.info()["cuda"]["available"] and torch.cuda.is_available()
        options.device = "cuda" if has_card else "cpu"
    return options


def encode(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str]) -> BatchEncoding:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "left"
    if not tokenizer.chat_template:
        return tokenizer(list(prompts), padding=True, return_tensors="pt")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def greedy(model: PreTrainedModel, batch: BatchEncoding, **options: object) -> torch.Tensor:
    """The new tokens of each prompt."""
    tokens = model.generate(**batch, do_sample=False, **options)
    return tokens[:, batch["input_ids"].shape[1] :]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    sparsetile.transformers.register()
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=dtype, attn_implementation="sparsetile"
        ).to(options.device)
    except (OSError, ValueError) as error:
        print(f"cannot load {options.model}: {error}", file=sys.stderr)
        return 2
    batch = encode(tokenizer, options.prompts).to(options.device)
    limits = {"max_new_tokens": options.tokens, "pad_token_id": tokenizer.pad_token_id}

    start = time.perf_counter()
    tokens = greedy(model, batch, past_key_values=sparsetile.transformers.Cache(), **limits)
    answers = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    seconds = time.perf_counter() - start
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(f"> {prompt}\n{answer.strip()}\n")
    print(
        f"{tokens.shape[1]} steps of {len(tokens)} prompts in {seconds:.1f} s on {options.device}"
    )
    if not options.check:
        return 0
    model.set_attn_implementation("eager")
    same = torch.equal(tokens, greedy(model, batch, **limits))
    print(f"the tokens {'equal' if same else 'DIFFER FROM'} those of transformers' own attention")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
