"""Times shapes around the listed cases, to show cliffs: `python benchmarks/sweep.py [FAMILY...]`.

Each line changes one argument of a family's first shape. The limit is the slower of its flops and
its bytes at an H100's rates, plus an empty graph. Memory is that of the results and the workspace.
"""

import argparse

import torch
from gpu_peers.timing import Call, median_microseconds
from sweep_cases import AXES, Work

FLOPS_PER_US, BYTES_PER_US, EMPTY_GRAPH_US = 795e6, 3.11e6, 4.6


def allocated_megabytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def report(change: str, work: Work) -> None:
    time = median_microseconds(work.call)
    limit = max(work.flops / FLOPS_PER_US, work.bytes / BYTES_PER_US) + EMPTY_GRAPH_US
    memory = allocated_megabytes(work.call)
    print(f"  {change:<22}{time:9.1f} us {limit / time:5.0%} of the limit {memory:8.1f} MB")


def main() -> None:
    families = {family.__name__: family for family in AXES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(families))
    names = parser.parse_args().families or families
    if unknown := set(names) - set(families):
        parser.error(f"there is no family {min(unknown)}, expected one of {', '.join(families)}")
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for name in names:
        print(name)
        family = families[name]
        report("", family())
        for argument, values in AXES[family].items():
            for value in values:
                report(f"{argument}={value}".replace("torch.", ""), family(**{argument: value}))


if __name__ == "__main__":
    main()
