"""`min_sqnr_db`: holding the plans that a search finds to the real kernels."""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.accuracy import scores
from quant._convert.data import Sample
from quant._convert.precision.search import Search
from quant._convert.quantize.plan import Plan
from quant._convert.quantize.quantization import Finished, Job
from quant._model.batches import check_inputs
from quant._model.execution import evaluate
from quant._model.weights import to_leaf
from quant._tensor.qarray import QArray

# The first leaves some room for inputs that are not in the sample.
_MARGINS_DB = (0.5, 2, 6, 20, np.inf)


def raised(
    job: Job, plan: Plan, least_db: float, fn: Callable[..., list[Array]], sample: Sample
) -> tuple[Plan, list[str]]:
    """A plan under which the real kernels reach an SQNR, or else the best one and a complaint."""
    batches, outputs = sample.batches(), job.model.graph.outputs
    expected = _joined(fn(*map(jnp.asarray, batch)) for batch in batches)

    def worst_output(plan: Plan) -> tuple[float, str]:
        _, finished = job.follow(plan)
        actual = _joined(_real_outputs(finished, batch) for batch in batches)
        triples = zip(actual, expected, outputs, strict=True)
        ratios = [(scores.sqnr_db(a, b), name) for a, b, name in triples if a.dtype.kind == "f"]
        return min(ratios, default=(np.inf, ""))

    search = Search(job, plan, batches)
    if search.suffices_as_it_is(least_db) and worst_output(plan)[0] >= least_db:
        return plan, []
    # The search only simulates the kernels, so it aims higher each time that they fall short.
    tried = None
    for margin in _MARGINS_DB:
        if (plan := search.plan_for(least_db + margin)) != tried:
            tried, (ratio, name) = plan, worst_output(plan)
            if ratio >= least_db:
                return plan, []
    remedy = " Rounding at the file's ends limits it: leave `io` out." if _rounds_ends(job) else ""
    return plan, [
        f"No precision reaches `min_sqnr_db={least_db:g}`. With every layer in float32, as in this "
        f"model, `{name}` has an SQNR of {ratio:.1f} dB.{remedy}"
    ]


def _rounds_ends(job: Job) -> bool:
    return any(dtype.kind != "f" for y, dtype in job.ends.items() if y in job.model.graph.outputs)


def _real_outputs(finished: Finished, inputs: Sequence[np.ndarray]) -> list[Array]:
    graph = finished.graph
    stored = jax.device_put({x: to_leaf(graph.tensors[x], v) for x, v in finished.stored.items()})
    _, outputs = evaluate(
        graph, stored, {}, None, check_inputs(graph, inputs), graph.outputs, False
    )
    return [y.dequantize() if isinstance(y, QArray) else y for y in outputs]


def _joined(batches: Iterable[Sequence[Array]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*batches, strict=True)]
