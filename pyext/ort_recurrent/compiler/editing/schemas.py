"""Check a model's nodes against their schemas: ONNX's, and those of our own ops."""

import re

import onnx
import onnx_ir as ir

from ort_recurrent.base.signatures import (
    ATTRIBUTES,
    DOMAIN,
    FORMAT_VERSION,
    PROGRAM_ATTRIBUTES,
    PROGRAM_OPS,
)
from ort_recurrent.compiler.graph.model_files import nodes_in
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, attribute, set_aside
from ort_recurrent.compiler.ops.record import RECORDS, Op

# ORT has these in the standard domain at every opset, with LayerNormalization's signature.
_ORT_NORMALIZATIONS = ("LayerNormalization", "SimplifiedLayerNormalization")
_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single
_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic


def check_own_attributes(model: onnx.ModelProto) -> None:
    """Raise ValueError for an unknown attribute of our ops, which a kernel cannot notice."""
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


def check_schemas(model: ir.Model) -> None:
    """Set aside the standard nodes that are too new or not valid, so that no rule reads them."""
    opset = model.opset_imports.get("", 1)
    if not 0 < opset <= max(Op.newest_opset, onnx.defs.onnx_opset_version()):
        raise Declined(f"its opset, {opset}, is not one that the installed onnx describes")
    for node in all_nodes(model.graph):
        if node.domain:
            continue
        version = max(opset, 17) if node.op_type in _ORT_NORMALIZATIONS else opset
        op = "LayerNormalization" if node.op_type in _ORT_NORMALIZATIONS else node.op_type
        if not onnx.defs.has(op, version):
            set_aside(node, f"is not an op of opset {opset}")
            continue
        schema = onnx.defs.get_schema(op, version)
        newest = RECORDS.get(node.op_type, Op).newest_opset
        if schema.since_version > newest:
            set_aside(
                node,
                f"changed in opset {schema.since_version}, "
                f"and this release knows opsets up to {newest}",
            )
        elif fault := _port_fault(node, schema) or _attribute_fault(node, schema):
            set_aside(node, f"is not valid: {fault}")
        elif not _subgraphs_fit(node, opset):
            set_aside(node, "is not valid: its graphs have the wrong number of inputs or outputs")


def _port_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return "it has the wrong number of inputs"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return "it has the wrong number of outputs"
    for index, value in enumerate(node.inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        if value is None and formal.option in (_REQUIRED, _VARIADIC):
            return f"it lacks input {index}"
    return None


def _attribute_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    formals = schema.attributes
    for name, given in node.attributes.items():
        if name not in formals:
            return f"it has the unknown attribute {name!r}"
        expected = int(formals[name].type)  # type: ignore[call-overload]
        if given.type != expected or given.value is None:
            return f"its attribute {name!r} has the wrong type"
    for name, formal in formals.items():
        if formal.required and name not in node.attributes:
            return f"it lacks the attribute {name!r}"
    return None


def _subgraphs_fit(node: ir.Node, opset: int) -> bool:
    inputs, outputs = len(node.inputs), len(node.outputs)
    if node.op_type == "If":
        branches = [attribute(node, name) for name in ("then_branch", "else_branch")]
        return all(not each.inputs and len(each.outputs) == outputs for each in branches)
    body = attribute(node, "body")
    if node.op_type == "Loop":
        return len(body.inputs) == inputs and inputs - 2 <= outputs == len(body.outputs) - 1
    if node.op_type != "Scan" or opset < 9:
        return True
    sliced = attribute(node, "num_scan_inputs")
    stacked = outputs - (inputs - sliced)
    for side, count in (("input", sliced), ("output", stacked)):
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            if name in node.attributes and len(attribute(node, name)) != count:
                return False
    has_ports = (len(body.inputs), len(body.outputs)) == (inputs, outputs)
    return has_ports and 0 < sliced <= inputs and stacked >= 0
