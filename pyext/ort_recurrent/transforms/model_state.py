"""Looking for the state of a model that the graph pass has recorded none for."""

import onnx

from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.transforms.pipeline import compile_model


def evidence_in(model: onnx.ModelProto) -> Evidence | None:
    """Return the evidence that the graph pass would see, or None if it cannot read the model."""
    return compile_model(model, analyse_only=True).evidence
