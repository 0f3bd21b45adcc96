"""Run the benchmarks on JAX's default device, print a table, and draw a chart."""

import argparse
import importlib.util
import os
import platform
from pathlib import Path

import jax

from benchmarks import (
    compiler,
    costs,
    eager,
    language,
    matmul,
    models,
    networks,
    ops,
    sampling,
    windows,
)
from benchmarks.harness import keep_freed_memory, measure

GROUPS = {
    "ops": ops,
    "windows": windows,
    "sampling": sampling,
    "matmul": matmul,
    "models": models,
    "networks": networks,
    "language": language,
    "eager": eager,
}


def report(name, seconds):
    (_, ours), *others = seconds.items()
    rivals = ", ".join(f"{rival} {t * 1e3:.3g} ({t / ours:.2f}x)" for rival, t in others)
    print(f"| {name} | {ours * 1e3:.3g} | {rivals} |", flush=True)


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + len(results) / 4.5), layout="constrained")
    ax, points = figure.subplots(), {}
    for row, seconds in enumerate(results.values()):
        (_, ours), *others = seconds.items()
        for rival, time in others:
            points.setdefault(rival, []).append((time / ours, row))
    for (rival, pairs), marker in zip(points.items(), "os^Dv", strict=False):
        ax.scatter(*zip(*pairs, strict=True), label=rival, marker=marker, zorder=2)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xscale="log", xlabel="Times as fast as (xops wins on the right)")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_yticks(range(len(results)), list(results), fontsize=8)
    ax.set_ylim(len(results) - 0.5, -0.5)
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(points), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*GROUPS, "costs", "compiler"]
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--match", default="", help="run only the rows that hold this text")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.png"))
    arguments = parser.parse_args()
    groups = arguments.groups or names
    if unknown := set(groups) - set(names):
        parser.error(f"no such group: {', '.join(unknown)}")

    keep_freed_memory()
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, {os.cpu_count()} {platform.machine()} cores\n")
    print("| Work | xops, ms | Others, ms (and how many times as fast xops is) |\n|---|--:|---|")
    results = {}
    for race in (race for group in groups if group in GROUPS for race in GROUPS[group].races()):
        if arguments.match in race.name:
            results[race.name] = measure(race, arguments.rounds)
            report(race.name, results[race.name])
    if "costs" in groups:
        print("\n| Cost | Figure |\n|---|---|")
        for name, figure in costs.rows():
            print(f"| {name} | {figure} |", flush=True)
    if "compiler" in groups:
        print("\n| Threshold or trick | Lost without it |\n|---|---|")
        for name, loss in compiler.results(arguments.match, arguments.rounds):
            print(f"| {name} | {loss} |", flush=True)
    if results and importlib.util.find_spec("matplotlib"):
        chart(results, arguments.chart)
        print(f"\nChart: {arguments.chart}")


if __name__ == "__main__":
    main()
