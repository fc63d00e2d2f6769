"""The order of the passes."""

from collections.abc import Collection
from functools import partial

from ort_recurrent.base.precision import WeightType, kept_names
from ort_recurrent.editing.runner import Pass
from ort_recurrent.passes.absorb_layouts import absorb_input_layouts, absorb_output_layouts
from ort_recurrent.passes.bidirectional import merge_directions
from ort_recurrent.passes.chains import rewrite_chains
from ort_recurrent.passes.compile_layers import compile_layers
from ort_recurrent.passes.decided_branches import inline_decided_branches
from ort_recurrent.passes.flat_cells import rewrite_flat_cells
from ort_recurrent.passes.growing_tensors import list_growing_tensors
from ort_recurrent.passes.loops import rewrite_loops
from ort_recurrent.passes.node_reversals import fold_node_reversals
from ort_recurrent.passes.quantized_lstm import rewrite_quantized_lstms
from ort_recurrent.passes.scalar_bounds import pin_scalar_bounds
from ort_recurrent.passes.short_circuits import unify_short_circuits
from ort_recurrent.passes.shrink_weights import shrink_weights
from ort_recurrent.passes.standard_nodes import rewrite_standard_nodes
from ort_recurrent.passes.unfuse import fuse_again, unfuse
from ort_recurrent.passes.widen_float16 import widen_float16


def restructuring_passes(weights: WeightType | None) -> list[Pass]:
    """These put our ops in the place of all that is recurrent."""
    # Outputs first: a node between two of ours is then gone, and not merely bypassed.
    absorb_layouts = [Pass(absorb_output_layouts), Pass(absorb_input_layouts)]
    return [
        Pass(pin_scalar_bounds, only_prepares=True),
        Pass(unfuse, only_prepares=True),
        Pass(inline_decided_branches, only_prepares=True),
        Pass(unify_short_circuits, only_prepares=True),
        Pass(list_growing_tensors, only_prepares=True),
        Pass(rewrite_standard_nodes),
        Pass(partial(rewrite_quantized_lstms, wanted=weights == "int8")),
        Pass(widen_float16, only_prepares=True),
        Pass(rewrite_loops),
        Pass(rewrite_chains),
        Pass(rewrite_flat_cells),
        # Each of the last two needs the layouts absorbed, and may bring more within reach.
        *absorb_layouts,
        Pass(fold_node_reversals),
        *absorb_layouts,
        Pass(merge_directions),
        *absorb_layouts,
    ]


def finishing_passes(
    has_state: bool, weights: WeightType | None, keep_float: Collection[str]
) -> list[Pass]:
    """These hide the structure that streaming is worked out from, so they come after that."""
    passes = [Pass(partial(compile_layers, has_state=has_state))]
    if weights not in (None, "float32"):
        names = kept_names(keep_float)
        passes.append(Pass(partial(shrink_weights, weights=weights, keep_float=names)))
    return [*passes, Pass(fuse_again, only_prepares=True)]
