"""Run the benchmarks on JAX's default device, write a table, and draw a chart.

Each group has a process of its own, so that not even a crash stops those after it.
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import jax

from benchmarks.harness import described, keep_freed_memory, measure

ON_ACCELERATOR = [
    "layers",
    "ops",
    "sums",
    "windows",
    "sampling",
    "filters",
    "points",
    "groups",
    "matmul",
    "networks",
    "models",
]
"""The groups that need no download, and whose time is the device's. Each is a module here."""

RACES = [*ON_ACCELERATOR, "formats", "language", "eager", "sweep"]
GROUPS = [*RACES, "costs", "compiler"]
HEADINGS = {
    "costs": "| Cost | Figure |\n|---|---|",
    "compiler": "| Threshold or trick | Lost without it |\n|---|---|",
    "races": "| Work | xops, ms | Others, ms (and how many times as fast xops is) |\n|---|--:|---|",
}
FAULT = "**Fault:**"


def write(table, line):
    """Add a line to the table at once, so that it outlasts whatever happens next."""
    print(line, flush=True)
    with table.open("a", encoding="utf-8") as file:
        print(line, file=file)


def run_races(races, table, rounds):
    """The seconds of each contender, for each race that xops finished."""
    results = {}
    for race in races:
        try:
            results[race.name] = measure(race, rounds)
        except Exception as error:
            write(table, f"| {race.name} | | {FAULT} {described(error)} |")
            continue
        (_, ours), *others = results[race.name].items()
        cells = [f"{rival} {t * 1e3:.3g} ({t / ours:.2f}x)" for rival, t in others]
        cells += [f"{FAULT} {fault}" for fault in race.faults]
        write(table, f"| {race.name} | {ours * 1e3:.3g} | {', '.join(cells)} |")
    return results


def run_group(group, arguments):
    keep_freed_memory()
    module, device = importlib.import_module(f"benchmarks.{group}"), jax.devices()[0].device_kind
    machine = f"JAX {jax.__version__} on {device}, {os.cpu_count()} {platform.machine()} cores"
    write(arguments.table, f"{machine}\n\n{HEADINGS.get(group, HEADINGS['races'])}")
    if group in RACES:
        drawn = module.races(arguments.match) if group == "sweep" else module.races()
        races = (race for race in drawn if arguments.match in race.name)
        return run_races(races, arguments.table, arguments.rounds)
    rows = module.rows() if group == "costs" else module.results(arguments.match, arguments.rounds)
    for name, figure in rows:
        write(arguments.table, f"| {name} | {figure} |")
    return {}


def summary(results):
    """How xops stands against the faster of stock JAX and PyTorch."""
    ratios = {
        name: min(rivals) / seconds["xops"]
        for name, seconds in results.items()
        if (rivals := [seconds[rival] for rival in ("JAX", "PyTorch") if rival in seconds])
    }
    if not ratios:
        return "No row has stock JAX or PyTorch beside it."
    worst = min(ratios, key=ratios.get)
    return (
        f"Against the faster of stock JAX and PyTorch: {geometric_mean(ratios.values()):.2f}x in "
        f"the geometric mean of {len(ratios)} rows. The worst is {worst}, at {ratios[worst]:.2f}x."
    )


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
    choices = f"any of {', '.join(GROUPS)}, or accelerator for the first {len(ON_ACCELERATOR)}"
    parser.add_argument("groups", nargs="*", help=f"{choices}; default all")
    parser.add_argument("--match", default="", help="run only the rows that hold this text")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--table", type=Path, default=Path("build/benchmarks.md"))
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.png"))
    arguments = parser.parse_args()
    named = [ON_ACCELERATOR if name == "accelerator" else [name] for name in arguments.groups]
    groups = [name for names in named for name in names] or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    arguments.table.parent.mkdir(parents=True, exist_ok=True)
    arguments.table.write_text("", encoding="utf-8")
    results = {}
    for group in groups:
        write(arguments.table, f"\n## {group}\n")
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results |= process.submit(run_group, group, arguments).result()
        except Exception as error:
            write(arguments.table, f"\n{FAULT} the group stopped. {described(error)}")
    write(arguments.table, f"\n{summary(results)}")
    print(f"\nTable: {arguments.table}")
    if any(len(row) > 1 for row in results.values()) and importlib.util.find_spec("matplotlib"):
        chart(results, arguments.chart)
        print(f"Chart: {arguments.chart}")
    return FAULT in arguments.table.read_text(encoding="utf-8")
