"""Which line of the user's code an equation came from."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Sequence
from types import CodeType

from jax.extend import core

_LIBRARIES = ("jax", "flax", "equinox", "haiku", "keras", "jaxtyping", "xops", "xops_grad", "quant")
_LONGEST_NAME = 40


class Line(str):
    """A line of the user's code, as "file:number", which also knows the expression on it.

    Attributes:
        span: The expression's first line and column, and its last ones.
        callee: The name of the library's function that the expression calls, if that is known.
    """

    span: tuple[int, ...] = ()
    callee: str = ""


def user_lines(equation: core.JaxprEqn) -> list[Line]:
    """The frames outside libraries that led to an equation, innermost first."""
    traceback = equation.source_info.traceback
    if not traceback:
        return []
    codes, offsets = traceback.raw_frames()
    users = {file for file in {code.co_filename for code in codes} if not _is_library(file)}
    found = []
    for depth, (code, offset) in enumerate(zip(codes, offsets, strict=True)):
        if code.co_filename in users:
            span = traceback.code_addr2location(code, offset)
            found.append(line := Line(f"{code.co_filename}:{span[0]}"))
            line.span = span
            if len(found) == 1:
                line.callee = _callee(codes[:depth]) or str(equation.params.get("name", ""))
    return found


def called(line: str) -> str:
    """What the user wrote at a line, such as `jnp.sort` or `x % 2`, or else nothing."""
    if not isinstance(line, Line):
        return ""
    first, start, last, stop = line.span
    rows = [row.encode() for row in linecache.getlines(line.rpartition(":")[0])[first - 1 : last]]
    try:
        rows[-1] = rows[-1][:stop]
        expression = ast.parse(b"(" + b"".join(rows)[start:] + b")", mode="eval").body
    except (IndexError, SyntaxError, ValueError):  # There is no source, or it has changed.
        return line.callee
    text = ast.unparse(expression.func if isinstance(expression, ast.Call) else expression)
    return text if len(text) <= _LONGEST_NAME and not text.startswith("lambda") else line.callee


def is_users(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr is that of a function outside the libraries."""
    place = re.search(r" at (.+):\d+$", jaxpr.debug_info.func_src_info or "")
    return place is not None and not _is_library(place[1])


def source(line: str) -> str:
    """The code at "file:number", or nothing if that cannot be read."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if file else ""


def _callee(codes: Sequence[CodeType]) -> str:
    """The outermost public function among a library's frames. The innermost is JAX's recorder."""
    names = (code.co_qualname for code in reversed(codes[1:]))
    return next((name for name in names if name.isidentifier() and name[0] != "_"), "")


def _is_library(file: str) -> bool:
    modules = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(module) + os.sep for module in modules if module)
    return file.startswith(folders) or os.path.dirname(file) == os.path.dirname(os.__file__)
