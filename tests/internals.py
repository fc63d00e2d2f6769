"""All that the checks against ONNX's node tests need from inside the package."""

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.graph.symbols import AllPositive, Expr
from ort_recurrent.ops.table import RECORDS, has_lowering

__all__ = ["LOWERED_OPS", "AllPositive", "Expr", "analyse"]

LOWERED_OPS = {name for name, record in RECORDS.items() if has_lowering(record)}


def analyse(proto):
    """Return the model as the passes see it, and the function from a value to its `Fact`."""
    model = normalize(proto)
    return model, Facts(model)
