"""Puts the last run's figures in docs/benchmarks.md, and draws its plot."""

import json
import re

from tests.helpers import ROOT

from .harness import Result

HEADER = "| measure | trioturns | beside | ratio | target |\n|---|---|---|---|---|\n"


def results(group):
    return [
        Result(**fields)
        for fields in json.loads((ROOT / f"build/benchmarks/{group}.json").read_text())
    ]


def bars(axes, title, unit, found):
    figures = {"trioturns": found[0].ours} | {result.baseline: result.theirs for result in found}
    names = sorted(figures, key=figures.get, reverse=unit == "ms")
    colours = ["#1f5f8b" if name == "trioturns" else "#b9bec4" for name in names]
    drawn = axes.barh(names, [figures[name] for name in names], color=colours)
    axes.bar_label(
        drawn, [f"{figures[name]:,.{2 if figures[name] < 10 else 0}f}" for name in names], padding=3
    )
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.18)


def main():
    from matplotlib.figure import Figure

    def table(match):
        found = results(match[2])
        if match[2] == "breadth":
            found.sort(key=lambda result: -result.ratio)
        return match[1] + HEADER + "".join(result.row() + "\n" for result in found)

    page = ROOT / "docs" / "benchmarks.md"
    page.write_text(re.sub(r"(<!-- (\w+) -->\n\n)(?:\|.*\n)+", table, page.read_text()))
    figure = Figure(figsize=(11, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set_xscale("log")
    stops = [result for result in results("remote") if result.name == "remote stop, p50"]
    bars(left, "Remote stop, p50 in ms (log scale)", "ms", stops)
    rates = [result for result in results("stores") if result.name == "keyed no-op turns, SQLite"]
    bars(right, "No-op jobs a second", "/s", rates)
    figure.savefig(ROOT / "docs" / "images" / "peers.png", dpi=100)


if __name__ == "__main__":
    main()
