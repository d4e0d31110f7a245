"""FlashMLA's signature and conventions."""

import inspect
from math import inf

import torch

from reference import assert_logs_close, assert_out_accurate, attention
from sparsetile.compat.flash_mla import flash_mla_sparse_fwd
from support import make_case


def test_the_signature():
    parameters = inspect.signature(flash_mla_sparse_fwd).parameters
    names = ["q", "kv", "indices", "sm_scale", "d_v", "attn_sink", "topk_length", "out"]
    assert list(parameters) == names
    assert [parameters[name].default for name in names[4:]] == [512, None, None, None]


def test_statistics_are_natural_logarithms_without_the_sink(device):
    case = make_case(device, heads=64)
    case["indices"][1] = -1
    lengths = torch.tensor([40, 40, 0, 7, 1], dtype=torch.int32, device=device)
    sink = torch.linspace(-3, 6, 64, device=device)
    sink[:2] = torch.tensor([-inf, inf])
    out, max_logits, lse = flash_mla_sparse_fwd(*case.values(), 0.07, 512, sink, lengths)

    case |= {"scale": 0.07, "lengths": lengths}
    assert_out_accurate(out, case | {"sink": sink})
    _, plain_lse, largest = attention(**case)
    assert_logs_close(max_logits, largest)
    assert_logs_close(lse, plain_lse.masked_fill(plain_lse == -inf, inf))
    assert (lse[1:3] == inf).all()
    assert (max_logits[1:3] == -inf).all()
    assert not out[1:3].any()
    assert not out[:, 1].any()


def test_out_as_engines_pass_it(device):
    case = make_case(device, head_dim=512)
    output = torch.zeros(9, 16, 512, dtype=torch.bfloat16, device=device)
    chunk = output[2:7]
    assert flash_mla_sparse_fwd(**case, sm_scale=0.05, out=chunk)[0] is chunk
    assert_out_accurate(output[2:7], case | {"scale": 0.05})
