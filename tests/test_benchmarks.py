"""A fault in one benchmark stops no other."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import run, sweep
from benchmarks.harness import Race, in_torch, tensor
from tests.table import ENTRIES
from tests.table.mapping import LOOPS

ROOT = Path(__file__).parents[1]


def ones():
    return np.ones(2)


def broken():
    raise RuntimeError("no such\nkernel")


def test_faults_are_written_down_and_the_races_go_on(tmp_path):
    races = [
        Race("ours fails", {"xops": broken, "JAX": ones}),
        Race("theirs fails", {"xops": ones, "JAX": broken, "PyTorch": ones}),
        Race("they differ", {"xops": ones, "JAX": lambda: 2 * ones()}),
        Race("by design", {"xops": ones, "JAX": lambda: 2 * ones()}, unlike={"JAX"}),
    ]
    results = run.run_races(races, table := tmp_path / "table.md", rounds=1)
    assert {name: list(seconds) for name, seconds in results.items()} == {
        "theirs fails": ["xops", "PyTorch"],
        "they differ": ["xops", "JAX"],
        "by design": ["xops", "JAX"],
    }
    rows = table.read_text(encoding="utf-8").splitlines()
    assert [run.FAULT in row for row in rows] == [True, True, True, False]
    assert "JAX failed: RuntimeError: no such kernel" in rows[1] and "JAX disagrees" in rows[2]


def test_every_op_of_the_table_is_in_the_sweep():
    assert set(sweep.RECIPES) == {entry.name for entry in [*ENTRIES, *LOOPS]}


def test_the_summary_takes_the_faster_rival():
    results = {
        "a": {"xops": 1, "JAX": 9, "PyTorch": 8},
        "b": {"xops": 2, "JAX": 1},
        "c": {"xops": 1},
    }
    assert "2.00x in the geometric mean of 2 rows. The worst is b, at 0.50x" in run.summary(results)


def test_pytorch_gives_values_and_gradients():
    torch = pytest.importorskip("torch")
    x, cotangent = tensor(torch, np.float32([1, 2])), tensor(torch, np.float32([1, 10]))
    value, (gradient,) = in_torch(torch, torch.square, x, cotangent=cotangent)()
    assert (value.tolist(), gradient.tolist()) == ([1, 4], [2, 40])


@pytest.mark.slow
def test_a_group_that_stops_is_followed_by_the_next(tmp_path):
    table = tmp_path / "table.md"
    command = [sys.executable, "-m", "benchmarks", "models", "eager", "--match", "floor"]
    command += ["--rounds", "1", "--table", table, "--chart", tmp_path / "chart.png"]
    no_models = os.environ | {"XOPS_MODELS": str(tmp_path)}
    assert subprocess.run(command, cwd=ROOT, env=no_models, check=False).returncode == 1
    before, _, after = table.read_text(encoding="utf-8").partition("## eager")
    assert "the group stopped" in before and "100 eager calls of floor" in after
