"""All that the checks against ONNX's node tests need from inside the package."""

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.graph.symbols import AllPositive, Expr
from ort_recurrent.program.lowerings import LOWERINGS
from ort_recurrent.program.step_lowerings import STEP_LOWERINGS

__all__ = ["LOOP_OPS", "STEP_OPS", "AllPositive", "Expr", "analyse", "compile_step_ops_in_loops"]

# The ops that are compiled in a loop, and the further ones that are around a streaming cell.
LOOP_OPS = set(LOWERINGS)
STEP_OPS = set(STEP_LOWERINGS) - LOOP_OPS


def analyse(proto):
    """Return the model as the passes see it, and the function from a value to its `Fact`."""
    model = normalize(proto)
    return model, Facts(model)


def compile_step_ops_in_loops(monkeypatch):
    for op in STEP_OPS:
        monkeypatch.setitem(LOWERINGS, op, STEP_LOWERINGS[op])
