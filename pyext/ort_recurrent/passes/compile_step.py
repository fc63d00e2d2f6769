"""In a streaming model, fold the small nodes around the cells into programs that run once a call.

A frame's time goes mostly to dispatching tiny nodes and copying between them. Each node gets a
level: the number of nodes left to ORT on the longest path to it. Nodes of one level can then be
joined without making a cycle, and those connected to a recurrent op are.
"""

import contextlib
from collections import defaultdict

import onnx_ir as ir

from ort_recurrent.editing.editor import Editor, sweep
from ort_recurrent.editing.programs import add_program
from ort_recurrent.graph.nodes import (
    Declined,
    all_graphs,
    op_of,
    operands,
    reads,
    subgraphs,
)
from ort_recurrent.graph.recurrent_node import is_recurrent
from ort_recurrent.ops.compiler import compile_nodes, why_not_compiled

# ORT does larger work than this as well as a program does, and on all of its threads.
_MAX_ELEMENTS = 1 << 15
_MAX_MULTIPLICATIONS = 1 << 22
_FEWEST_NODES = 3


def compile_steps(editor: Editor) -> None:
    for graph in list(all_graphs(editor.model.graph)):
        planner = _Planner(editor, graph)
        for region in planner.regions():
            with contextlib.suppress(Declined):
                planner.compile(region)
        graph.sort()
        sweep(graph)


class _Planner:
    def __init__(self, editor: Editor, graph: ir.Graph) -> None:
        self.editor, self.facts = editor, editor.facts
        self.nodes = (
            list(graph) if any(node in editor.made and is_recurrent(node) for node in graph) else []
        )
        # Constants and shape arithmetic: a program knows these without computing them.
        self.known = {node for node in self.nodes if all(map(self._is_known, node.outputs))}
        unknown = [node for node in self.nodes if node not in self.known]
        self.refused = why_not_compiled(self.facts, unknown, editor.model.graph.inputs)
        self.able = {
            node for node in self.nodes if node not in self.known and self._can_compile(node)
        }

    def _is_known(self, value: ir.Value) -> bool:
        fact = self.facts(value)
        return fact.load is not None or (fact.symbolic is not None and not fact.is_opaque)

    def _is_small(self, node: ir.Node) -> bool:
        facts = self.facts
        if any((facts(value).size or 0) > _MAX_ELEMENTS for value in node.outputs):
            return False
        if op_of(node) not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            return True
        # These have rows * inputs, inputs * outputs and rows * outputs elements.
        x, weights, y = (facts(value).size or 0 for value in (*operands(node)[:2], node.outputs[0]))
        return x * y == weights or x * weights * y <= _MAX_MULTIPLICATIONS**2

    def _can_compile(self, node: ir.Node) -> bool:
        if subgraphs(node) or not (is_recurrent(node) or self._is_small(node)):
            return False
        return node not in self.refused

    def _levels(self) -> dict[ir.Node, int]:
        levels: dict[ir.Node, int] = {}
        for node in self.nodes:
            earlier = [made for value in reads(node) if (made := value.producer()) in levels]
            steps = (
                levels[made] + (made not in self.able and made not in self.known)
                for made in earlier
            )
            levels[node] = max(steps, default=0)
        # A node that only prepares the input of a later level, such as a state, moves up to it.
        for node in reversed(self.nodes):
            readers = set(node.successors())
            if (
                node in self.able
                and readers
                and readers <= self.able
                and not any(v.is_graph_output() for v in node.outputs)
            ):
                levels[node] = min(levels[reader] for reader in readers)
        return levels

    def regions(self) -> list[list[ir.Node]]:
        levels = self._levels()
        chosen = {node for node in self.able if is_recurrent(node)}
        pending = list(chosen)
        while pending:
            node = pending.pop()
            for other in (*node.predecessors(), *node.successors()):
                if other in self.able and other not in chosen and levels[other] == levels[node]:
                    chosen.add(other)
                    pending.append(other)
        by_level = defaultdict(list)
        for node in filter(chosen.__contains__, self.nodes):
            by_level[levels[node]].append(node)
        return [region for _, region in sorted(by_level.items()) if len(region) >= _FEWEST_NODES]

    def _needed_outside(self, value: ir.Value, inside: set[ir.Node]) -> bool:
        pending, seen = [value], set(inside)
        while pending:
            value = pending.pop()
            readers = [node for node in value.consumers() if node not in seen]
            if value.is_graph_output() or not self.known.issuperset(readers):
                return True
            seen.update(readers)
            pending += [output for node in readers for output in node.outputs]
        return False

    def compile(self, region: list[ir.Node]) -> None:
        inside = set(region)
        results = [v for node in region for v in node.outputs if self._needed_outside(v, inside)]
        program = compile_nodes(self.facts, region, results, self.editor.model.graph.inputs)
        cells = [node for node in region if is_recurrent(node)]
        new = add_program(self.editor, cells[0], program, [self.facts(v).shape for v in results])
        for old, value in zip(results, new.outputs, strict=True):
            self.editor.replace(old, value)
        self.editor.succeed(new, *cells)
