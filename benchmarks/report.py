"""Times every GPU case and the installed peers, and rewrites the benchmark page.

    python benchmarks/report.py
    python benchmarks/report.py --save times.json    # only measures
    python benchmarks/report.py --load times.json    # only writes, and needs no card

Measuring needs PyTorch, and writing matplotlib.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from operator import itemgetter
from pathlib import Path
from typing import Any

import page

ROOT = Path(__file__).resolve().parent.parent
BATCH_INVARIANT_CASES = ("prefill-", "decode-", "dense-mla-", "paged-")


def bench(*arguments: str, architecture: str | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [sys.executable, "-m", "sparsetile", "bench", "--device", "cuda", *arguments]
        forced = {"SPARSETILE_ARCH": architecture} if architecture else {}
        if status := subprocess.run([*command, "--json", path], env=os.environ | forced).returncode:
            sys.exit(status)
        return json.loads(path.read_text())


def times_of(report: dict[str, Any]) -> dict[str, float]:
    return {case["name"]: case["time_us"] for case in report["cases"]}


def middle_of_three() -> dict[str, Any]:
    """A long case is up to 15% slower in a run in which the card meets its power limit."""
    runs = [bench() for _ in range(3)]
    repeats = zip(*(run["cases"] for run in runs), strict=True)
    return runs[0] | {"cases": [sorted(case, key=itemgetter("time_us"))[1] for case in repeats]}


def time_peers(cases: list[str], skipped: list[str]) -> dict[str, dict[str, float]]:
    import torch
    from gpu_peers import PEERS
    from gpu_peers.timing import median_microseconds

    torch.set_default_device("cuda")
    times: dict[str, dict[str, float]] = {}
    for case in cases:
        for name, make_call in PEERS.get(case, {}).items():
            if name in skipped:
                continue
            try:
                time = median_microseconds(make_call(1))
            # A peer may be missing, refuse this card, or have changed its interface.
            except Exception as error:
                print(f"{case:<19} {name} was not timed: {error!r:.100}")
            else:
                print(f"{case:<19} {name} {time:.1f} us")
                times.setdefault(case, {})[name] = time
    return times


def measure(architectures: list[str], skipped_peers: list[str]) -> page.Measurements:
    measured = middle_of_three()
    cases = list(times_of(measured))
    invariant = [case for case in cases if case.startswith(BATCH_INVARIANT_CASES)]
    variations = {"`batch_invariant`": times_of(bench("--batch-invariant", *invariant))}
    for architecture in architectures:
        variations[f"as {architecture}"] = times_of(bench(architecture=architecture))
    return measured | {"variations": variations, "peers": time_peers(cases, skipped_peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    half = parser.add_mutually_exclusive_group()
    half.add_argument("--save", type=Path, metavar="FILE", help="keep the times, and write no page")
    half.add_argument("--load", type=Path, metavar="FILE", help="write the page from kept times")
    parser.add_argument("--arch", nargs="*", default=[], help="also run as these cards, as sm_80")
    parser.add_argument("--skip", nargs="*", default=[], metavar="PEER", help="leave these out")
    arguments = parser.parse_args()
    if arguments.load:
        measured = json.loads(arguments.load.read_text())
    else:
        measured = measure(arguments.arch, arguments.skip)
    if arguments.save:
        arguments.save.write_text(json.dumps(measured, indent=2) + "\n")
    else:
        page.write(measured, ROOT)


if __name__ == "__main__":
    main()
