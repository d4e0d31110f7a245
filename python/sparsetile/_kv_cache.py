"""The paged KV cache."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparsetile._arrays import first_kind
from sparsetile._attention import ATTENTION, run_attention
from sparsetile._block_mask import BlockMask
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._objects import Handle, integers, native, reals, sample_of
from sparsetile._operation import Array, Operation, Scalars
from sparsetile._rope import Rope
from sparsetile._scalars import boolean, integer, optional_integer
from sparsetile._tracing.combinable import Function

ATTEND = replace(ATTENTION, name="attend")
_CREATE = Operation("KVCache", lambda index: "like", ("memory",), in_place=True)
_BEGIN = Operation("begin", lambda index: "the cache", ())
_ACCEPT = Operation("accept", lambda index: "the cache", ())
_READ = Operation("read", lambda index: "the cache", ("k", "v"))

_LIMITS = ("num_pages", "max_seqs", "max_step_tokens", "max_seq_tokens")
_NO_BATCH = (None,) * 7


class Step:
    """The new tokens of some sequences, from `KVCache.begin`. It serves until the cache changes."""

    def __init__(self, cache: KVCache, handle: Handle) -> None:
        self._cache = cache  # Its memory must outlive the step.
        self._handle = handle

    def attend(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array,
        *,
        mask: BlockMask | Function | None = None,
        score: Function | None = None,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink: Array | None = None,
        batch_invariant: bool = False,
        out: Array | None = None,
    ) -> tuple[Array, Array]:
        """Stores `k` and `v [T, Hkv, D]` in the layer, then attends causally with `q [T, Hq, D]`.

        The rows are the new tokens of the step's sequences in turn, and any more are padding. The
        options and `(out, lse)` are `attention`'s. Functions see true positions, and `b` counts
        the step's sequences. A CUDA graph of these calls may be replayed after any later `begin`
        of at most `T` tokens.
        """
        if not boolean("attend", "causal", causal):
            raise InvalidArgument("attend: causal is False, expected True: a cache is causal")
        return run_attention(
            ATTEND, q, k, v, mask, score, True, window, scale, softcap, sink, None, _NO_BATCH,
            batch_invariant, out, (self._handle.number, integer("attend", "layer", layer)),
        )  # fmt: skip


class KVCache:
    """Keys and values of many sequences, in pages. A call that fails leaves it as it was.

    Args:
        num_pages: The pool. Each page holds `page_size` tokens of every layer.
        like: An array of the kind, type and device that `q`, `k` and `v` will have.
        value_dim: The numbers in a head of `v`, by default `head_dim`.
        rope: With it, `attend` takes `q` and `k` unrotated.
        inline_rope: Stores keys unrotated, and rotates them by their place in the cache when they
            are attended to, so that a windowed sequence can outrun the model's length.
        fp8_scales: `(k_scale, v_scale)` stores e4m3, as `value / scale`. Each is a number,
            `[kv_heads]` or `[layers, kv_heads]`, and is read now.
        max_seqs, max_step_tokens: The most sequences and new tokens in one step.
        max_seq_tokens: The most tokens that one sequence holds. The default is the whole pool, or
            `2 ** 24 / max_seqs` pages if that is less.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        num_pages: int,
        page_size: int = 16,
        like: Array,
        value_dim: int | None = None,
        rope: Rope | None = None,
        inline_rope: bool = False,
        fp8_scales: tuple[Any, Any] | None = None,
        max_seqs: int = 256,
        max_step_tokens: int = 65536,
        max_seq_tokens: int | None = None,
    ) -> None:
        name = "KVCache"
        self.layers = integer(name, "layers", layers)
        self.kv_heads = integer(name, "kv_heads", kv_heads)
        self.head_dim = integer(name, "head_dim", head_dim)
        self.value_dim = integer(name, "value_dim", head_dim if value_dim is None else value_dim)
        self.page_size = integer(name, "page_size", page_size)
        if rope is not None and not isinstance(rope, Rope):
            raise wrong_type(name, "rope", rope, "a sparsetile.Rope")
        scales = []
        if fp8_scales is not None:
            if not isinstance(fp8_scales, tuple | list) or len(fp8_scales) != 2:
                raise wrong_type(name, "fp8_scales", fp8_scales, "a pair (k_scale, v_scale)")
            scales = [_scales(part, self.layers, self.kv_heads) for part in fp8_scales]
        shape = (self.layers, self.kv_heads, self.head_dim, self.value_dim, self.page_size)
        rope_number = None if rope is None else rope._handle.number
        rotation = (rope_number, boolean(name, "inline_rope", inline_rope))
        lists = [number for part in scales for number in part.buffer_info()]
        self._kind = first_kind(_CREATE, like)
        self._like = sample_of(_CREATE, like)
        self._create(
            (num_pages, max_seqs, max_step_tokens, max_seq_tokens),
            (None, *shape, *rotation, *lists),
        )

    def _create(self, limits: tuple[Any, ...], description: Scalars) -> None:
        self.num_pages = integer("KVCache", "num_pages", limits[0])
        self.max_seqs = integer("KVCache", "max_seqs", limits[1])
        self.max_step_tokens = integer("KVCache", "max_step_tokens", limits[2])
        self.max_seq_tokens = optional_integer("KVCache", "max_seq_tokens", limits[3])
        result = array("q", [0])
        scalars = (*result.buffer_info(), *[getattr(self, name) for name in _LIMITS], *description)
        self._kind.run(_CREATE, (self._like,), (None,), scalars)
        self.nbytes = result[0]
        self._memory = self._kind.empty(self._like, (self.nbytes,), "uint8")
        self._kind.run(_CREATE, (self._like,), (self._memory,), scalars)
        self._handle = Handle(result[0])

    def copy(
        self,
        *,
        num_pages: int | None = None,
        max_seqs: int | None = None,
        max_step_tokens: int | None = None,
        max_seq_tokens: int | None = None,
    ) -> KVCache:
        """A new cache with the same sequences, under the limits given and otherwise the same."""
        given = zip(_LIMITS, (num_pages, max_seqs, max_step_tokens, max_seq_tokens), strict=True)
        limits = tuple(getattr(self, name) if limit is None else limit for name, limit in given)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._create(limits, (self._handle.number,))
        return twin

    def __deepcopy__(self, memo: object) -> KVCache:
        return self.copy()

    def __repr__(self) -> str:
        return (
            f"KVCache({self.layers}, {self.kv_heads}, {self.head_dim}, "
            f"{self.free_pages} of {self.num_pages} pages of {self.page_size} free)"
        )

    def add(self, seq: int, *, window: int | None = None, sinks: int = 0) -> None:
        """Adds an empty sequence.

        With `window`, a query sees the first `sinks` tokens and the last `window`, its own among
        them. Pages with neither are freed when the sequence next begins a step.
        """
        options = optional_integer("add", "window", window), integer("add", "sinks", sinks)
        native("add")(self._handle.number, integer("add", "seq", seq), *options)

    def fork(self, parent: int, child: int, position: int | None = None) -> None:
        """Adds `child` with the first `position` tokens of `parent`, by default all.

        They share pages, and a partly filled one is copied when it is written.
        """
        seqs = integer("fork", "parent", parent), integer("fork", "child", child)
        native("fork")(self._handle.number, *seqs, optional_integer("fork", "position", position))

    def pop(self, seq: int, n: int) -> None:
        """Takes the last `n` tokens off."""
        native("pop")(self._handle.number, integer("pop", "seq", seq), integer("pop", "n", n))

    def remove(self, seq: int) -> None:
        """Forgets a sequence, and frees the pages that no other holds."""
        native("remove")(self._handle.number, integer("remove", "seq", seq))

    def begin(
        self,
        seqs: Sequence[int] | Array,
        lengths: Sequence[int] | Array,
        *,
        parents: Sequence[Sequence[int] | Array | None] | None = None,
    ) -> Step:
        """Reserves room in every layer for `lengths[i]` new tokens of `seqs[i]`.

        Unless it is None, `parents[i]` makes those tokens a draft tree: each names an earlier one,
        or -1 for a root. Raises CacheFull if there are too few pages.
        """
        result = array("q", [0])
        seqs, lengths = integers("begin", "seqs", seqs), integers("begin", "lengths", lengths)
        lists: Scalars = result.buffer_info() + seqs.buffer_info() + lengths.buffer_info()
        if parents is not None:
            sizes, nodes = _trees(parents)
            lists += sizes.buffer_info() + nodes.buffer_info()
        self._kind.run(_BEGIN, (self._memory,), (), (self._handle.number, *lists))
        return Step(self, Handle(result[0]))

    def accept(self, seq: int, leaf: int) -> None:
        """Keeps the path to `leaf` of the sequence's draft tree, or none of it for -1."""
        numbers = integer("accept", "seq", seq), integer("accept", "leaf", leaf)
        self._kind.run(_ACCEPT, (self._memory,), (), (self._handle.number, *numbers))

    def length(self, seq: int) -> int:
        """The sequence's tokens, with those that its window has left behind."""
        return int(native("length")(self._handle.number, integer("length", "seq", seq)))

    @property
    def free_pages(self) -> int:
        """The pages that no sequence holds."""
        return int(native("free_pages")(self._handle.number))

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        """A layer's keys and values `[N, Hkv, D]` as they are stored, in the type of `like`.

        A windowed sequence gives its sinks and then its window.
        """
        numbers = (self._handle.number, integer("read", "seq", seq))
        rows = (native("read_length")(*numbers), self.kv_heads)
        k = self._kind.empty(self._like, (*rows, self.head_dim))
        v = self._kind.empty(self._like, (*rows, self.value_dim))
        self._kind.run(_READ, (self._memory,), (k, v), (*numbers, integer("read", "layer", layer)))
        return k, v


def _scales(given: Any, layers: int, kv_heads: int) -> array[float]:
    """The library goes by their count, which cannot tell a layer's from a head's."""
    numbers = reals("KVCache", "fp8_scales", given)
    rows = given.tolist() if hasattr(given, "tolist") else given
    if len(numbers) > 1 and isinstance(rows[0], list | tuple) and len(rows[0]) != kv_heads:
        raise InvalidArgument(
            f"KVCache: fp8_scales has rows of {len(rows[0])}, expected [{layers}, {kv_heads}] for "
            "the layers and key heads"
        )
    return numbers


def _trees(parents: Any) -> tuple[array[int], array[int]]:
    """The size of each tree, and all their nodes."""
    if not hasattr(parents, "__iter__"):
        raise wrong_type("begin", "parents", parents, "a tree or None for each sequence")
    sizes, nodes = array("q"), array("q")
    for tree in parents:
        before = len(nodes)
        if tree is not None:
            nodes += integers("begin", "an entry of parents", tree)
        sizes.append(len(nodes) - before)
    return sizes, nodes
