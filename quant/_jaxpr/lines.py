"""Which line of the user's code an equation came from."""

import linecache
import os
import re
import sys

from jax.extend import core

_LIBRARIES = ("jax", "flax", "equinox", "haiku", "keras", "jaxtyping", "xops", "xops_grad", "quant")


def user_lines(equation: core.JaxprEqn) -> list[str]:
    """The frames outside libraries that led to an equation, innermost first, as "file:number"."""
    traceback = equation.source_info.traceback
    if not traceback:
        return []
    frames = traceback.frames
    users = {file for file in {frame.file_name for frame in frames} if not _is_library(file)}
    return [f"{frame.file_name}:{frame.line_num}" for frame in frames if frame.file_name in users]


def is_users(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr is that of a function outside the libraries."""
    place = re.search(r" at (.+):\d+$", jaxpr.debug_info.func_src_info or "")
    return place is not None and not _is_library(place[1])


def source(line: str) -> str:
    """The code at "file:number", or nothing if that cannot be read."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if file else ""


def _is_library(file: str) -> bool:
    modules = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(module) + os.sep for module in modules if module)
    return file.startswith(folders) or os.path.dirname(file) == os.path.dirname(os.__file__)
