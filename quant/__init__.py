"""Affine int8 tensors that compute what a deployment runtime computes."""

from quant import tflite as tflite
from quant._convert import *  # noqa: F403
from quant._kernels import *  # noqa: F403
from quant._model import *  # noqa: F403
from quant._scaled import *  # noqa: F403
from quant._tensor import *  # noqa: F403
