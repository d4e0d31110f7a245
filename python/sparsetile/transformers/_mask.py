"""What a model's forward pass is given in place of a tensor of queries by keys."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from sparsetile._errors import Unsupported
from sparsetile._tracing.combinable import Function

NAME = "sparsetile.transformers"


def _captured(function: Any, maker: Function, name: str) -> Any:
    """A variable of a function that transformers' `maker` has returned; else None."""
    code = getattr(function, "__code__", None)
    if code is None or code not in maker.__code__.co_consts or name not in code.co_freevars:
        return None
    return function.__closure__[code.co_freevars.index(name)].cell_contents


def _parts(function: Function) -> list[Function]:
    """The functions that transformers has joined with "and"."""
    joined = _captured(function, masking_utils.and_masks, "mask_functions")
    return [part for inner in joined for part in _parts(inner)] if joined else [function]


def _window_of(function: Function) -> int | None:
    window = _captured(function, masking_utils.sliding_window_overlay, "sliding_window")
    return window if isinstance(window, int) else None


@dataclass
class NewTokens:
    """The tokens of a forward pass that are not padding."""

    before: list[int]  # in each row, from earlier passes
    counts: list[int]
    rows: torch.Tensor | None  # their places among all `B * Lq`; None if that is all of them
    padding: torch.Tensor | None  # `[B, Lkv]` on the CPU, true for a token


@dataclass
class Mask:
    """The kernels have `causal` and `window` built in. Any other rule is traced."""

    batch: int
    queries: int
    keys: int
    q_offset: int | torch.Tensor  # from the first key
    kv_offset: int = 0
    causal: bool = True
    window: int | None = None
    rule: Function | None = None
    padding: torch.Tensor | None = None  # `[B, keys]`, true for a token

    # generate makes some masks ahead, and the model then takes this for a finished one.
    ndim = 4

    @staticmethod
    def describe(
        batch_size: int,
        q_length: int,
        kv_length: int,
        q_offset: int | torch.Tensor = 0,
        kv_offset: int = 0,
        mask_function: Function = masking_utils.causal_mask_function,
        attention_mask: torch.Tensor | Mask | None = None,
        **_: Any,
    ) -> Mask:
        if isinstance(attention_mask, Mask):
            return attention_mask
        mask = Mask(batch_size, q_length, kv_length, q_offset - kv_offset, kv_offset)
        parts = _parts(mask_function)
        others = [part for part in parts if part is not masking_utils.causal_mask_function]
        mask.causal = len(others) < len(parts)
        if mask.causal and len(others) == 1:
            mask.window = _window_of(others[0])
        if others and not mask.window and others != [masking_utils.bidirectional_mask_function]:
            mask.rule = mask_function
        if attention_mask is not None:
            padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
            mask.padding = padding[:, kv_offset : kv_offset + kv_length].bool()
        return mask

    def contiguous(self) -> Mask:
        return self

    def __radd__(self, scores: object) -> NoReturn:
        raise Unsupported(
            f"{NAME}: the model works attention out by itself, expected one that calls "
            "transformers' AttentionInterface"
        )

    @property
    def dtype(self) -> NoReturn:
        raise Unsupported(f"{NAME}: the model reads its mask, expected one that only passes it on")

    @cached_property
    def _is_padded(self) -> bool:
        return self.padding is not None and not bool(self.padding.all())

    @property
    def function(self) -> Function | None:
        """What `causal` and `window` leave to do."""
        rule, first = self.rule, self.kv_offset
        padding = self.padding if torch.compiler.is_compiling() or self._is_padded else None
        if rule is None:
            return None if padding is None else lambda b, h, q, kv: padding[b, kv]
        if padding is None:
            return lambda b, h, q, kv: rule(b, h, q + first, kv + first)
        return lambda b, h, q, kv: rule(b, h, q + first, kv + first) & padding[b, kv]

    @cached_property
    def new_tokens(self) -> NewTokens:
        """Reads the padding back, once for all layers."""
        past = self.keys - self.queries
        if self.padding is None:
            return NewTokens([past] * self.batch, [self.queries] * self.batch, None, None)
        padding = self.padding.cpu()
        new = padding[:, past:]
        rows = None if new.all() else new.flatten().nonzero()[:, 0].to(self.padding.device)
        return NewTokens(padding[:, :past].sum(1).tolist(), new.sum(1).tolist(), rows, padding)
