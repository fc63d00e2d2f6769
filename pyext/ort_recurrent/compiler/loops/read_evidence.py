"""Read from a graph the evidence that `find_state` decides from.

A cell's state is followed through the nodes that only move values. With h, c = state[0], state[1]
before an LSTM and new_state = stack(h2, c2) after it, both states start in `state` and reach
`new_state`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Set

import onnx_ir as ir

from ort_recurrent.base import state_metadata
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.base.state_evidence import CellState, Evidence, Flow, Port
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.facts.queries import MOVING_OPS, moved_from
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.nodes import all_nodes, op_of, reads, subgraphs
from ort_recurrent.compiler.graph.symbols import could_be_equal
from ort_recurrent.compiler.loops.node_ports import State, ports_of


def read_evidence(editor: Editor) -> Evidence:
    """Return the model's ports and what its graph shows. Cells count once they are our ops."""
    graph, facts = editor.model.graph, editor.facts
    return Evidence(
        {_name(value): _port(facts, value) for value in graph.inputs},
        {_name(value): _port(facts, value) for value in graph.outputs},
        _flow(editor),
        frozenset(_name(value) for value in graph.inputs if value.is_initializer()),
        has_record=state_metadata.KEY in editor.model.metadata_props,
    )


def _name(value: ir.Value) -> str:
    return value.name or ""


def _names(values: Collection[ir.Value]) -> frozenset[str]:
    return frozenset(map(_name, values))


def _port(facts: Facts, value: ir.Value) -> Port:
    """Return what is proved of the value's shape, filled in with what the model declares."""

    def fixed(dims: Collection[object]) -> tuple[int | None, ...]:
        return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in dims)

    proved = facts(value).shape
    shape = None if value.shape is None else fixed(list(value.shape))
    if proved is not None:
        declared = shape if shape and len(shape) == len(proved) else [None] * len(proved)
        shape = tuple(b if a is None else a for a, b in zip(fixed(proved), declared, strict=True))
    return Port(None if value.type is None else str(value.type), shape)


def _flow(editor: Editor) -> Flow:
    graph = editor.model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    outputs = {value: _name(value) for value in graph.outputs}
    after_branch = {
        inner: outer
        for node in all_nodes(graph)
        if op_of(node) == "If"
        for branch in subgraphs(node)
        for inner, outer in zip(branch.outputs, node.outputs, strict=False)
    }
    moved: defaultdict[str, set[str]] = defaultdict(set)
    for value in inputs:
        for output in _destinations(value, after_branch) & outputs.keys():
            moved[outputs[output]].add(_name(value))

    sources = _marks_behind(graph, {value: {_name(value)} for value in inputs})
    origins = {name: moved_from(value) for value, name in outputs.items()}
    originating = defaultdict(set)
    for name, origin in origins.items():
        originating[origin].add(name)
    # For each output, the other outputs whose values go into it.
    holds = {name: held - {name} for name, held in _marks_behind(graph, originating).items()}

    def met_by(output: str) -> frozenset[str]:
        return frozenset[str]().union(*[sources[o] for o, held in holds.items() if output in held])

    ports = {node: ports_of(editor, node) for node in all_nodes(graph) if node.domain == DOMAIN}
    states = {node: each.states for node, each in ports.items() if each and each.states}
    finals = {value for node in states for value in node.outputs}
    carried = [state for each in states.values() for state in each]
    return Flow(
        computed_from=sources,
        moved_from={name: frozenset(moved[name]) for name in origins},
        meets={name: met_by(name) for name in origins},
        cells=_cell_states(editor, carried, finals, after_branch),
        cell_results=frozenset(name for name, origin in origins.items() if origin in finals),
    )


def _marks_behind(
    graph: ir.Graph, marks: Mapping[ir.Value, Set[str]], stops: Collection[ir.Value] = ()
) -> dict[str, frozenset[str]]:
    """Return for each output the marks of itself and of the values that it is computed from.

    Only elements count, and not sizes. No mark passes a value in ``stops``.
    """
    behind = {value: frozenset(own) for value, own in marks.items()}
    for node in graph:
        if op_of(node) not in ("Shape", "Size"):
            found = frozenset[str]().union(*(behind.get(value, ()) for value in reads(node)))
            for value in node.outputs:
                if value not in stops:
                    behind[value] = found | behind[value] if value in behind else found
    return {_name(output): behind.get(output, frozenset()) for output in graph.outputs}


def _destinations(value: ir.Value, after_branch: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    """Return the values that this one is moved into."""
    reached, pending = {value}, [value]
    while pending:
        value = pending.pop()
        later = [v for node in value.consumers() if op_of(node) in MOVING_OPS for v in node.outputs]
        later += [after_branch[value]] if value in after_branch else []
        pending += set(later) - reached
        reached.update(later)
    return reached


def _cell_states(
    editor: Editor,
    carried: list[State],
    finals: set[ir.Value],
    after_branch: dict[ir.Value, ir.Value],
) -> dict[str, CellState]:
    graph, facts = editor.model.graph, editor.facts
    by_input: defaultdict[ir.Value, list[tuple[set[ir.Value], int | None]]] = defaultdict(list)
    for each in carried:
        state = moved_from(each.initial)
        if each.final is not None and state.graph is graph and state.is_graph_input():
            axis = _batch_axis(facts, state, each.initial, each.layout)
            by_input[state].append((_destinations(each.final, after_branch), axis))
    if not by_input:
        return {}

    # The results of the nodes, other than cells, that compute with a state as it comes in.
    computed_with = defaultdict(set)
    for state in by_input:
        for node in state.consumers():
            if op_of(node) not in ("Shape", *MOVING_OPS) and finals.isdisjoint(node.outputs):
                for value in node.outputs:
                    computed_with[value].add(_name(state))
    bypassing = _marks_behind(graph, computed_with, stops=finals)

    outputs, cells = set(graph.outputs), {}
    for state, ends in by_input.items():
        name, axes = _name(state), {axis for _, axis in ends}
        reached = outputs.intersection(*(destinations for destinations, _ in ends))
        cells[name] = CellState(
            outputs=_names([o for o in reached if _could_be_alike(facts, state, o)]),
            bypassed=frozenset([output for output, names in bypassing.items() if name in names]),
            batch_axis=axes.pop() if len(axes) == 1 else None,
        )
    return cells


def _could_be_alike(facts: Facts, a: ir.Value, b: ir.Value) -> bool:
    first, second = facts(a), facts(b)
    if first.dtype != second.dtype:
        return False
    return first.shape is None or second.shape is None or could_be_equal(first.shape, second.shape)


def _batch_axis(facts: Facts, state: ir.Value, initial: ir.Value, layout: str) -> int | None:
    if "N" in layout and initial is state:
        return layout.index("N")
    rows = layouts.sizes_in(layout, facts(initial).shape).get("N", 1)
    shape = facts(state).shape or ()
    return shape.index(rows) if not isinstance(rows, int) and rows in shape else None
