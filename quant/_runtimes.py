"""Each runtime's arithmetic, as data. A name's rules never change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Runtime:
    """The rounding rules of one runtime.

    Attributes:
        tie: Where quantizing a float sends a tie, as a mode of `xops.round`.
        reciprocal: Whether quantizing multiplies by `1 / scale` instead of dividing.
    """

    tie: str
    reciprocal: bool


RUNTIMES = {
    "litert_reference": Runtime(tie="half_away", reciprocal=False),
    "litert_xnnpack": Runtime(tie="half_even", reciprocal=True),
    "tflite_micro": Runtime(tie="half_away", reciprocal=False),
    "onnxruntime": Runtime(tie="half_even", reciprocal=False),
}
