"""The passes that optimise a program, and their order.

A pass changes the program in place. It keeps every output to rounding, keeps exact what is exact
(see `exactness`), gives each NaN and infinity where it was, and adds no weights without dropping
as many, but for small copies of a bias. Most are rules for `rewriter.rewrite`.
"""

from ort_recurrent.compiler.program.passes.activations import (
    fuse_hard_sigmoid,
    fuse_log_add_exp,
    fuse_multiply_add,
    fuse_prelu,
    fuse_silu,
    square_by_multiplying,
    subtract_by_adding,
)
from ort_recurrent.compiler.program.passes.channel_scales import fold_channel_scales
from ort_recurrent.compiler.program.passes.cleanup import (
    drop_dead_code,
    share_common_subexpressions,
)
from ort_recurrent.compiler.program.passes.constants import fold_constants
from ort_recurrent.compiler.program.passes.filter_banks import fold_symmetric_filters
from ort_recurrent.compiler.program.passes.fourier import factor_fourier_basis
from ort_recurrent.compiler.program.passes.joined_inputs import split_joined_input
from ort_recurrent.compiler.program.passes.layer_norm import (
    absorb_scale_and_bias,
    fuse_layer_norm,
    spell_out_exact_norm,
)
from ort_recurrent.compiler.program.passes.needless_moves import (
    drop_identity,
    gather_by_view,
    merge_moves,
)
from ort_recurrent.compiler.program.passes.phases import phases_as_channels
from ort_recurrent.compiler.program.passes.quantized_products import (
    absorb_quantization,
    absorb_quantized_bias,
)
from ort_recurrent.compiler.program.passes.rewriter import rewrite
from ort_recurrent.compiler.program.passes.simpler_convolutions import (
    absorb_padding,
    absorb_unfold,
    scale_channels,
    untranspose,
)
from ort_recurrent.compiler.program.passes.unread_parts import skip_unread_parts
from ort_recurrent.compiler.program.ports import Program

# One rule's result can be the next one's pattern. Real models settle in three or four rounds.
_MAX_ROUNDS = 8

_SIMPLIFICATIONS = (
    *(drop_identity, fold_constants, merge_moves, gather_by_view),
    *(square_by_multiplying, fuse_prelu, fuse_hard_sigmoid, fuse_layer_norm, absorb_scale_and_bias),
    *(untranspose, absorb_unfold, absorb_padding),
)


def optimize(program: Program) -> Program:
    """Run every pass on a program whose ports are complete, and return it."""
    drop_dead_code(program)
    _simplify(program)
    skip_unread_parts(program)
    # Before scales are folded in, which would hide what the weights are.
    rewrite(program, factor_fourier_basis, fold_symmetric_filters)
    rewrite(program, fold_channel_scales, absorb_quantization, absorb_quantized_bias)
    # After that folding, so that each takes its scales and its bias along.
    rewrite(program, scale_channels, split_joined_input, phases_as_channels)
    _simplify(program)
    rewrite(program, spell_out_exact_norm, fuse_silu, fuse_log_add_exp, subtract_by_adding)
    rewrite(program, fuse_multiply_add)
    share_common_subexpressions(program)
    return program


def _simplify(program: Program) -> None:
    for _ in range(_MAX_ROUNDS):
        share_common_subexpressions(program)
        if not rewrite(program, *_SIMPLIFICATIONS):
            break
