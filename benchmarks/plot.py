"""Draw the README's figure from a benchmark's JSON. Needs the `plot` extra."""

import argparse
import json
import pathlib

import matplotlib.pyplot as plt

COLOURS = {"the recipe": "#b8b8b8", "jax.jit": "#5b7fa6", "jaxbridge": "#d9622b"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=pathlib.Path, nargs="?", default=pathlib.Path("benchmark.json"))
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/speed.svg"))
    options = parser.parse_args()
    run = json.loads(options.json.read_text())["gpu"]
    rows = [row for row in run["replay"] if row["goals"]]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxbridge", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for place, (name, colour) in enumerate(COLOURS.items()):
        times = [row["microseconds"][name]["median"] for row in rows]
        bars = axes.barh([index + 0.27 * (place - 1) for index in range(len(rows))], times, 0.25, color=colour)
        bars.set_label(name)
        axes.bar_label(bars, [f"{time:,.{int(time < 100)}f}" for time in times], padding=3)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(xscale="log", xlim=(1, 5000), xlabel=f"µs per call on an {run['machine']['device']} (log scale)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(options.out, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main()
