"""When a symbolic integer can be trusted, given that the model's integers wrap and symbols do not.

In int32, `phase + 700000000 < phase` is true once the sum has wrapped, though the polynomials say
that it never is. So the symbol of an integer is only *congruent* to its value, modulo the range of
its type. Adding, subtracting and multiplying keep that so. Comparing, dividing and widening need
the value itself, and ask `cannot_wrap` first.
"""

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.nodes import op_of
from ort_recurrent.compiler.graph.symbols import (
    Expr,
    Int,
    bounds_of,
    is_unknown_integer,
    ordered_terms,
)
from ort_recurrent.compiler.ops.record import Trait, has_trait

# An index with no larger factor or offset is out of range for many steps before it wraps.
_MODEST = 1 << 16
_MOST_READERS = 256


def cannot_wrap(element: object, dtype: ir.DataType | None) -> bool:
    """Return whether an element of a tensor of this type is equal to its symbol."""
    if not isinstance(element, Expr) or dtype is None or not dtype.is_integer():
        return True
    if is_unknown_integer(element):
        return True  # it was made to stand for a value of this type, or of a narrower one
    return fits(element, dtype)


def fits(value: Int, dtype: ir.DataType) -> bool:
    """Return whether the type holds the polynomial's value, whatever its symbols stand for."""
    bounds, limits = bounds_of(value), np.iinfo(dtype.numpy())
    return bounds is not None and limits.min <= bounds[0] and bounds[1] <= limits.max


def is_worth_keeping(element: object, dtype: ir.DataType | None) -> bool:
    """Return whether a symbol may stand for an element. A hash, for one, is better left unknown."""
    if not isinstance(element, Expr) or cannot_wrap(element, dtype):
        return True
    return all(abs(factor) <= _MODEST for _, factor in ordered_terms(element))


def is_only_a_position(value: ir.Value) -> bool:
    """Return whether all that is made of an integer is sizes and indices, as in `x[2 * i + 1]`."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value.is_graph_output() or len(seen) > _MOST_READERS:
            return False
        for node, index in value.uses():
            is_data = index == 0 and op_of(node) != "ConstantOfShape"
            # A position that has wrapped fails, or asks for more elements than its type counts.
            if has_trait(node, Trait.TAKES_POSITIONS) and not is_data:
                continue
            if not has_trait(node, Trait.INDEX_ARITHMETIC):
                return False
            if node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return True
