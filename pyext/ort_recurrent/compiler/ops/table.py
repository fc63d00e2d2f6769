"""Find a node's record, and list the ops of a kind or with a trait."""

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import FactSource
from ort_recurrent.compiler.graph.nodes import Declined, op_of

# Importing a family enters its records.
from ort_recurrent.compiler.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    branching,
    convolutions,
    einsum,
    indexing,
    integer_products,
    logic,
    moving,
    normalization,
    products,
    quantization,
    quantized_lstm,
    recurrent,
    reductions,
    resampling,
    reshaping,
    sizes,
    slicing,
    spectra,
    stateful,
)
from ort_recurrent.compiler.ops.record import RECORDS, TRAITS, Op, Trait


def record_of(facts: FactSource, node: ir.Node) -> Op:
    """Return a node's record. One that has none, or is set aside, gets rules that know nothing."""
    return RECORDS.get(op_of(node), Op)(facts, node)


def ops_of_kind(kind: type[Op]) -> frozenset[str]:
    return frozenset(name for name, record in RECORDS.items() if issubclass(record, kind))


def ops_with(traits: Trait) -> frozenset[str]:
    """Return the ops that have any of the traits."""
    return frozenset(name for name, own in TRAITS.items() if own & traits)


def has_lowering(record: type[Op]) -> bool:
    return record.lower is not Op.lower


def may_fail(facts: FactSource, node: ir.Node) -> bool:
    """Return whether a node may fail. If not, it may run before a loop that takes no steps."""
    try:
        return not record_of(facts, node).cannot_fail()
    except Declined:
        return True


COMPARISONS = ops_of_kind(logic.Comparison)
MOVES = ops_of_kind(moving.Move)
RESHAPES = ops_of_kind(reshaping.Reshaping)
FLOAT_LAYERS = ops_with(Trait.MATRIX_PRODUCT | Trait.CONVOLUTION) - ops_with(Trait.QUANTIZED)
