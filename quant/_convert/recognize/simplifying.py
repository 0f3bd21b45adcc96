"""The order in which a recognized draft is simplified, and made legal for a format."""

from quant._convert.recognize import phases, resampling
from quant._convert.recognize.errors import refusal
from quant._graph.draft import Value
from quant._graph.passes import affine, folding, fusing, merging
from quant._graph.rewriter import rewrite
from quant._graph.target import Illegal, Target


def simplify(outputs: list[Value], target: Target) -> list[Value]:
    """The same function in few layers, which a file can hold just as they are.

    `save` would make them legal too. Doing it here lets a model's `trace` and `report` show every
    tensor that its file has.
    """
    outputs = rewrite(
        outputs,
        [merging.drop_identity],
        [*merging.MERGE_NEIGHBOURS, resampling.merge],
        [merging.absorb_pad],
        [folding.fold_into_earlier],
        [folding.skip_padding(target.can_skip_padding)],
        [folding.sink_affine],
        [folding.fold_into_later],
        [merging.absorb_layout],
        target.size_rules,  # Here, so that the reshapes they add merge with their neighbours.
    )
    outputs = rewrite(outputs, [affine.lower], [fusing.fuse_relu], [fusing.hoist_relu])
    outputs = rewrite(outputs, [phases.lower])
    try:
        return rewrite(outputs, [resampling.settle], target.padding_rules, [merging.drop_identity])
    except Illegal as error:
        raise refusal("max pool", error.operation.line, str(error)) from None
