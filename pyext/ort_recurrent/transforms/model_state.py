"""Looking for the state of a model that the graph pass has recorded none for."""

import onnx

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.editing.editor import Editor
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.recurrence.read_evidence import read_evidence
from ort_recurrent.transforms.rewriter import reason_for, restructure


def evidence_in(model: onnx.ModelProto) -> Evidence | None:
    """Return the evidence that the graph pass would see, or None if it cannot read the model."""
    try:
        editor = Editor(normalize(model))
        restructure(editor)
        return read_evidence(editor)
    except MemoryError:
        raise
    except Exception as error:
        reraise_interrupt(error)
        reason_for(error)  # which warns if the fault is ours
        return None
