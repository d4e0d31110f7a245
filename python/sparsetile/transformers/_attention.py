"""The function that a model's attention layers call."""

from typing import Any

import torch

from sparsetile._attention import attention
from sparsetile._errors import InvalidArgument, Unsupported
from sparsetile._tracing.combinable import Function
from sparsetile.transformers._cache import Unstored, unstored
from sparsetile.transformers._mask import NAME, Mask

# Some models pass these, and their results would be wrong without them.
_FOREIGN = ("head_mask", "indices", "block_indices", "cache")


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, L, D]`, and gives `[B, Lq, H, Dv]` and no weights."""
    waiting = unstored(key)
    if dropout:
        raise Unsupported(f"{NAME}: dropout is {dropout}, expected 0: call model.eval()")
    for name in _FOREIGN:
        if others.get(name) is not None:
            raise Unsupported(f"{NAME}: the model passes {name}, expected plain attention")
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sink": s_aux}
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask = attention_mask
    if mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        keys = k.shape[1] + (waiting.past if waiting else 0)
        window = sliding_window if causal else None
        mask = Mask(len(q), q.shape[1], keys, keys - q.shape[1], causal=causal, window=window)

    if waiting:
        _check_pageable(waiting, mask, value, position_bias)
        assert isinstance(mask, Mask)
        return waiting.cache.attend(waiting.layer, q, k, v, mask, options), None

    pairs = (len(q), q.shape[2], q.shape[1], k.shape[1])
    biases = [] if position_bias is None else [position_bias.expand(pairs)]
    if isinstance(mask, Mask):
        if mask.keys != k.shape[1]:
            raise Unsupported(
                f"{NAME}: the mask has {mask.keys} keys and the layer {k.shape[1]}, expected a "
                "model that attends to keys as its cache returns them"
            )
        options |= {"causal": mask.causal, "window": mask.window, "mask": mask.function}
        first = mask.q_offset
    else:
        first = 0
        table = _expanded(mask, pairs)
        if table.dtype == torch.bool:
            options["mask"] = lambda b, h, q, kv: table[b, h, q, kv]
        else:
            # Its lowest number stands for "hidden", and would overflow on the way to a logit.
            hidden = torch.finfo(table.dtype).min / 2
            options["mask"] = lambda b, h, q, kv: table[b, h, q, kv] > hidden
            biases.append(table)
    return attention(q, k, v, score=_adding(biases, first), q_offset=first, **options)[0], None


def _check_pageable(
    waiting: Unstored, mask: Mask | torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None
) -> None:
    if value is not waiting.value:
        reason = "values that the model has changed since it cached them"
    elif not isinstance(mask, Mask):
        reason = f"an attention_mask of shape {list(mask.shape)}"
    elif not mask.causal or mask.rule is not None:
        reason = "a mask other than causal, with or without a sliding window"
    elif bias is not None:
        reason = "a position bias"
    else:
        return
    raise Unsupported(f"{NAME}: Cache cannot take {reason}; transformers' own caches can")


def _expanded(mask: torch.Tensor, pairs: tuple[int, ...]) -> torch.Tensor:
    if mask.ndim != 4:
        raise InvalidArgument(
            f"{NAME}: attention_mask has shape {list(mask.shape)}, expected [B, H, Lq, Lkv]"
        )
    return mask[..., : pairs[-1]].expand(pairs)


def _adding(biases: list[torch.Tensor], first: int | torch.Tensor) -> Function | None:
    """A score function. `first` is the position of the first row."""
    if not biases:
        return None
    return lambda x, b, h, q, kv: sum((bias[b, h, q - first, kv] for bias in biases), x)
