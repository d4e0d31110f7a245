"""The cases of `bench` for dispatch and combine."""

import json
from pathlib import Path


def test_bench_counts_each_hop_once(cli, device):
    flags = ("--queries", 3, "--picks", 1, "--replays", 1, "--json", "report.json")
    cli.succeed("bench", "dispatch-decode", "combine-decode", "--device", device, *flags)
    dispatch, combine = json.loads(Path("report.json").read_text())["cases"]
    assert dispatch["bytes"] == 8 * 3 * (14336 + 3 * 7392)
    assert combine["bytes"] == 8 * 3 * 6 * 14336
    assert 0 < dispatch["share_of_allowed_error"] <= 1
    assert 0 < combine["share_of_allowed_error"] <= 1
