"""`bench`, `demo`, `info` and `--version`."""

import json
import re
from pathlib import Path

import pytest


def test_version_and_info_agree(cli):
    version = cli.succeed("--version")
    assert re.fullmatch(r"sparsetile \d+\.\d+\.\d+\n", version)
    info = cli.succeed("info", CUDA_VISIBLE_DEVICES="")
    assert info.startswith(version)
    assert re.search(r"^cuda: not available: \w", info, re.MULTILINE)


def test_bench_counts_only_useful_work(cli, device):
    shape = ("--queries", 64, "--keys", 100, "--picks", 50)
    flags = ("--device", device, "--replays", 2, "--json", "report.json")
    text = cli.succeed("bench", "prefill-main", *shape, *flags)
    assert text.startswith(f"device: {device}")
    assert "64 queries, 16 heads, top 50 of 100 keys, bfloat16" in text

    report = json.loads(Path("report.json").read_text())
    assert report["device"].startswith(device)
    (case,) = report["cases"]
    pairs = sum(min(50, position + 1) for position in range(36, 100))
    assert case["flops"] == pairs * 16 * 2 * (576 + 512)
    assert case["bytes"] == pairs * 1152 + 64 * (16 * (1152 + 1024 + 4) + 50 * 4)
    assert case["tflops"] == pytest.approx(case["flops"] / case["time_us"] / 1e6)
    assert case["runs"] == 2
    assert 0 < case["share_of_allowed_error"] <= 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_bench_runs_every_case_by_default(cli, dtype):
    flags = ("--keys", 24, "--dtype", dtype, "--batch-invariant")
    text = cli.succeed("--device", "cpu", "--threads", 1, "bench", *flags)
    assert "1 thread)" in text
    rows = re.findall(rf"^prefill-(\S+) .* ok .* (\d+) heads.*{dtype}", text, re.MULTILINE)
    assert [(name, int(heads)) for name, heads in rows] == [
        ("main", 16),
        ("h16", 16),
        ("h16-shared", 16),
        ("h64", 64),
        ("h128", 128),
        ("h128-long", 128),
    ]


def test_demo_says_where_it_ran(cli, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    text = cli.succeed("demo", **hidden)
    assert text.startswith(f"device: {device}")
    assert ("GPU not used: " in text) == (device == "cpu")
    assert "4096 queries, 16 heads, top 2048 of 4096 keys, bfloat16" in text
    assert "rows match float64" in text
    assert "useful TFLOPS" in text
