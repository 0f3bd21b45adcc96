"""The part of a `QArray`'s pytree that is not leaves."""

from typing import Any, NamedTuple, TypeAlias

from quant._tensor import blocks, params, storage
from quant._tensor.blocks import Block
from quant._tensor.params import Leaf


class Extras(NamedTuple):
    """What only some `QArray`s have.

    Attributes:
        run: The length of a block, or 0 if there are none.
        uneven_size: The size of the blocks' axis if the last is shorter, and otherwise 0.
        real_dtype: The name of the float dtype that the array stands for.
    """

    run: int = 0
    uneven_size: int = 0
    real_dtype: str = "float32"


PLAIN = Extras()

Static: TypeAlias = tuple[Any, ...]
"""`dtype`, `narrow` and `runtime`, and then `Extras` unless they are `PLAIN`."""


def describe_blocks(block: Block | None, shape: tuple[int, ...], real_dtype: str) -> Extras:
    """The extras of values of this shape."""
    if block is None:
        return Extras(real_dtype=real_dtype)
    size = shape[blocks.axis_of(block)]
    return Extras(max(block), size if size % max(block) else 0, real_dtype)


def recover_block(extras: Extras, scale: Leaf, values: Leaf) -> Block | None:
    """The block of leaves that a transformation has handed back.

    If it has cut through the runs, as `shard_map` can, the result fits no values and ops refuse it.
    """
    own, shape = getattr(scale, "shape", None), getattr(values, "shape", None)
    if not isinstance(own, tuple) or not isinstance(shape, tuple) or len(own) != len(shape):
        return (extras.run,)
    block = blocks.find(own, shape, extras.run)
    if describe_blocks(block, shape, extras.real_dtype).uneven_size != extras.uneven_size:
        return (extras.run, *[1] * len(shape))
    return block


def qarray_static_to_fields(static: Static) -> storage.Fields:
    """`static` as plain values."""
    fields = dict(params.static_to_fields(static[:3]))
    return fields | {"extras": list(static[3])} if static[3:] else fields


def qarray_static_from_fields(fields: storage.Fields) -> Static:
    """The inverse of `to_fields`."""
    extras = (Extras(*fields["extras"]),) if "extras" in fields else ()
    return (*params.static_from_fields(fields)[:3], *extras)
