"""Take the layers around our ops into programs that run once a call.

A frame's time goes mostly to calling tiny nodes and copying between them, so in a model that runs
per frame the recurrent ops go in too, and as a rule the whole model becomes one node. Over a whole
sequence the gain is in fusing the layers and keeping them in the cache, and the sequence ops stay
nodes between the programs. `better_in_ort` says what is left out by choice.

Arithmetic on shapes belongs to no program: each works out the sizes that it needs by itself.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.editing.editor import Editor, graph_of
from ort_recurrent.compiler.editing.programs import add_program
from ort_recurrent.compiler.editing.report import CompiledLayers
from ort_recurrent.compiler.facts.better_in_ort import (
    better_in_ort,
    beyond_weight_budget,
    slower_in_a_program,
    why_no_gain,
)
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import INTEGERS
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    ancestors,
    label,
    op_of,
    operand,
    reads,
    subgraphs,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.loops.read_evidence import read_evidence
from ort_recurrent.compiler.ops.compiler import compile_nodes, why_not_compiled
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.regions.frame_state import possibly_carried
from ort_recurrent.compiler.regions.partition import connected_parts, group_by_depth


def compile_layers(editor: Editor, has_state: bool) -> None:
    graph = editor.model.graph
    recurrent = [node for node in all_nodes(graph) if has_trait(node, Trait.RECURRENT_LAYER)]
    if editor.made:
        forms = (RecurrentNode.read(node).form for node in editor.made_recurrent_ops())
        _compile_model(editor, runs_per_frame=has_state or "Cell" in forms)
    elif not any(node.domain == DOMAIN for node in all_nodes(graph)):
        is_frame = _compile_frame_without_cell(editor)
        if recurrent and not is_frame:
            _compile_model(editor, runs_per_frame=False)
    decided = {decision.node for decision in editor.report.decisions}
    for node in recurrent:
        if label(node) not in decided:
            editor.report.decide_for_layer(node)


def _compile_model(editor: Editor, runs_per_frame: bool) -> None:
    graph = editor.model.graph
    has_budget = not runs_per_frame and not editor.settings.is_mapped
    too_heavy = beyond_weight_budget(editor.facts, [*all_nodes(graph)]) if has_budget else {}
    _compile_graph(editor, graph, runs_per_frame, too_heavy)


def _compile_frame_without_cell(editor: Editor) -> bool:
    """Compile a model with no cell if it carries state between frames. Return whether it does."""
    graph = editor.model.graph
    if any(op_of(node) in ("Loop", "Scan") for node in graph):
        return False  # its states would pass for a frame's, and `explain` says why it stays
    evidence = read_evidence(editor)
    assert evidence.flow is not None
    carried = list(possibly_carried(editor.facts, graph, evidence.flow))
    if not carried:
        return False
    pairs = find_state(evidence, {})
    first = next((name for name in carried if name in pairs), None)
    # An input that is not known to be state may be the signal, so the report does not name it.
    subject = (first, "carried state") if first else (graph.name or "", "graph")
    with editor.report.deciding(*subject) as decision:
        _compile_model(editor, runs_per_frame=True)
        if not editor.made:
            raise Declined("the model has too few nodes in a row that a program can take")
        decision.becomes = "TensorIterator"
    return True


def _compile_graph(
    editor: Editor, graph: ir.Graph, runs_per_frame: bool, too_heavy: Mapping[ir.Node, str]
) -> None:
    for node in _GraphCompiler(editor, graph, runs_per_frame).compile(too_heavy):
        for inner in subgraphs(node):
            # In another loop, shapes may change with each step, so no gain is sure.
            if op_of(node) == "If" or any(n in editor.made and is_recurrent(n) for n in inner):
                _compile_graph(editor, inner, runs_per_frame, too_heavy)
            else:
                editor.report.leave(all_nodes(inner), "it lies in a loop that stays")


def _with_nested(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]


def _known_in_advance(facts: Facts, nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the nodes that give only constants, or integers that follow from sizes."""
    found: set[ir.Node] = set()
    for node in nodes:
        results = [facts(value) for value in node.outputs]
        gives_integers = all(
            fact.dtype in INTEGERS and fact.symbolic is not None and not fact.is_opaque
            for fact in results
        )
        reads_sizes = op_of(node) in ("Shape", "Size") or all(
            facts(value).load or value.producer() in found for value in reads(node)
        )
        if all(fact.load for fact in results) or (gives_integers and reads_sizes):
            found.add(node)
    return found


class _GraphCompiler:
    def __init__(self, editor: Editor, graph: ir.Graph, runs_per_frame: bool) -> None:
        self.editor, self.facts, self.runs_per_frame = editor, editor.facts, runs_per_frame
        self.report, self.nodes = editor.report, list(graph)
        self.model_inputs = [v for v in editor.model.graph.inputs if not v.is_initializer()]
        self.known_in_advance = _known_in_advance(self.facts, self.nodes)
        # Of the nodes that are still needed. A node counts for all that its subgraphs read.
        self.readers: defaultdict[ir.Value, set[ir.Node]] = defaultdict(set)
        for node in self.nodes:
            self._add_reader(node)
        self.remaining = set(self.nodes)
        self.earlier: set[ir.Node] = set()  # than the group being compiled, which cannot feed them

    def compile(self, too_heavy: Mapping[ir.Node, str]) -> list[ir.Node]:
        """Replace regions by programs, and return the nodes that stay."""
        layers = [node for node in self.nodes if node not in self.known_in_advance]
        barriers = self._barriers(layers, too_heavy)
        self.report.why_left |= barriers
        for_sizes = "it works out a constant or a size for ORT's nodes"
        self.report.leave(self.known_in_advance, for_sizes)
        self.earlier = set(layers)
        # Last first: only then is it known what the later programs really read.
        for group in reversed(group_by_depth(self.nodes, set(layers) - barriers.keys(), barriers)):
            self.earlier -= set(group)
            parts = [group] if self.runs_per_frame else connected_parts(group)
            for part in reversed(parts):
                region = [node for node in part if node in self.remaining]
                # Streams and pools need a step to be one node, whatever a single call gains.
                has_several = sum(op_of(node) != "Identity" for node in region) > 1
                is_whole_step = self.runs_per_frame and has_several and not barriers
                try:
                    if region:
                        self._replace(region, must_gain=not is_whole_step)
                except Declined as declined:
                    self.report.leave(region, str(declined))
        return [node for node in self.nodes if node in self.remaining]

    def _barriers(
        self, layers: list[ir.Node], too_heavy: Mapping[ir.Node, str]
    ) -> dict[ir.Node, str]:
        """Return the nodes that stay out of every program, with the reasons."""
        barriers = {} if self.runs_per_frame else slower_in_a_program(self.facts, layers)
        for node in layers:
            if reason := next(filter(None, map(too_heavy.get, _with_nested(node))), None):
                barriers[node] = reason
        barriers |= why_not_compiled(self.facts, layers, self.model_inputs)
        barriers |= better_in_ort(self.facts, layers, self.runs_per_frame)
        for node in reversed(layers):
            if node in barriers:
                continue
            if not self.runs_per_frame and any(n.domain == DOMAIN for n in _with_nested(node)):
                barriers[node] = "it holds a recurrence over a whole sequence"
            # Such as the test of a sample rate, for an If that stays.
            for value in node.outputs:
                feeds_barrier = any(reader in barriers for reader in self.readers[value])
                if feeds_barrier and self.facts(value).rank is None:
                    barriers[node] = f"the rank of {value.name!r} is not known"
        return barriers

    def _add_reader(self, node: ir.Node) -> None:
        for value in reads(node):
            self.readers[value].add(node)

    def _remove(self, nodes: list[ir.Node]) -> None:
        """Take the nodes out of `readers`, and then those that only they needed."""
        pending = list(nodes)
        self.remaining.difference_update(nodes)
        while pending:
            node = pending.pop()
            for value in reads(node):
                self.readers[value].discard(node)
                producer = value.producer()
                if producer is None or producer not in self.remaining:
                    continue
                if not any(self.readers[v] or v.is_graph_output() for v in producer.outputs):
                    self.remaining.remove(producer)
                    pending.append(producer)

    def _results(self, region: list[ir.Node]) -> list[ir.Value]:
        """Return the values that other nodes need, or their sizes if only those are needed."""
        inside = set(region)
        results = []
        for value in (value for node in region for value in node.outputs):
            readers = [node for node in self.readers[value] if self._is_needed(node, inside)]
            if value.is_graph_output() or not self.known_in_advance.issuperset(readers):
                results.append(value)
            else:
                results += [v for node in sorted(readers, key=label) for v in node.outputs]
        return list(dict.fromkeys(results))

    def _is_needed(self, node: ir.Node, inside: set[ir.Node]) -> bool:
        """Return whether a node does more than work out sizes for those ``inside``."""
        pending, seen = [node], set(inside)
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if node not in self.known_in_advance or any(v.is_graph_output() for v in node.outputs):
                return True
            pending += [reader for value in node.outputs for reader in self.readers[value]]
        return False

    def _measured_for(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the tensors from whose sizes any of the values are worked out."""
        arithmetic = ancestors(values, lambda v: v.producer() not in self.known_in_advance)
        measures = [node for node in arithmetic if op_of(node) in ("Shape", "Size")]
        return [operand(node) for node in sorted(measures, key=label)]

    def _program(self, region: list[ir.Node], results: list[ir.Value]) -> Program:
        inside = set(region)
        try:
            program = compile_nodes(self.facts, region, results, self.model_inputs)
        except Declined:
            # It may need a size that it can only take from where the model does.
            measured = self._measured_for(value for node in region for value in reads(node))
            earlier = [value for value in measured if value.producer() not in inside]
            program = compile_nodes(self.facts, region, results, self.model_inputs + earlier)
        # Sizes that ORT's nodes work out for the program must not come from the program.
        fed_by = [each.source() for each in program.inputs() if callable(each.source)]
        values = [value for value in fed_by if isinstance(value, ir.Value)]
        if not inside.isdisjoint(ancestors(values, lambda v: v.producer() in self.earlier)):
            raise Declined("it needs a size that is not known in advance")
        return program

    def _replace(self, region: list[ir.Node], must_gain: bool) -> None:
        editor, facts = self.editor, self.facts
        constants, results = {}, []
        for value in self._results(region):
            if (constant := facts.constant(value)) is not None:
                constants[value] = constant
            else:
                results.append(value)
        taken = [each for node in region for each in _with_nested(node)]
        if must_gain and (reason := why_no_gain(facts, taken, results, self.runs_per_frame)):
            raise Declined(reason)
        program = self._program(region, results)
        new = add_program(editor, region[0], program, [facts(value).shape for value in results])
        self._add_reader(new)
        self._remove(region)
        for old, value in zip(results, new.outputs, strict=True):
            editor.replace(old, value)
        for old, constant in constants.items():
            editor.replace(old, editor.constant(graph_of(new), constant))
        editor.succeed(new, *(node for node in taken if node.domain == DOMAIN))
        products = (node for node in taken if op_of(node) in FLOAT_LAYERS)
        editor.made[new].update(map(label, products))
        editor.has_compiled_layers = True
        editor.report.in_programs.update(taken)
        ops = Counter(n.op_type for n in taken if n.op_type not in ("Constant", "Identity"))
        editor.report.compiled.insert(0, CompiledLayers(label(new), dict(ops)))
