"""What FlashAttention's functions share, as a call of `attention`."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sparsetile._attention import attention
from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._mla import dense_mla
from sparsetile._pages import Pages
from sparsetile._scalars import boolean, integer, real
from sparsetile._tracing.combinable import Function
from sparsetile.compat._flash_keys import E4M3, Keys, expect, places_of

Window: TypeAlias = tuple[int | None, int | None] | list[int] | None
Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]

# The engines' keywords that we have nothing for, with the value that asks for nothing.
_NEUTRAL = {"dropout_p": 0, "cp_world_size": 1, "cp_rank": 0, "only_qv": False}
# Those that only choose among FlashAttention's own kernels.
_IGNORED = ("fa_version", "ver", "scheduler_metadata")
_HONOURED = ("out", "sinks", "s_aux", "alibi_slopes", "return_softmax_lse")

# The tuned shape of `dense_mla`.
_MLA_WIDTHS, _MLA_HEADS = (64, 512), 256


def check_keywords(operation: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or name in _HONOURED or name in _IGNORED:
            continue
        if name not in _NEUTRAL:
            raise Unsupported(f"{operation}: {name} is given, expected None")
        if not isinstance(value, (int, float)) or value != _NEUTRAL[name]:
            raise Unsupported(f"{operation}: {name} is {value}, expected {_NEUTRAL[name]}")


class Reach:
    """Which keys a query sees. A negative side has no limit."""

    def __init__(self, operation: str, causal: bool, window: Window, chunk: int) -> None:
        window = (-1, -1) if window is None else window
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise wrong_type(operation, "window_size", window, "(left, right)")
        left, right = (-1 if x is None else integer(operation, "window_size", x) for x in window)
        self.left = min(left, 2**30)
        self.right = 0 if boolean(operation, "causal", causal) else min(right, 2**30)
        self.chunk = integer(operation, "attention_chunk", chunk)

    def is_limited(self) -> bool:
        return self.left >= 0 or self.right >= 0 or self.chunk > 0

    def window(self) -> int | None:
        return self.left + 1 if self.right == 0 and self.left >= 0 else None

    def mask(self) -> Function | None:
        """For what `causal` and `window` cannot say."""
        left, right, chunk = self.left, self.right, self.chunk
        if chunk <= 0 and (right == 0 or not self.is_limited()):
            return None
        left, right = (2**30 if side < 0 else side for side in (left, right))
        if chunk <= 0:
            return lambda b, h, q, kv: (q - kv <= left) & (kv - q <= right)
        return lambda b, h, q, kv: (
            (q - kv <= left) & (kv - q <= right) & (q // chunk == kv // chunk)
        )


@dataclass(frozen=True)
class Call:
    operation: str
    reach: Reach
    scale: float | None
    softcap: float
    descales: Descales
    num_splits: int
    keywords: dict[str, Any]
    q_starts: Tensor | None = None
    q_offset: Tensor | None = None

    def attend(
        self, q: Tensor, qv: Tensor | None, keys: Keys, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`lse` is laid out as `attention` gives it."""
        k_scale = v_scale = late_scale = None
        if keys.k.dtype == E4M3:
            if qv is not None:
                raise Unsupported(f"{self.operation}: qv is given with e4m3 keys, expected 16 bits")
            q, k_scale, v_scale, late_scale = self._descaled(q, keys.k.shape[-2])
            keys = keys.paged()
        k, reach = keys.k, self.reach
        sink = self.keywords.get("sinks")
        options: dict[str, Any] = {
            "scale": self.scale,
            "causal": reach.right == 0,
            "sink": self.keywords.get("s_aux") if sink is None else sink,
            "q_starts": self.q_starts,
            "batch_invariant": self.num_splits == 1,
            "out": out,
        }
        cap = real(self.operation, "softcap", self.softcap)
        beyond_mla: dict[str, Any] = {
            "mask": reach.mask(),
            "score": self._alibi(q),
            "window": reach.window(),
            "softcap": None if cap <= 0 else cap,
            "q_offset": self.q_offset,
        }
        if qv is not None:
            expect(self.operation, "qv", qv, q, *q.shape[:-1], keys.v.shape[-1])
            is_mla = (q.shape[-1], qv.shape[-1]) == _MLA_WIDTHS and q.shape[-2] <= _MLA_HEADS
            q, k = torch.cat([qv, q], -1), keys.values_then_keys()
            is_plain = all(value is None for value in beyond_mla.values())
            if is_mla and is_plain and keys.table is not None and k.shape[2] == 1:
                return dense_mla(q, Pages(k), keys.table, keys.lengths, **options)
        result, lse = attention(
            q, k, keys.v, kv_starts=keys.starts, block_table=keys.table, kv_lengths=keys.lengths,
            k_scale=k_scale, v_scale=v_scale, **options, **beyond_mla,
        )  # fmt: skip
        if late_scale is not None:
            result *= self._by_row(late_scale, q)
        return result, lse

    def _sequences(self, q: Tensor) -> int:
        return len(q) if self.q_starts is None else len(self.q_starts) - 1

    def _alibi(self, q: Tensor) -> Function | None:
        slopes = self.keywords.get("alibi_slopes")
        if slopes is None:
            return None
        if getattr(slopes, "ndim", 0) == 1:
            slopes = slopes.expand(self._sequences(q), -1)
        expect(self.operation, "alibi_slopes", slopes, q, self._sequences(q), q.shape[-2])
        return lambda x, b, h, q, kv: x - slopes[b, h] * abs(q - kv)

    def _by_row(self, scales: Tensor, q: Tensor) -> Tensor:
        """From `[B, Hkv]` to a factor for each row of `q`."""
        by_head = scales.repeat_interleave(q.shape[-2] // scales.shape[1], 1)
        return by_head[places_of(q, self.q_starts)[0]][..., None]

    def _descaled(
        self, q: Tensor, heads: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """`q` in 16 bits, the scales that all sequences share, and any other scale of values."""
        if heads == 0 or q.shape[-2] % heads:
            raise InvalidArgument(
                f"{self.operation}: k has {heads} heads, expected a divisor of q's {q.shape[-2]}"
            )
        count = self._sequences(q)
        q_descale, k_descale, v_descale = (
            None
            if scales is None or count == 0
            else expect(self.operation, f"{name}_descale", scales, q, count, heads)
            for name, scales in zip("qkv", self.descales, strict=True)
        )
        if q.dtype == E4M3:
            q = q.bfloat16()
        else:
            q_descale = None

        def is_shared(scales: Tensor) -> bool:
            return count == 1 or scales.stride(0) == 0

        k_scale = None
        for scales in (q_descale, k_descale):
            if scales is not None and is_shared(scales):
                k_scale = scales[0] if k_scale is None else k_scale * scales[0]
        own = [s for s in (q_descale, k_descale) if s is not None and not is_shared(s)]
        if own:
            q = (q * self._by_row(own[0] if len(own) == 1 else own[0] * own[1], q)).to(q.dtype)
        if v_descale is not None and is_shared(v_descale):
            return q, k_scale, v_descale[0], None
        return q, k_scale, None, v_descale
