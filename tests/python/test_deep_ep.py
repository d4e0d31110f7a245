"""The drop-in for DeepEP on the CPU. test_moe_processes.py runs the same checks on a card."""

from functools import partial

import pytest

import deep_ep_cases as cases
import sparsetile as st
from moe_cases import EXPERTS, MAX_TOKENS, TWO_NODES, in_threads, tokens_of, torch_groups
from sparsetile.compat import deep_ep

make_buffer = partial(deep_ep.Buffer, device="cpu", timeout=20)


@pytest.fixture(scope="module")
def buffers():
    return in_threads(partial(make_buffer, nodes=TWO_NODES), torch_groups(cases.RANKS))


CHECKS = {
    "layout": cases.check_layout,
    "normal": cases.check_normal_mode,
    "asynchronous": partial(cases.check_normal_mode, overlap=True),
    "no tokens": partial(cases.check_normal_mode, count=0),
    "a larger group": partial(cases.check_normal_mode, count=300),
    "layers": cases.check_layers,
    "ue8m0": cases.check_low_latency_layouts,
    "bfloat16": partial(cases.check_low_latency_layouts, use_fp8=False),
    "errors": cases.check_errors,
}


@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(buffers, name):
    in_threads(CHECKS[name], buffers)


def test_what_cannot_be_honoured():
    (group,) = torch_groups(1)
    with pytest.raises(st.Unsupported, match="enable_shrink"):
        make_buffer(group, enable_shrink=True)
    buffer = make_buffer(group, explicitly_destroy=True)
    x, ids, weights = tokens_of(0)
    assert buffer.get_dispatch_layout(ids, EXPERTS)[1] is None
    with pytest.raises(st.Unsupported, match="use_nvfp4"):
        buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_nvfp4=True)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, EXPERTS, use_fp8=False)
    with pytest.raises(st.Unsupported, match="use_logfmt"):
        buffer.low_latency_combine(rows, ids, weights, handle, use_logfmt=True)
    with pytest.raises(st.Unsupported, match="cannot be masked"):
        buffer.low_latency_update_mask_buffer(0, True)
    buffer.destroy()
    with pytest.raises(st.InvalidArgument, match="has been destroyed"):
        buffer.dispatch(x)
