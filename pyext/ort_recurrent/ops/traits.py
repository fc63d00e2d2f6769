"""What kind of op a record describes. Passes ask for a trait, and keep no lists of names."""

from enum import Flag, auto

import onnx_ir as ir

from ort_recurrent.graph.nodes import op_of


class Trait(Flag):
    NONE = 0

    # Products
    MATRIX_PRODUCT = auto()
    CONVOLUTION = auto()  # not a transposed one
    CONTRACTION = auto()  # over any axes
    FOURIER = auto()
    QUANTIZED = auto()  # it multiplies integers of 8 bits
    INTEGER_SUMS = auto()  # and gives their sums as int32

    # Functions
    ACTIVATION = auto()
    BOUNDED = auto()  # an activation that saturates at both ends
    IN_CELLS = auto()  # an activation that the recurrent ops can apply
    NORMALIZES = auto()  # its result does not grow with its input
    MAGNITUDE = auto()  # it may be how a front end measures a band: a power, a logarithm, a phase

    # Integers
    TAKES_POSITIONS = auto()  # its inputs, but for any data, are sizes or indices
    INDEX_ARITHMETIC = auto()  # exporters compute sizes and indices with it

    # Windows
    BATCH_FIRST = auto()  # its first axis is the batch
    PADS = auto()  # its window only adds entries at the ends
    CUTS = auto()  # its window only drops entries


TRAITS: dict[str, Trait] = {}  # filled in by `describes`


def has_trait(node: ir.Node | None, traits: Trait) -> bool:
    """Return whether the node's op has all of the traits."""
    return traits in TRAITS.get(op_of(node), Trait.NONE)


def ops_with(traits: Trait) -> frozenset[str]:
    """Return the ops that have any of the traits. Import `table` first, which enters them all."""
    return frozenset(name for name, own in TRAITS.items() if own & traits)
