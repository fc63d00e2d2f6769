"""Telling whether a model draws random numbers, from its bytes and without `onnx`."""

import re
from collections.abc import Sized

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.base.wire import fields_in

_ALWAYS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")
_DRAWING_OPS = {*_ALWAYS, "RandomNormalLike", "RandomUniformLike"}
_ANY_MENTION = re.compile("|".join([*_ALWAYS, "Dropout"]).encode())

# The fields of onnx.proto that lead to nodes, and the message that each holds.
_HOLDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph"},
}
_NODE_INPUT, _OP_TYPE = 1, 4


def is_drawing(op: str, inputs: Sized) -> bool:
    """Return whether a node of this op, with these inputs, may draw random numbers."""
    return op in _DRAWING_OPS or (op == "Dropout" and len(inputs) > 2)  # the third turns it on


def model_draws(model: memoryview) -> bool:
    """Return whether a model has a node that may draw random numbers."""
    if bytes(model[4:8]) != b"ORTM":
        with ignoring(ValueError, RecursionError):
            return _draws(model, "model")
    return bool(_ANY_MENTION.search(model))  # ORT's own format spells out its ops too


def _draws(message: memoryview, kind: str) -> bool:
    if kind == "node" and not _ANY_MENTION.search(message):
        return False
    fields = [(number, content) for number, _, content in fields_in(message) if content is not None]
    if kind == "node":
        op = b"".join(content for number, content in fields if number == _OP_TYPE)
        inputs = [content for number, content in fields if number == _NODE_INPUT]
        if is_drawing(op.decode(errors="replace"), inputs):
            return True
    inner = _HOLDS[kind]
    return any(_draws(content, inner[number]) for number, content in fields if number in inner)
