"""Traced functions compute what Python and PyTorch do, are traced once, and refuse clearly."""

import copy
import gc
import math
import weakref
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import sparsetile as st
from sparsetile import _tracing
from support import run_python

GRID = (2, 2, 16, 16)  # b, h, q, kv: one block for each sequence and head
OFFSET = -6
POSITIONS = list(product(range(2), range(2), range(OFFSET, OFFSET + 16), range(16)))
NUMBERS = [7, -3, 0, 12, 5]


def assert_computes(function, expected, tolerance=0):
    """A block is full only if the function is right for all its pairs."""

    def kinds(wanted):
        def agrees(b, h, q, kv):
            return abs(function(b, h, q, kv) - wanted[b, h, q - OFFSET, kv]) <= tolerance

        return st.block_mask(agrees, *GRID, block=16, q_offset=OFFSET).to_blocks().flatten()

    expected = expected.expand(GRID).to(torch.promote_types(expected.dtype, torch.int64)).clone()
    assert kinds(expected).tolist() == [2, 2, 2, 2]
    expected[1, 1, 9, 4] += 1 + expected[1, 1, 9, 4].abs()
    assert kinds(expected).tolist() == [2, 2, 2, 1]


def forms(texts, *parts):
    return some.builds(lambda text, *x: f"({text.format(*x)})", some.sampled_from(texts), *parts)


def truths(numbers):
    """`~ ` with a space is `not`."""
    compared = forms(
        [f"q + {{}} {sign} {{}}" for sign in ["<", "<=", ">", ">=", "==", "!="]], *[numbers] * 2
    )
    return compared | forms(["~ {}", "{} & {}", "{} | {}", "{} ^ {}"], compared, compared)


ARITHMETIC = [
    "{} + {}",
    "{} - {}",
    "{} * {}",
    "minimum({}, {})",
    "maximum({}, {})",
    "-{}",
    "abs({})",
]
DIVISIONS = ["{} // (2 * {} + 1)", "{} % (2 * {} + 1)", "{} // 4", "{} % -3", "~{}", "look_up({})"]
BITS = ["{} & {}", "{} | {}", "{} ^ {}", "{} << h + 1", "{} >> 2"]
VARIABLES = some.sampled_from(["q", "kv", "h", "b"])
INTEGERS = some.recursive(
    VARIABLES | some.integers(-40, 40).map("({})".format),
    lambda inner: (
        forms(ARITHMETIC + DIVISIONS + BITS, inner, inner)
        | forms(["where({}, {}, {})", "{} * {} + {}"], truths(inner), inner, inner)
    ),
    max_leaves=8,
)
# Few enough bits that float32 is exact.
REALS = some.recursive(
    VARIABLES | some.integers(-12, 12).map(lambda quarters: f"({quarters / 4})"),
    lambda inner: forms([*ARITHMETIC, "{} / 4", "{} // -2.0", "{} % 1.5"], inner, inner),
    max_leaves=3,
)
PYTHON = {
    "minimum": min,
    "maximum": max,
    "where": lambda condition, a, b: a if condition else b,
    "look_up": lambda i: NUMBERS[min(max(i + 5 if i < 0 else i, 0), 4)],
}
TRACED = {
    "minimum": st.minimum,
    "maximum": st.maximum,
    "where": st.where,
    "look_up": lambda i: st.table(torch.tensor(NUMBERS))[i],
}


@settings(max_examples=200)
@given(INTEGERS | REALS | truths(INTEGERS))
def test_operators_mean_what_they_do_in_python(text):
    plain = eval("lambda b, h, q, kv: " + text.replace("~ ", "not "), dict(PYTHON))
    expected = torch.tensor([plain(*position) for position in POSITIONS]).view(GRID)
    assert_computes(eval("lambda b, h, q, kv: " + text, dict(TRACED)), expected)


SPELLINGS = """
torch.where(q > kv, q, 2); q.where(q > kv, h); scalar.where(q > kv, h); q.masked_fill(kv > 3, 9)
torch.minimum(q, kv); torch.max(q, kv); q.clamp(-2, 3); torch.clamp(q, max=kv); q.clamp_min(1)
torch.logical_and(q, kv); torch.logical_or(q > 0, h); torch.logical_not(q); (q > 0).logical_xor(kv)
torch.div(q, 4, rounding_mode="floor"); torch.div(q, h - 3, rounding_mode="trunc"); torch.div(q, 4)
torch.div(q / 2, 2, rounding_mode="trunc"); torch.fmod(q, -3); torch.remainder(q, -3); q.sign()
torch.floor_divide(q, 3); torch.round(q / 2); torch.ceil(q / 3); (q / 3).trunc(); (q / 3).long()
torch.exp(q / 4); torch.log(kv + 1); torch.log2(kv + 1); torch.log1p(kv); torch.log10(kv + 1)
torch.sqrt(kv); torch.rsqrt(kv + 1); torch.sigmoid(q / 2); torch.sin(q); torch.cos(q); q.square()
torch.nn.functional.relu(q); torch.nn.functional.silu(q / 2); torch.pow(2, h); 2.0 ** -h; q ** 2
(q / 3).to(torch.int32); (q / 3).to(kv.dtype); (q / 3).type_as(kv); q.bool(); q.to(q.device) / 2
torch.zeros_like(q) + h; torch.full_like(q, 2.5); q.new_ones((), dtype=torch.bool) & (q > 0)
torch.tensor(2.5) * q; scalar - q; q - scalar; scalar >= q; scalar // (kv + 1); scalar % (kv + 1)
scalar / (kv + 1); scalar ** h; scalar & q; 3 < q; torch.eq(q, kv); q.ge(kv); single + q
torch.add(q, kv, alpha=3); q.sub(h); torch.nn.functional.softplus(q / 2)
torch.ops.aten.neg.default(q); q + torch.full((), 2)
rows[h, kv]; rows[h, -1 - kv]; rows[0][kv]; rows[:, 3][h]; (2 * rows)[1, kv] / rows.shape[1]
"""
ARRAYS = {
    "torch": torch,
    "scalar": torch.tensor(5),
    "single": torch.tensor([3]),
    "rows": torch.arange(32).view(2, 16) * 3 % 11,
}


@pytest.mark.parametrize("text", SPELLINGS.strip().replace("\n", "; ").split("; "))
def test_pytorch_spellings_mean_what_they_do_in_pytorch(text):
    function = eval("lambda b, h, q, kv: " + text, dict(ARRAYS))
    assert_computes(function, function(*torch.tensor(POSITIONS).T).view(GRID), 1e-5)


@pytest.mark.parametrize(
    ("traced", "plain"),
    [
        ("np.abs(q) + np.minimum(q, kv) * np.float32(2)", None),
        ("np.where(np.logical_and(q > 0, kv > 3), np.exp(q / 8), np.clip(q, -1, 1))", None),
        ("np.int64(7) % (kv + 1) + (np.int32(3) < q)", None),
        ("math.floor(q / 3) + math.ceil(q / 5) + round(q / 2) + divmod(q, 3)[1]", None),
        ("st.exp(q / 8) + st.log(kv + 1) * st.tanh(q)", "np.exp(q/8) + np.log(kv+1) * np.tanh(q)"),
        ("st.table(rows)[h][kv] + st.table(rows)[..., kv][0]", "rows[h, kv] + rows[0, kv]"),
        ("sum(st.table(rows)[:, kv])", "sum(rows[:, kv])"),
    ],
)
def test_other_spellings(traced, plain):
    names = {"np": np, "math": math, "st": st, "rows": ARRAYS["rows"].numpy()}
    function = eval("lambda b, h, q, kv: " + (plain or traced), names)
    expected = torch.tensor([float(function(*position)) for position in POSITIONS]).view(GRID)
    assert_computes(eval("lambda b, h, q, kv: " + traced, names), expected, 1e-5)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("True if q > kv else False", "st.where"),
        ("q > 0 and kv > 0", "`&`"),
        ("not q", "`~`"),
        ("0 < q < kv", "a < b < c"),
        ("min(q, kv) > 0", "st.minimum"),
        ("math.exp(q) > 1", "st.exp"),
        ("int(q) > 1", r"x\.int\(\)"),
        ("[1, 2][h] > 1", r"st\.table"),
        ("{0: 1}[h] > 1", r"st\.table"),
        ("np.arange(4)[h] > 1", r"st\.table"),
        ("rows[h] > q", r"shape \(16,\) is used as a number"),
        ("rows + q > 0", r"shape \(2, 16\) is used as a number"),
        ("rows[h, q, kv] > 0", "3 indices, expected at most 2"),
        ("rows[h, 2:5] > 0", "no slice"),
        ("rows[h, q / 2] > 0", "look-up is given a float"),
        ("torch.erf(q) > 0", "`erf` has no traced form"),
        ("q.item() > 0", "`item` has no traced form"),
        ("q > 2**64", "64 bits"),
        ("q + 'a'", "type str"),
        ("None", "type NoneType"),
        ("q / 2", "end it with a comparison"),
    ],
)
def test_what_cannot_be_traced_says_what_to_change(text, advice):
    function = eval("lambda b, h, q, kv: " + text, ARRAYS | {"np": np, "math": math})
    with pytest.raises(st.InvalidArgument, match=advice):
        st.block_mask(function, None, None, 16, 16)


def test_a_function_of_other_arguments_is_told_the_signature():
    with pytest.raises(st.InvalidArgument, match=r"block_mask: fn .* \(b, h, q, kv\)"):
        st.block_mask(lambda q, kv: q >= kv, None, None, 16, 16)


def visible_blocks(function):
    return int((st.block_mask(function, None, None, 16, 160, block=16).to_blocks() > 0).sum())


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each tracing."""
    seen, run = [], _tracing._run
    monkeypatch.setattr(_tracing, "_run", lambda *arguments: seen.append(1) or run(*arguments))
    monkeypatch.setattr(_tracing, "_kept", {})
    return seen


def test_new_closures_and_tables_are_not_traced_again(traces):
    config = SimpleNamespace(sizes=SimpleNamespace(block=np.int64(16)))

    def below(limits):
        return st.masks.causal() & (lambda b, h, q, kv: kv < limits[b] * config.sizes.block)

    assert [visible_blocks(below(torch.tensor([n]))) for n in (3, 7, 2)] == [3, 7, 2]
    assert len(traces) == 1


def test_no_table_is_kept_alive():
    table = torch.tensor([32])
    alive = weakref.ref(table)
    assert visible_blocks(st.masks.prefix(table)) == 2
    del table
    gc.collect()
    assert alive() is None


def test_a_ready_mask_is_examined_once(monkeypatch):
    short, long = st.masks.prefix(32), st.masks.prefix(torch.tensor([64]))
    masks = [short, short & long, short | long, (short | long) & st.masks.prefix(48)]
    assert list(map(visible_blocks, masks)) == [2, 2, 4, 3]
    monkeypatch.delattr(_tracing, "Captures")
    assert list(map(visible_blocks, masks)) == [2, 2, 4, 3]


def test_a_function_combined_with_a_ready_mask_is_examined_each_time():
    def below(b, h, q, kv):
        return kv < limit

    ready, changed = st.masks.prefix(64), st.masks.causal()
    changed.function = below
    masks = [ready & below, below & ready, ready & changed, changed & ready]
    for limit in (16, 48):
        assert list(map(visible_blocks, masks)) == [limit // 16] * 4


def test_changes_to_a_ready_mask_are_seen():
    table = torch.tensor([32])
    mask = st.masks.prefix(table)
    assert visible_blocks(mask) == 2
    twin = copy.deepcopy(mask)
    table[0] = 80
    assert [visible_blocks(mask), visible_blocks(twin)] == [5, 5]
    mask.function = lambda b, h, q, kv: kv < limit
    for limit in (16, 48):
        assert visible_blocks(mask) == limit // 16


def test_a_ready_mask_is_no_score_function():
    mask, q = st.masks.causal(), torch.zeros(1, 16, 1, 64)
    st.attention(q, q, q, mask=mask)
    with pytest.raises(st.InvalidArgument, match="score cannot be traced"):
        st.attention(q, q, q, score=mask)


def test_two_names_for_one_table_may_part():
    def below(a, c):
        return lambda b, h, q, kv: kv < a[0 * b] + c[0 * b]

    one, other = torch.tensor([16]), torch.tensor([48])
    assert [visible_blocks(below(one, one)), visible_blocks(below(one, other))] == [2, 4]


HOLDERS = """
limit = 32
def helper(): return limit
class Layer(torch.nn.Module):
    def forward(self, b, h, q, kv): return kv < self.limit
layer = Layer(); layer.limit = 32
items, named, tensor, array = [32], {"limit": 32}, torch.tensor([32, 0]), np.array([32])
def closed(limit=32):
    def change():
        nonlocal limit
        limit = 80
    return (lambda b, h, q, kv: kv < limit), change
closure, change = closed()
def below(b, h, q, kv, limit=32): return kv < limit
bound = partial(below, limit=32)
"""


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("kv < limit", "limit = 80"),
        ("kv < limit", "limit = np.float32(80)"),
        ("kv < helper()", "limit = 80"),
        ("any([limit < 0 for _ in (1, 2)]) | (kv < sum(limit // 2 for _ in (1, 2)))", "limit = 80"),
        ("closure(b, h, q, kv)", "change()"),
        ("below(b, h, q, kv)", "below.__defaults__ = (80,)"),
        ("bound(b, h, q, kv)", "bound.keywords['limit'] = 80"),
        ("kv < items[0]", "items[0] = 80"),
        ("kv < named['limit']", "named['limit'] = 80"),
        ("kv < layer.limit", "layer.limit = 80"),
        ("layer(b, h, q, kv)", "layer.limit = 80"),
        ("layer.forward(b, h, q, kv)", "layer.limit = 80"),
        ("kv < tensor[b]", "tensor[0] = 80"),
        ("kv < tensor[b]", "tensor = torch.tensor([80])"),
        ("kv < tensor.max().item()", "tensor[0] = 80"),
        ("kv < int(tensor[0])", "tensor[0] = 80"),
        ("kv < (tensor + 0)[b]", "tensor[0] = 80"),
        ("kv < 16 * len(tensor)", "tensor = torch.zeros(5, dtype=int)"),
        ("kv < array[0]", "array[0] = 80"),
        ("kv < st.table(array)[b]", "array[0] = 80"),
    ],
)
def test_changes_to_what_a_function_captures_are_seen(text, change):
    names = {"torch": torch, "np": np, "st": st, "partial": partial}
    exec(HOLDERS, names)
    function = eval("lambda b, h, q, kv: " + text, names)
    assert visible_blocks(function) == 2
    exec(change, names)
    assert visible_blocks(function) == 5


def test_tracing_needs_no_pytorch():
    run_python("""
        sys.modules["torch"] = None
        import numpy as np, sparsetile as st

        mask = st.block_mask(st.masks.document(np.arange(32) // 16), None, None, 32, 32, block=16)
        assert mask.to_blocks().tolist() == [[[[2, 0], [0, 2]]]]
    """)
