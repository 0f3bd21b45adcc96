"""Flax NNX modules, some of which change their own state when they are called, as an RNN does."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any


def stateless(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, on a new copy of its module at each call, since no trace may change an older one."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return fn

    def call(*arguments: Any) -> Any:
        if isinstance(fn, nnx.Module):
            return nnx.clone(fn)(*arguments)
        if isinstance(fn, MethodType) and isinstance(fn.__self__, nnx.Module):
            return fn.__func__(nnx.clone(fn.__self__), *arguments)
        try:
            return fn(*arguments)
        except sys.modules["flax.errors"].TraceContextError as error:
            error.add_note(
                "`fn` calls a module that changes its own state. Pass `convert` the module itself, "
                "or call `nnx.clone(module)` in its place."
            )
            raise

    return call
