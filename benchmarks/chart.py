"""Draws the warm passes of the `peers` suite from its saved results."""

import argparse
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from . import harness
from .contenders import CONTENDERS, LIMIT, OURS
from .report import figure, select
from .suites.peers import medians

TITLES = {
    "small": "32×32×3 images",
    "large": "224×224×3 images",
    "variable": "Images of many sizes, randomly cropped",
    "tokens": "Token sequences, padded",
}
# By worker count.
OUR_COLOURS, PEER_COLOURS = {2: "#0b62c4", 0: "#8fbdf0"}, {2: "#5d6670", 0: "#c2c8cf"}
LIMIT_STYLE = {"color": "#b3541e", "linestyle": "--", "linewidth": 1}


def draw_workload(axes, runs):
    rates = {}
    for run in runs:
        if CONTENDERS[run["contender"]].kind != LIMIT:
            rates.setdefault(run["contender"], {})[run["workers"]] = run["warm"] / 1000
    names = sorted(rates, key=lambda name: max(rates[name].values()))
    for row, name in enumerate(names):
        colours = OUR_COLOURS if CONTENDERS[name].kind == OURS else PEER_COLOURS
        for workers, rate in rates[name].items():
            bars = axes.barh(row + (0.2 if workers else -0.2), rate, 0.38, color=colours[workers])
            axes.bar_label(bars, [f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"], padding=3, fontsize=7.5)
    axes.set_yticks(range(len(names)), [CONTENDERS[name].title for name in names])
    for label, name in zip(axes.get_yticklabels(), names, strict=True):
        label.set_fontweight("bold" if CONTENDERS[name].kind == OURS else "normal")
    limit = figure(runs, "warm", contender="gather")
    if limit and names and limit / 1000 > 2 * max(rates[names[-1]].values()):
        # A line this far out would squeeze the bars.
        note = f"bare gather: {limit / 1000:,.0f} →"
        axes.text(1, 0.02, note, transform=axes.transAxes, ha="right", color=LIMIT_STYLE["color"])
    elif limit:
        axes.axvline(limit / 1000, zorder=0, **LIMIT_STYLE)
    axes.set_xlabel("thousand samples/s")
    axes.margins(x=0.12, y=0.02)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(record):
    chart = Figure(figsize=(11, 8.5), layout="constrained")
    for axes, (workload, title) in zip(chart.subplots(2, 2).flat, TITLES.items(), strict=True):
        runs = select(medians(record["results"]), case="passes", workload=workload)
        draw_workload(axes, runs)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_visible(bool(runs))
    machine = record["machine"]
    scale = "" if record["scale"] == 1 else f", at scale {record['scale']:g}"
    chart.suptitle(f"Warm passes on {machine['cores']} cores of {machine['processor']}{scale}; longer is faster")
    legend = [
        Patch(color=PEER_COLOURS[2], label="2 workers (dark)"),
        Patch(color=PEER_COLOURS[0], label="no workers (light)"),
        Patch(fill=False, label=CONTENDERS["gather"].title, **LIMIT_STYLE),
    ]
    chart.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return chart


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--results", type=Path, default=harness.build_folder() / "results", help="has peers.json")
    parser.add_argument("--output", type=Path, default=Path("docs/performance.svg"), help="an .svg or .png file")
    options = parser.parse_args()
    if not (options.results / "peers.json").exists():
        parser.error(f"{options.results} has no peers.json; run `python -m benchmarks peers` first")
    # A fixed salt and no date, so that equal results give an equal file.
    with rc_context({"font.size": 9, "svg.hashsalt": "epochless"}):
        draw(harness.load(options.results, "peers")).savefig(options.output, metadata={"Date": None})
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
