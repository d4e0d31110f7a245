"""The paged cache for `generate`.

A model updates its cache and then attends, and only the second step sees the padding. So `update`
only marks the new keys, and the attention function stores them as it attends.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

from sparsetile._errors import CacheFull, InvalidArgument, Unsupported, wrong_type
from sparsetile._kv_cache import KVCache, Step
from sparsetile._scalars import integer, optional_integer
from sparsetile.transformers._mask import NAME, Mask

_MARK = "_sparsetile_unstored"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass
class Unstored:
    """The mark on keys that have yet to be stored."""

    cache: Cache
    layer: int
    past: int
    value: torch.Tensor


def unstored(key: torch.Tensor) -> Unstored | None:
    """Takes note that the attention function has these keys."""
    mark: Unstored | None = getattr(key, _MARK, None)
    if mark is not None:
        if mark.cache.awaited != mark.layer:
            raise Unsupported(f"{NAME}: Cache cannot serve layers that share their keys")
        mark.cache.awaited = None
    return mark


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """Each layer has a KVCache of its own, since layers differ in window, heads and device."""

    is_sliding = False  # Masks span all columns, whatever the pages hold.
    is_croppable = True
    supports_early_init = False

    def __init__(self, num_pages: int | None, page_size: int, fp8_scales: Any) -> None:
        super().__init__()
        self._num_pages = num_pages
        self._page_size = page_size
        self._fp8_scales = fp8_scales
        self.reset()

    def reset(self) -> None:
        self.pages: KVCache | None = None
        self.is_initialized = False
        self._seqs: list[int] = []  # one for each row of the batch
        self._lengths: list[int] = []
        self._columns = 0  # with the padding
        self._padding: torch.Tensor | None = None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Waits for `attend`, which knows the window."""

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return key_states.view_as(key_states), value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._columns + query_length, 0

    def get_seq_length(self) -> int:
        return self._columns

    def get_max_length(self) -> int:
        return -1

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, options: dict[str, Any]
    ) -> torch.Tensor:
        """All are `[B, L, H, D]`. Padding is not stored, and its rows of the result are zeros."""
        new = mask.new_tokens
        pages = self.pages if self.pages is not None and self._columns else self._start(k, v, mask)
        if new.before != self._lengths:
            raise InvalidArgument(
                f"{NAME}: attention_mask shows {new.before} earlier tokens in its rows, expected "
                f"the {self._lengths} that the cache holds"
            )
        batch = q.shape[:2]
        rows = None if new.rows is None else new.rows.to(q.device)
        packed = [x.flatten(0, 1) if rows is None else x.flatten(0, 1)[rows] for x in (q, k, v)]
        step = self._begin(pages, new.counts)
        self._lengths = [old + count for old, count in zip(new.before, new.counts, strict=True)]
        self._columns += batch[1]
        self._padding = new.padding
        out = step.attend(0, *packed, **options)[0]
        if rows is not None:
            out = out.new_zeros(batch.numel(), *out.shape[1:]).index_copy_(0, rows, out)
        return out.unflatten(0, batch)

    def _start(self, k: torch.Tensor, v: torch.Tensor, mask: Mask) -> KVCache:
        batch, length, heads, head_dim = k.shape
        self.pages = KVCache(
            1,
            heads,
            head_dim,
            value_dim=v.shape[-1],
            num_pages=self._num_pages or batch * (length // self._page_size + 2),
            page_size=self._page_size,
            like=k,
            fp8_scales=self._fp8_scales,
            max_seqs=batch,
            max_step_tokens=max(batch * length, 1),
        )
        self.is_initialized = True
        self._seqs, self._lengths = list(range(batch)), [0] * batch
        for seq in self._seqs:
            self.pages.add(seq, window=mask.window)
        return self.pages

    def _begin(self, pages: KVCache, counts: list[int]) -> Step:
        """Moves to a larger cache when this one is too small."""
        tokens = sum(counts)
        if len(counts) > pages.max_seqs or tokens > pages.max_step_tokens:
            most_tokens = max(tokens, pages.max_step_tokens)
            self.pages = pages = pages.copy(max_seqs=len(counts), max_step_tokens=most_tokens)
        try:
            return pages.begin(self._seqs, counts)
        except CacheFull:
            if self._num_pages is not None:
                raise
        enough = tokens // self._page_size + 2 * len(counts)
        self.pages = pages.copy(num_pages=pages.num_pages + max(pages.num_pages // 2, enough))
        return self.pages.begin(self._seqs, counts)

    def cut(self, columns: int, *, trial: bool = False) -> None:
        """Keeps that many columns. A trial only raises what the real thing would."""
        if self.pages is None or columns >= self._columns:
            return
        padding = None if self._padding is None else self._padding[:, :columns]
        lengths = [columns] * len(self._seqs) if padding is None else padding.sum(1).tolist()
        for seq, old, length in zip(self._seqs, self._lengths, lengths, strict=True):
            if trial:
                self.pages.fork(seq, -1, length)
                self.pages.remove(-1)
            else:
                self.pages.pop(seq, old - length)
        if not trial:
            self._lengths, self._columns, self._padding = lengths, columns, padding

    def pick(self, rows: Sequence[int]) -> None:
        """Makes a new batch of these rows. One that comes twice shares its pages."""
        if self.pages is None:
            return
        parents = [self._seqs[row] for row in rows]
        first = max(self._seqs, default=0) + 1
        children = list(range(first, first + len(parents)))
        for parent, child in zip(parents, children, strict=True):
            self.pages.fork(parent, child)
        for seq in self._seqs:
            self.pages.remove(seq)
        self._seqs, self._lengths = children, [self._lengths[row] for row in rows]
        self._padding = None if self._padding is None else self._padding[list(rows)]

    @property
    def batch_size(self) -> int:
        return len(self._seqs)


class Cache(transformers.Cache):  # type: ignore[misc]
    """A paged cache for a model with `attn_implementation="sparsetile"`.

    Padding takes no room, beams share their pages, and a sliding window frees what it has passed.

    Args:
        config: The model's. If it is given, layers that need another kind of cache are refused now.
        num_pages: The pages of each layer, past which a forward pass raises CacheFull and changes
            nothing. By default the pools grow as they fill.
        fp8_scales: `(k_scale, v_scale)` stores e4m3. Each is a number or `[kv_heads]`, and serves
            every layer.
    """

    def __init__(
        self,
        config: transformers.PreTrainedConfig | None = None,
        *,
        num_pages: int | None = None,
        page_size: int = 16,
        fp8_scales: tuple[Any, Any] | None = None,
    ) -> None:
        if config is not None:
            if not isinstance(config, transformers.PreTrainedConfig):
                raise wrong_type(NAME, "config", config, "the model's config")
            types = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
            if foreign := sorted(set(types) - _LAYER_TYPES):
                raise Unsupported(
                    f"{NAME}: the model has {foreign} layers, expected {sorted(_LAYER_TYPES)}"
                )
        num_pages = optional_integer(NAME, "num_pages", num_pages)
        page_size = integer(NAME, "page_size", page_size)
        for name, number in (("num_pages", num_pages), ("page_size", page_size)):
            if number is not None and number < 1:
                raise InvalidArgument(f"{NAME}: {name} is {number}, expected at least 1")
        super().__init__(layer_class_to_replicate=partial(_Layer, num_pages, page_size, fp8_scales))
        # The layer whose new keys the attention function has not yet taken.
        self.awaited: int | None = None

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.awaited is not None:
            self.awaited = None
            raise Unsupported(
                f"{NAME}: the model did not attend to the keys that it cached, expected one with "
                'attn_implementation="sparsetile" that uses them unchanged'
            )
        key, value = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        setattr(key, _MARK, Unstored(self, layer_idx, self.get_seq_length(layer_idx), value))
        self.awaited = layer_idx
        return key, value

    def attend(
        self, layer: int, q: Any, k: Any, v: Any, mask: Mask, options: dict[str, Any]
    ) -> torch.Tensor:
        """If it fails, the layers before this one give up the forward pass too."""
        columns = self.get_seq_length(layer)
        try:
            return self.layers[layer].attend(q, k, v, mask, options)
        except Exception:
            for other in self.layers:
                other.cut(columns)
            raise

    def _refuse_state(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(
            f"{NAME}: Cache cannot take recurrent or convolution layers; "
            "transformers' own caches can"
        )

    has_previous_state = get_conv_state = update_conv_state = _refuse_state
    get_recurrent_state = update_recurrent_state = _refuse_state

    def crop(self, tokens_to_remove: int) -> None:
        """Takes `-tokens_to_remove` columns off; a positive number is the length to keep."""
        count = int(tokens_to_remove)
        columns = count if count > 0 else max(self.get_seq_length() + count, 0)
        for trial in (True, False):
            for layer in self.layers:
                layer.cut(columns, trial=trial)

    def reset(self) -> None:
        self.awaited = None
        super().reset()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.get_seq_length() > 0:
            rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].tolist()
            for layer in self.layers:
                layer.pick(rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length() > 0:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))
