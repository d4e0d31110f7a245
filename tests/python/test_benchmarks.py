"""The benchmark page's generator, and the peers' calls with our drop-ins in the peers' place."""

import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[2]
H100 = "NVIDIA H100 80GB HBM3"
DROP_INS = {
    "flash_mla": "flash_mla",
    "deep_gemm": "deep_gemm",
    "flash_attn_interface": "flash_attn",
}


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def measurements(card, peers):
    def case(name, time):
        limit = {"share_of_limit": 0.5, "limit_bound": "memory"}
        return {"name": name, "time_us": time, "tflops": 100.0, **limit}

    return {
        "device_name": card,
        "cases": [case("attn-causal", 1000.0), case("paged-decode", 730.0)],
        "variations": {"as sm_80": {"paged-decode": 900.0}},
        "peers": peers,
    }


def test_the_page_names_the_fastest_peer_and_the_losses(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md"):
        shutil.copy(ROOT / name, tmp_path / name)
    peers = {"attn-causal": {"cuDNN": 1200.0, "FlashAttention-2": 3000.0}}
    import_module("page").write(measurements(H100, peers), tmp_path)

    text = (tmp_path / "docs/benchmarks.md").read_text()
    assert "| `attn-causal` | 1,000 | 100 | 50%, memory | cuDNN | 1,200 | 1.20 |" in text
    assert "| FlashAttention-3 † | 365 | 0.50 |" in text
    assert "| `paged-decode` | 730 | 900 |" in text
    assert "Slower than the peer: `paged-decode` (0.50)." in (tmp_path / "README.md").read_text()
    assert (tmp_path / "docs/benchmarks.png").read_bytes().startswith(b"\x89PNG")


def test_recorded_times_hold_for_their_card_only():
    assert import_module("page").contests(measurements("NVIDIA H200", {})) == {}


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        ("prefill-main", "FlashMLA"),
        ("decode-b32", "FlashMLA"),
        ("dense-mla-h16", "FlashMLA"),
        ("select-prefill", "DeepGEMM + FlashInfer"),
        ("select-decode-b64", "DeepGEMM + FlashInfer"),
        ("attn-window", "FlashAttention-3"),
        ("attn-document", "FlashAttention-3"),
        ("paged-draft", "FlashAttention-3"),
    ],
)
def test_a_peers_call_fits_its_interface(monkeypatch, case, peer):
    for theirs, ours in DROP_INS.items():
        monkeypatch.setitem(sys.modules, theirs, import_module(f"sparsetile.compat.{ours}"))
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(top_k=torch.topk))
    result = import_module("gpu_peers").PEERS[case][peer](32)()
    first = result[0] if isinstance(result, tuple) else result
    assert first.isfinite().all()
    assert first.abs().sum() > 0


@pytest.mark.parametrize(
    ("family", "small"),
    [
        ("mla_prefill", {"queries": 2, "keys": 300, "picks": 100}),
        ("mla_decode", {"batch": 2, "heads": 2, "spread": "random"}),
        ("mla_decode_h16", {"batch": 1, "picks": 9, "format": "plain"}),
        ("dense_mla", {"batch": 3, "heads": 2, "tokens": 100, "page": 24, "spread": "one long"}),
        ("select_prefill", {"queries": 2, "keys": 300}),
        ("select_decode", {"batch": 2, "steps": 2, "tokens": 300, "page": 1}),
        ("attention", {"tokens": 50, "window": 7}),
        ("paged_attention", {"batch": 2, "tokens": 50, "dtype": torch.float8_e4m3fn}),
        ("reduce_rows", {"tokens": 3}),
    ],
)
def test_a_family_of_the_sweep_makes_a_valid_call(family, small):
    result = getattr(import_module("sweep_cases"), family)(**small).call()
    first = result[0] if isinstance(result, tuple) else result
    assert first.isfinite().all()
    assert first.max() > 0
