"""Which dtypes a layer runs on."""

from collections.abc import Sequence

from quant._model.layers import LAYER_TYPES

_CODES = ("int8", "uint8")


def check_types(kind: str, inputs: Sequence[str], output: str) -> None:
    """Raise a `NotImplementedError` that names the combination, unless it can run."""
    layer_type, first = LAYER_TYPES[kind], inputs[0]
    expected = [first] * len(inputs)
    if layer_type.weighted and first in _CODES:
        expected[2:] = ["int32"] * len(expected[2:])
    if layer_type.weighted and first == "float32" and set(inputs[1:2]) & set(_CODES):
        raise NotImplementedError(f"hybrid weights ({kind} of float32 with {inputs[1]} weights)")
    if list(inputs) != expected or output not in layer_type.dtypes.get(first, ()):
        raise NotImplementedError(f"{kind} from {', '.join(inputs)} to {output}")
