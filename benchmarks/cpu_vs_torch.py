"""Times the CPU back end against the fastest way to write each case in float32 PyTorch.

    python benchmarks/cpu_vs_torch.py [--threads N] [CASE...]

Both sides get the same threads, and the best of several runs counts. PyTorch is tried in several
forms and chunk sizes. It gets float32 inputs and ready masks at no charge, and need not compute
`lse`. With one thread the attention cases also try FlexAttention, which takes a C++ compiler.
"""

import argparse

import torch
from cpu_cases import attention, mla, selection
from cpu_cases.contest import best_of_torch, time_ours

import sparsetile as st

CASES = mla.CASES | selection.CASES | attention.CASES


def report(name: str) -> None:
    contest = CASES[name]()
    timings = {inputs: time_ours(call) for inputs, call in contest.ours.items()}
    peer, form, expected = best_of_torch(contest.forms)
    for inputs, (ours, result) in timings.items():
        contest.check(result, expected)
        print(
            f"{name:<19} {inputs:<9} {ours * 1e3:>8.1f} {contest.flops / ours / 1e9:>7.0f} "
            f"{peer * 1e3:>11.1f} {peer / ours:>6.2f}  {form}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(arguments.threads)
    st.set_threads(arguments.threads)
    target = st.info()["cpu"]["simd_target"]
    print(f"{target}, {arguments.threads} threads, PyTorch {torch.__version__}")
    print("case                inputs    ours, ms  GFLOPS PyTorch, ms  ratio  its best form")
    for name in arguments.cases or CASES:
        report(name)


if __name__ == "__main__":
    main()
