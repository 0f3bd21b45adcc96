"""What users can reach, which must keep working in every later release."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import quant
import xops
import xops_grad
from tests.table import ENTRIES
from tests.table.mapping import LOOPS

ROOT = Path(__file__).parents[1]
PACKAGES = [xops, xops.extend, xops_grad, quant, quant.safetensors, quant.tflite]
# Public, but not functions of arrays. Each has tests of its own.
NOT_OPS = {
    "xops.output_spec",
    "xops_grad.check_gradients",
    "xops_grad.check_op",
    "xops_grad.straight_through",
    "xops_grad.surrogate",
    "quant.assert_close",
    "quant.autoquant",
    "quant.convert",
    "quant.quantize_weights",
    "quant.sensitivity",
}


def signature(f):
    parameters = inspect.signature(f).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def described(name, value):
    if inspect.ismodule(value) or not (inspect.isclass(value) or inspect.isfunction(value)):
        return [name]
    if inspect.isclass(value) and issubclass(value, Warning):
        return [name]
    lines = [name + signature(value)]
    members = (
        {**getattr(value, "__annotations__", {}), **vars(value)} if inspect.isclass(value) else {}
    )
    for member in sorted(m for m in members if not m.startswith(("_", "tree_"))):
        method = getattr(value, member, None)
        lines.append(f"{name}.{member}" + (signature(method) if inspect.isroutine(method) else ""))
    return lines


def surface():
    return [
        line
        for package in PACKAGES
        for name in sorted(package.__all__)
        for line in described(f"{package.__name__}.{name}", getattr(package, name))
    ]


def test_names_and_signatures_are_pinned():
    assert surface() == (ROOT / "tests/public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_nothing_is_public_by_accident(package):
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    reachable = {name for name in {*vars(package), *modules} if not name.startswith("_")}
    assert reachable == set(package.__all__)


def documented():
    """Every public function, and every public method of `Model`."""
    for package in PACKAGES:
        for name in package.__all__:
            if inspect.isfunction(value := getattr(package, name)):
                yield f"{package.__name__}.{name}", value
    for name, value in inspect.getmembers(quant.Model, inspect.isfunction):
        if name == "__call__" or not name.startswith(("_", "tree_")):
            yield f"Model.{name}", value


def test_every_docstring_has_its_arguments_and_an_example():
    lacking = []
    for name, f in documented():
        text = inspect.getdoc(f) or ""
        described = re.findall(r"^    \**(\w+):", text.partition("\nArgs:\n")[2], re.MULTILINE)
        missing = inspect.signature(f).parameters.keys() - {"self", *described}
        lacking += [f"{name}: {argument}" for argument in sorted(missing)]
        if ">>> " not in text:
            lacking.append(f"{name}: an example")
    assert not lacking


def test_every_public_op_is_in_the_table():
    functions = {
        f"{package.__name__}.{name}"
        for package in (xops, xops_grad, quant)
        for name in package.__all__
        if inspect.isfunction(getattr(package, name))
    }
    assert functions - NOT_OPS == {entry.name for entry in [*ENTRIES, *LOOPS]}


def test_the_readme_lists_every_op():
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("| Family | Ops |")[2]
    listed = re.findall(r"`(\w+)`", table.partition("\n\n")[0])
    assert sorted(listed) == [n for n in xops.__all__ if inspect.isfunction(getattr(xops, n))]


def imported_names(path):
    """The full name of everything that a file imports, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), path
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return names


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("xops", ("xops_grad", "quant")),
        ("xops_grad", ("quant", "xops._")),
        ("quant", ("xops._", "xops_grad._")),
    ],
)
def test_imports_run_one_way_and_use_public_names(package, forbidden):
    private = ("jax._", *["xops.extend._"] * (package != "xops"))
    for path in (ROOT / package).rglob("*.py"):
        names = imported_names(path)
        assert not [name for name in names if name.startswith(forbidden + private)], path


# quant's parts, each of which may import only those before it. So quantized arrays and `autoquant`
# can be read without anything that is about a runtime's exact bits.
QUANTIZED_ARRAYS = [
    "_compiler",
    "_numerics",
    "_saving",
    "_text_tables",
    "_tensor",
    "_calibration",
    "_jaxpr",
    "_arrays",
    "_products",
    "_autoquant",
    "safetensors",
]
EXACT_BITS = [
    "_arithmetic",
    "_ops",
    "_graph",
    "_model",
    "_litert",
    "_convert",
    "_model.model",  # `Model.recalibrate` runs the stages of a conversion.
    "_convert.convert",
    "tflite",
]
QUANT_ORDER = [*QUANTIZED_ARRAYS, *EXACT_BITS, "_compat", "__init__"]


def part_of(name):
    """The most specific entry of `QUANT_ORDER` that holds a module or a name of quant."""
    inside = f"{name}.__init__.".removeprefix("quant.")
    return max((part for part in QUANT_ORDER if inside.startswith(f"{part}.")), key=len)


def test_each_part_of_quant_imports_only_earlier_ones():
    for path in (ROOT / "quant").rglob("*.py"):
        own = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        allowed = QUANT_ORDER[: QUANT_ORDER.index(own) + 1]
        names = imported_names(path)
        if own not in ("safetensors", "tflite"):  # These import an extra on first use.
            assert not [name for name in names if name.startswith("importlib")], path
        parts = {part_of(name) for name in names if name.startswith("quant")}
        assert parts <= set(allowed), path


def test_importing_changes_no_configuration_and_loads_no_extra():
    script = """
import sys, jax
before, loaded = dict(jax.config.values), set(sys.modules)
import quant, xops, xops_grad
assert jax.config.values == before
added = {name.partition(".")[0] for name in set(sys.modules) - loaded}
added -= {*sys.stdlib_module_names, "jax", "jaxlib", "numpy"}
assert added == {"quant", "xops", "xops_grad"}
jax.config.update("jax_num_cpu_devices", 2)  # Refused once anything has been computed.
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)


def test_the_extras_are_those_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(project["optional-dependencies"]) == {"cuda", "tpu", "plot", "safetensors", "tflite"}


def test_the_changelog_starts_with_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    changes = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert changes.split("\n## ")[1].startswith(project["version"] + "\n")
