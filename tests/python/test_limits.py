"""Each documented limit refuses by its number, and exhausted memory raises MemoryError."""

from functools import reduce

import pytest
import torch

import sparsetile as st
from support import run_python

PAST_LENGTH = 2**28 + 1


def zeros(*shape, dtype=torch.float32):
    """Of any size, in one element of memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def integers(*shape):
    return zeros(*shape, dtype=torch.int32)


def mla(heads=1, picks=1):
    return st.sparse_mla(zeros(1, heads, 576), zeros(1, 576), integers(1, picks))


def attention(batch=1, queries=1, keys=1, heads=1, size=64, value_size=64, **options):
    k, v = zeros(batch, keys, 1, size), zeros(batch, keys, 1, value_size)
    return st.attention(zeros(batch, queries, heads, size), k, v, **options)


def paged_attention(columns):
    pages, table = zeros(1, 16, 1, 64), integers(1, columns)
    return st.attention(zeros(1, 1, 1, 64), pages, pages, block_table=table, kv_lengths=integers(1))


def select(heads=1, keys=1, picks=1):
    return st.select_tokens(zeros(1, heads, 8), zeros(keys, 8), zeros(1, heads), picks)


def mask(function=lambda b, h, q, kv: q >= kv, batch=1, heads=1, queries=1):
    return st.block_mask(function, batch, heads, queries, 1, like=zeros(1))


def mask_over(tables):
    tables = [st.table(table) for table in tables]
    return mask(lambda b, h, q, kv: sum(table[q] for table in tables) > kv)


def cache(head_dim=8, num_pages=1, **options):
    return st.KVCache(1, 1, head_dim, num_pages=num_pages, like=zeros(1), **options)


def longrope(size):
    factors = dict.fromkeys(["short_factor", "long_factor"], [1.0] * (size // 2))
    return st.Rope(
        size, {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    )


def group(ranks=1, **options):
    """`group_bytes` answers for the GPU."""
    sizes = {"experts": 8, "hidden": 8, "top_k": 1, "max_tokens": 1}
    return st.moe.group_bytes(ranks, **sizes | options)


# The limit, and a call just past it.
LIMITS = {
    "mla heads": (256, lambda: mla(heads=257)),
    "mla picks": (65536, lambda: mla(picks=65537)),
    "mla table": (
        2**31,
        lambda: st.dense_mla(
            zeros(1, 1, 1, 576), st.Pages(zeros(1, 1, 576)), integers(1, 2**31 + 1), integers(1)
        ),
    ),
    "attention head size": (576, lambda: attention(size=577)),
    "attention value size": (576, lambda: attention(value_size=577)),
    "attention heads": (65536, lambda: attention(heads=65537)),
    "attention sequences": (2**24, lambda: attention(batch=2**24 + 1, value_size=1)),
    "attention queries": (2**28, lambda: attention(queries=PAST_LENGTH, value_size=1)),
    "attention keys": (2**28, lambda: attention(keys=PAST_LENGTH)),
    "attention table": (2**28, lambda: paged_attention(2**24 + 1)),
    "attention offset": (2**28, lambda: attention(q_offset=-PAST_LENGTH)),
    "indexer heads": (128, lambda: select(heads=129)),
    "indexer picks": (65536, lambda: select(picks=65537)),
    "indexer keys": (2**22, lambda: select(keys=2**22 + 1)),
    "top_k picks": (65536, lambda: st.top_k(zeros(2**30, 1), 65537)),
    "top_k scores": (2**22, lambda: st.top_k(zeros(1, 2**22 + 1), 1)),
    "mask steps": (
        2048,
        lambda: mask(lambda b, h, q, kv: reduce(lambda x, _: x * q + kv, range(1025), q) > 0),
    ),
    "mask tables": (21, lambda: mask_over([integers(1) for _ in range(22)])),
    "mask table extent": (2**31 - 1, lambda: mask_over([integers(2**31)])),
    "mask rows": (2**31 - 1, lambda: mask(batch=2**10, queries=2**28)),
    "page size": (2**30, lambda: st.Pages(zeros(1, 2**30 + 1, 8))),
    "cache head size": (576, lambda: cache(head_dim=577)),
    "cache value size": (576, lambda: cache(value_dim=577)),
    "cache pages": (2**27 - 1, lambda: cache(num_pages=2**27)),
    "rope head size": (576, lambda: st.Rope(578)),
    "longrope size": (288, lambda: longrope(290)),
    "reduce_rows sources": (
        65536,
        lambda: st.moe.reduce_rows(zeros(1, 1), integers(1, 65537)),
    ),
    "reduce_rows tokens": (
        2**31,
        lambda: st.moe.reduce_rows(zeros(1, 0), integers(2**31 + 1, 1)),
    ),
    "reduce_rows hidden": (
        2**31,
        lambda: st.moe.reduce_rows(zeros(1, 2**31 + 1), integers(0, 1)),
    ),
    "moe ranks": (512, lambda: group(513)),
    "moe experts": (4096, lambda: group(experts=4097)),
    "moe hidden": (2**20, lambda: group(hidden=2**20 + 1)),
    "moe tags": (1024, lambda: group(tag_words=1025)),
    "moe entries": (2**30, lambda: group(2, max_tokens=2**29 + 1)),
    "moe rounds": (4096, lambda: group(max_tokens=4097, ring_tokens=1)),
    "moe top_k": (32, lambda: group(top_k=33)),
    "moe experts of a rank": (16384, lambda: group(5, experts=4096, placement=[0] * 4096)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_call_past_a_limit_is_refused_by_its_number(name):
    limit, call = LIMITS[name]
    with pytest.raises(st.Unsupported, match=rf"^[\w. ]+: .*\b{limit}\b"):
        call()


def test_exhausted_memory_raises_and_the_library_goes_on():
    run_python("""
        sys.modules["torch"] = None  # It would only be slow to load.
        import resource, numpy as np, pytest, sparsetile as st

        def zeros(*shape, dtype=np.float32):
            return np.lib.stride_tricks.as_strided(np.zeros(1, dtype), shape, [0] * len(shape))

        def attend(size):
            q, kv, picks = zeros(64, 1, size), zeros(1, size), np.zeros((64, 2), np.int32)
            return st.sparse_mla(q, kv, picks, value_dim=1)[1]

        def leave_room(room):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))

        st.set_threads(1)
        expected = attend(8)
        st.set_threads(64)
        leave_room(4 << 20)  # Too little for the threads' stacks.
        assert (attend(8) == expected).all()

        st.set_threads(2)
        leave_room(256 << 20)
        one, row = np.zeros(1, np.float32), zeros(1, 1, 1, 8)
        long = zeros(1, 2**22, 1, 1)
        for call in (
            lambda: attend(2**28),  # Each thread's own buffers.
            lambda: st.attention(zeros(1, 2**28, 1, 8), row, row),  # A result.
            lambda: st.attention(long, long, long, mask=lambda b, h, q, kv: q != kv),
            lambda: st.block_mask(lambda b, h, q, kv: q != kv, 1, 1, 2**26, 2**26, like=one),
            lambda: st.KVCache(8, 8, 128, num_pages=2**20, like=one),
            lambda: st.moe.local_group(
                2, experts=8, hidden=2**16, top_k=8, max_tokens=2**20, like=one
            ),
        ):
            with pytest.raises(MemoryError, match="(?i)memory|allocate"):
                call()
            assert (attend(8) == expected).all()
    """)
