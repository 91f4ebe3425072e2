#!/usr/bin/env python3
"""Draw XLA's run time, compile time and memory over Braze's, for each workload. It needs matplotlib.

compare.py --platforms cuda,braze --save-reference xla.json --save braze.json
chart.py xla.json braze.json docs/performance.svg
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from suites import MAIN, registry_of

REGISTRY = {name: workload for suite in MAIN for name, workload in registry_of(suite).items()}
PANELS = {"run_ms": "Run time", "compile_s": "Cold compile time", "peak_mb": "Peak memory"}
WIN, LOSS = "#2a7ab0", "#c8442f"


def draw_panel(axes, title, ratios):
    """Bars grow from 1 on a logarithmic scale, so that a loss is as long as an equal win."""
    colours = [WIN if round(ratio, 2) >= 1 else LOSS for ratio in ratios]
    axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.7)
    for row, ratio in enumerate(ratios):
        label = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
        axes.annotate(label, (max(ratio, 1), row), xytext=(3, 0), textcoords="offset points", va="center")
    axes.set_xscale("log")
    axes.set_xlim(min(*ratios, 1) / 1.2, 1.5 * max(*ratios, 1) ** 1.2)
    axes.set_title(f"{title}: geometric mean {statistics.geometric_mean(ratios):.2f}x", loc="left")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(which="both", bottom=False, labelbottom=False, left=False)
    axes.spines[:].set_visible(False)


def draw(reference, candidate):
    names = [name for name in REGISTRY if name in reference and name in candidate]
    keys = [key for key in PANELS if all(key in reference[name] and key in candidate[name] for name in names)]
    groups = [REGISTRY[name].group for name in names]
    figure = Figure((2 + 3 * len(keys), 1 + 0.22 * len(names)), layout="constrained")
    (panels,) = figure.subplots(1, len(keys), sharey=True, squeeze=False)
    for axes, key in zip(panels, keys, strict=True):
        draw_panel(axes, PANELS[key], [reference[name][key] / candidate[name][key] for name in names])
        for first in {groups.index(group) for group in groups}:
            axes.axhline(first - 0.5, color="silver", linewidth=0.6)
    panels[0].set_yticks(range(len(names)), [f"{name} ({group})" for name, group in zip(names, groups, strict=True)])
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.suptitle("XLA's figure over Braze's: further right is better for Braze (logarithmic scale)")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("reference", "candidate", "chart"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    reference, candidate = (json.loads(path.read_text()) for path in (options.reference, options.candidate))
    if not REGISTRY.keys() & reference.keys() & candidate.keys():
        parser.error("the two files have no workload of the main suites in common")
    matplotlib.rcParams |= {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "braze"}
    draw(reference, candidate).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
