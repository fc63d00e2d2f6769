"""Finds the If branches that the given inputs never reach.

A copy of the model gets one more output, with a count for each branch of how often it ran.
"""

import copy
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.cli.checking.frames import run_frames
from ort_recurrent.compiler.graph.model_files import nodes_in
from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays

# Where a loop's first carried value is: among its and its body's inputs, and its body's outputs.
_FIRST_CARRIED = {"Loop": (2, 1), "Scan": (0, 0)}


@dataclass(frozen=True)
class Branch:
    node: str
    branch: str  # "then_branch" or "else_branch"


def _fresh_name() -> str:
    return uuid.uuid4().hex


def _declared(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


class _BranchCounter:
    def __init__(self, branch_count: int) -> None:
        self._branch_count = branch_count
        self.branches: list[Branch] = []
        self.enclosing: list[int | None] = []  # the index of the branch that each lies in

    def count(self, graph: onnx.GraphProto, within: int | None, terms: list[str]) -> str:
        """Return a new value of the graph: the sum of ``terms`` and the counts of its branches."""
        zeros = self._constant(graph, None)
        terms = [zeros, *terms]
        for node in graph.node:
            if node.op_type == "If":
                terms.append(self._count_if(node, within))
            elif node.op_type in _FIRST_CARRIED:
                terms.append(self._count_loop(node, within, zeros))
        total = _fresh_name()
        graph.node.append(helper.make_node("Sum", terms, [total]))
        return total

    def _constant(self, graph: onnx.GraphProto, one_at: int | None) -> str:
        counts, name = np.zeros(self._branch_count, np.float32), _fresh_name()
        if one_at is not None:
            counts[one_at] = 1
        value = numpy_helper.from_array(counts)
        graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
        return name

    def _count_if(self, node: onnx.NodeProto, within: int | None) -> str:
        for attribute in node.attribute:
            index, graph = len(self.branches), attribute.g
            self.branches.append(Branch(node.name or node.output[0], attribute.name))
            self.enclosing.append(within)
            total = self.count(graph, index, [self._constant(graph, index)])
            graph.output.append(_declared(total))
        node.output.append(_fresh_name())
        return str(node.output[-1])

    def _count_loop(self, node: onnx.NodeProto, within: int | None, zeros: str) -> str:
        body = next(attribute.g for attribute in node.attribute if attribute.name == "body")
        first_input, first_output = _FIRST_CARRIED[node.op_type]
        so_far = _fresh_name()
        body.input.insert(first_input, _declared(so_far))
        body.output.insert(first_output, _declared(self.count(body, within, [so_far])))
        while len(node.input) < first_input:
            node.input.append("")
        node.input.insert(first_input, zeros)
        node.output.insert(0, _fresh_name())
        return str(node.output[0])


def _count_branches(model: onnx.ModelProto) -> int:
    return 2 * sum(node.op_type == "If" for node in nodes_in(model))


def unreached_branches(
    model: onnx.ModelProto, frames: Sequence[Arrays], pairs: Mapping[str, str]
) -> list[Branch] | None:
    """Return the outermost branches that never run, or None if the model cannot be traced."""
    if not _count_branches(model):
        return []
    try:
        if model.functions:
            traced = onnx.inliner.inline_local_functions(model)
        else:
            traced = copy.deepcopy(model)
        counter = _BranchCounter(_count_branches(traced))
        total = counter.count(traced.graph, None, [])
        traced.graph.output.append(_declared(total))
        results = run_frames(UnchangedSession(traced), frames, pairs, [total, *pairs.values()])
    except Exception as error:  # such as a Scan of opset 8, whose carried values have a batch axis
        reraise_interrupt(error)
        return None
    if len(counter.branches) != _count_branches(traced):
        return None  # an If lies in the body of another op, such as SequenceMap
    counts = np.sum([outputs[total] for outputs in results], axis=0)
    return [
        branch
        for branch, count, within in zip(counter.branches, counts, counter.enclosing, strict=True)
        if not count and (within is None or counts[within])
    ]
