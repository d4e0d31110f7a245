"""Turns measurements into the tables and the plot of docs/benchmarks.md, and the README's table."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RECORDED = Path(__file__).with_name("recorded_peers.json")
HEADLINES = {
    "prefill-main": "Sparse MLA prefill, 16 heads",
    "prefill-h128": "Sparse MLA prefill, 128 heads",
    "decode-h16-b128": "FP8 sparse decode, 16 heads",
    "decode-b128": "FP8 sparse decode, 128 heads",
    "select-prefill": "Token selection, prefill",
    "attn-causal": "Attention, causal",
    "attn-random": "Attention, random blocks",
    "paged-decode": "Paged attention, decode",
    "paged-prefill": "Paged attention, chunked prefill",
    "forwarder": "MoE combine forwarder, 8 SMs",
}

Measurements = dict[str, Any]


@dataclass(frozen=True)
class Contest:
    """A case against its fastest peer."""

    case: str
    ours: float
    peer: str
    theirs: float
    recorded: bool

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def contests(measured: Measurements) -> dict[str, Contest]:
    """A recorded time stands in only for a peer that was not timed, on the same model of card."""
    recorded = json.loads(RECORDED.read_text()).get(measured["device_name"], {})
    found = {}
    for case in measured["cases"]:
        name = case["name"]
        timed = measured["peers"].get(name, {})
        if times := recorded.get(name, {}) | timed:
            peer = min(times, key=times.__getitem__)
            found[name] = Contest(name, case["time_us"], peer, times[peer], peer not in timed)
    return found


def microseconds(time: float | None) -> str:
    return "" if time is None else f"{time:,.{1 if time < 100 else 0}f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def main_table(measured: Measurements) -> str:
    against = contests(measured)
    rows = []
    for case in measured["cases"]:
        share, contest = case["share_of_limit"], against.get(case["name"])
        rows.append(
            [
                f"`{case['name']}`",
                microseconds(case["time_us"]),
                f"{case['tflops']:,.0f}" if case["tflops"] >= 5 else "",
                "" if share is None else f"{share:.0%}, {case['limit_bound']}",
                contest.peer + " †" * contest.recorded if contest else "",
                microseconds(contest.theirs) if contest else "",
                f"{contest.speedup:.2f}" if contest else "",
            ]
        )
    header = ["case", "us", "TFLOPS", "share of the limit", "fastest peer", "its us", "speed-up"]
    return f"On an {measured['device_name']}:\n\n{table(header, rows)}"


def peers_table(measured: Measurements) -> str:
    ours = {case["name"]: case["time_us"] for case in measured["cases"]}
    rows = [
        [f"`{name}`", peer, microseconds(time), f"{time / ours[name]:.2f}"]
        for name, times in measured["peers"].items()
        for peer, time in times.items()
    ]
    return table(["case", "peer", "its us", "speed-up"], rows) if rows else "None was installed."


def variations_table(measured: Measurements) -> str:
    columns = measured["variations"]
    rows = [
        [
            f"`{case['name']}`",
            microseconds(case["time_us"]),
            *(microseconds(times.get(case["name"])) for times in columns.values()),
        ]
        for case in measured["cases"]
        if any(case["name"] in times for times in columns.values())
    ]
    return table(["case", "default", *columns], rows)


def headlines(measured: Measurements) -> str:
    against = contests(measured)
    rows = [
        [title, microseconds(contest.ours), contest.peer, f"{contest.speedup:.2f}"]
        for name, title in HEADLINES.items()
        if (contest := against.get(name))
    ]
    losses = [f"`{c.case}` ({c.speedup:.2f})" for c in against.values() if round(c.speedup, 2) < 1]
    verdict = f"Slower than the peer: {', '.join(losses)}." if losses else "No case loses."
    return f"{table(['case', 'us', 'against', 'speed-up'], rows)}\n\n{verdict}"


def plot(measured: Measurements, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = list(contests(measured).values())
    shares = {case["name"]: case["share_of_limit"] or 0 for case in measured["cases"]}
    figure = Figure(figsize=(9, 1 + 0.24 * len(shown)), layout="constrained")
    speed, limit = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    names = [contest.case for contest in shown]
    colours = ["tab:blue" if round(contest.speedup, 2) >= 1 else "tab:red" for contest in shown]
    bars = speed.barh(names, [min(contest.speedup, 3) for contest in shown], color=colours)
    speed.bar_label(bars, [f"{contest.speedup:.2f}" for contest in shown], padding=2, fontsize=8)
    speed.axvline(1, color="black", linewidth=0.8)
    speed.set(xlabel="speed-up over the fastest peer (bars end at 3)", xlim=(0, 3.4))
    speed.set_ylim(len(shown) - 0.4, -0.6)
    limit.barh(names, [100 * shares[name] for name in names], color="tab:gray")
    limit.axvline(100, color="black", linewidth=0.8)
    limit.set(xlabel="share of the hardware limit, %")
    figure.suptitle(measured["device_name"])
    figure.savefig(path, dpi=90)


def fill(path: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    text = path.read_text()
    for name, content in sections.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", text)
        text = f"{before}<!-- {name} -->\n{content}\n<!-- end -->{after}"
    path.write_text(text)


def write(measured: Measurements, root: Path) -> None:
    plot(measured, root / "docs/benchmarks.png")
    sections = {"cases": main_table, "peers": peers_table, "variations": variations_table}
    fill(root / "docs/benchmarks.md", {name: make(measured) for name, make in sections.items()})
    fill(root / "README.md", {"headlines": headlines(measured)})
