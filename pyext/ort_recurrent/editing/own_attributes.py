"""Check the attribute names of our ops that a model holds already.

A kernel cannot list its attributes, so only here can a misspelt one be noticed.
"""

import re

import onnx

from ort_recurrent.base.signatures import (
    ATTRIBUTES,
    DOMAIN,
    FORMAT_VERSION,
    PROGRAM_ATTRIBUTES,
    PROGRAM_OPS,
)
from ort_recurrent.graph.model_files import nodes_in


def check_own_attributes(model: onnx.ModelProto) -> None:
    for node in (node for node in nodes_in(model) if node.domain == DOMAIN):
        subject = f"{node.op_type} node {node.name or ''.join(node.output[:1])!r}"
        given = {attribute.name: attribute for attribute in node.attribute}
        if "format_version" in given and given["format_version"].i > FORMAT_VERSION:
            raise ValueError(
                f"{subject} has format_version {given['format_version'].i}, and this library reads "
                f"up to {FORMAT_VERSION}: upgrade ort-recurrent"
            )
        for name in given:
            if node.op_type not in PROGRAM_OPS:
                is_known = name in ATTRIBUTES
            elif instruction := re.fullmatch(r"(?:i\d+_)+(.*)", name):
                is_known = instruction[1] in ATTRIBUTES | PROGRAM_ATTRIBUTES
            else:
                is_known = name in PROGRAM_ATTRIBUTES
            if not is_known:
                raise ValueError(f"{subject} has the unknown attribute {name!r}")
