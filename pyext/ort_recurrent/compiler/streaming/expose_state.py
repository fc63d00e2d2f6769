"""Make a whole-sequence model's hidden state into inputs and outputs.

Each state becomes an input and an output. One that does not start at zero also gets a flag, which
is false at first: the model then takes its own initial state, so every input starts at zero.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.state_metadata import StatePair
from ort_recurrent.compiler.editing.editor import Editor, Operand
from ort_recurrent.compiler.editing.programs import program_of, reissue_program
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import INTEGERS, Fact, Shape
from ort_recurrent.compiler.graph.nodes import Declined, is_used, op_of
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.graph.symbols import Expr, exact_quotient, new_size
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.program.ports import LastOutput, Program, SlicedInput, StateOutput


class StateExposer:
    # The value that a state now starts from, and what to call with its final value.
    Opened = tuple[ir.Value, Callable[[ir.Value], None]]

    def __init__(self, editor: Editor) -> None:
        self.editor, self.facts, self.graph = editor, editor.facts, editor.model.graph
        self.pairs: dict[str, StatePair] = {}
        self.dim_names = {
            dim: declared.value
            for value in self.graph.inputs
            for dim, declared in zip(self.facts(value).shape or (), value.shape or (), strict=False)
            if isinstance(declared, ir.SymbolicDim)
        }
        self.leading_sizes = {1}.union(
            *((self.facts(v).shape or ())[:2] for v in self.graph.inputs)
        )
        self.count = 0

    def expose(
        self, node: ir.Node, row_order: ir.Value | None = None, mask: ir.Value | None = None
    ) -> None:
        """Make a recurrence's states into inputs and outputs of the model.

        ``row_order`` is the permutation, if any, that this chunk's rows went through. ``mask`` says
        of each step whether to take it.
        """
        if op_of(node) not in ("Loop", "Scan") and not is_program(node):
            self._expose_sequence(node, row_order, mask)
        elif row_order is not None:
            raise Declined("its rows are sorted anew in each chunk")
        elif is_program(node):
            self._expose_program(node, mask)
        elif mask is None:
            self._expose_loop(node)
        else:
            raise Declined("it stays a loop, so it cannot wait for frames that come late")

    def choose(self, node: ir.Node, condition: ir.Value, a: ir.Value, b: Operand) -> ir.Value:
        add, dtype = self.editor.add, self.facts(a).dtype
        if dtype is not None and dtype.is_integer() and dtype not in INTEGERS:
            # ORT has no Where for most other integers.
            as_int64 = (add(node, "Cast", each, to=int(ir.DataType.INT64)) for each in (a, b))
            return add(node, "Cast", add(node, "Where", condition, *as_int64), to=int(dtype))
        if dtype != ir.DataType.BOOL:
            return add(node, "Where", condition, a, b)
        # ORT has no Where for bools.
        otherwise = add(node, "And", add(node, "Not", condition), b)
        return add(node, "Or", add(node, "And", condition, a), otherwise)

    def _name_of(self, dim: Expr) -> str | None:
        """Name a size after an input's axis, or a multiple of one, as in a model with sub-bands."""
        for size, name in self.dim_names.items():
            if isinstance(size, Expr) and isinstance(times := exact_quotient(dim, size), int):
                return name if times == 1 or name is None else f"{times}*{name}"
        return None

    def _declare(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        dims = [dim if isinstance(dim, int) else self._name_of(dim) for dim in shape]
        name = self.editor.fresh_name(name)
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(dims))

    def add_input(self, name: str, fact: Fact) -> ir.Value:
        dtype, shape = fact.dtype, fact.shape
        if dtype is None or shape is None:
            raise Declined("the type or the rank of its state is not known")
        value = self._declare(name, dtype, shape)
        self.graph.inputs.append(value)
        self.facts.add_input(value, Fact(dtype, shape))
        return value

    def add_output(self, state: ir.Value, final: ir.Value, batch_axis: int | None) -> None:
        producer = final.producer()
        assert producer is not None
        if final.is_graph_output():
            final = self.editor.add(producer, "Identity", final)
        final.name = self.editor.fresh_name(f"{state.name}_out")
        final.type, final.shape = state.type, state.shape and state.shape.copy()
        self.graph.outputs.append(final)
        # Rows that the model makes for itself, such as sub-bands, are not the caller's to reset.
        is_batch = batch_axis is not None and self._is_batch(state, batch_axis)
        self.pairs[state.name or ""] = StatePair(final.name, batch_axis if is_batch else None)

    def _is_batch(self, state: ir.Value, axis: int) -> bool:
        rows = args.shape_of(self.facts, state)[axis]
        return isinstance(rows, Expr) or rows in self.leading_sizes

    def open(
        self,
        node: ir.Node,
        own: ir.Value | None,
        fact: Fact,
        batch_axis: int | None,
        row_order: ir.Value | None = None,
    ) -> Opened:
        """Add a state, which starts from ``own`` or else from zero."""
        if batch_axis is None:
            free = [i for i, dim in enumerate(fact.shape or ()) if not isinstance(dim, int)]
            batch_axis = free[0] if len(free) == 1 else None
        name, add = f"state_{self.count}", self.editor.add
        self.count += 1

        def reorder(value: ir.Value, order: ir.Value | None) -> ir.Value:
            return value if order is None else add(node, "Gather", value, order, axis=batch_axis)

        state, flag = self.add_input(name, fact), None
        start = reorder(state, row_order)
        if own is not None and self.facts(own).uniform != 0:
            flag = self.add_input(f"{name}_started", Fact(ir.DataType.BOOL, fact.shape))
            start = self.choose(node, reorder(flag, row_order), start, own)

        def finish(final: ir.Value) -> None:
            anchor = final.producer()
            assert anchor is not None
            if row_order is not None:
                count = add(anchor, "Shape", row_order)
                inverse = self.editor.add_node(
                    anchor, "TopK", [row_order, count], {"largest": 0}, outputs=2
                )
                final = add(anchor, "Gather", final, inverse.outputs[1], axis=batch_axis)
            self.add_output(state, final, batch_axis)
            if flag is not None:
                started = add(anchor, "Expand", np.array(True), add(anchor, "Shape", final))
                self.add_output(flag, started, batch_axis)
            # A caller may still leave out the model's own initial state, and have it start at zero.
            source = own and self.facts.source(own)
            if source and source.is_graph_input() and not source.is_initializer():
                self.pairs.setdefault(source.name or "", self.pairs[state.name or ""])

        return start, finish

    def open_cache(self, fact: Fact, time_axis: int) -> Opened:
        """Add a state that holds earlier frames. If their number is free, it starts empty."""
        shape = enumerate(fact.shape or ())
        free = [axis for axis, size in shape if axis != time_axis and not isinstance(size, int)]
        state = self.add_input(f"state_{self.count}", fact)
        self.count += 1
        batch_axis = free[0] if len(free) == 1 else None
        return state, lambda final: self.add_output(state, final, batch_axis)

    def _add_mask(self, node: ir.Node, own: RecurrentNode, mask: ir.Value) -> None:
        add = self.editor.add
        if "lengths" in own.inputs:
            raise Declined(
                "it has lengths, which count within a chunk, in a model that looks ahead"
            )
        if (given := own.value("mask")) is not None:
            axes = layouts.axes_of(own.layout("mask"))
            others = [axis for axis, letters in enumerate(axes) if letters != "T"]
            mask = add(node, "Unsqueeze", mask, axes=others) if others else mask
            own.inputs["mask"] = add(node, "And", given, mask)
        else:
            own.inputs["mask"] = add(node, "Unsqueeze", mask, axes=[0])
            own.attributes |= {"mask_layout": "NT", "broadcast_rows": 1}

    def _expose_sequence(
        self, node: ir.Node, row_order: ir.Value | None, mask: ir.Value | None
    ) -> None:
        own, facts = RecurrentNode.read(node), self.facts
        if own.attributes.get("masked_output") == "previous":
            if "H0" in own.inputs:
                raise Declined(
                    "its masked steps repeat an output that it does not keep; "
                    "start from the original model"
                )
            own.attributes["masked_output"] = "state"  # the same, when both start at zero
        layout = own.layout("state")
        if "N" not in layout and own.sizes(facts)["N"] != 1:
            raise Declined("the layout of its state has no rows")
        old_layout, finishes = own.layout("final_state"), {}
        for name in own.output_names[1:]:
            first = f"{name[0]}0"
            shape = layouts.shape_for(layout, own.output_sizes(facts, first))
            fact = Fact(facts(node.outputs[0]).dtype, shape)
            axis = layout.index("N") if "N" in layout else None
            own.inputs[first], finishes[name] = self.open(
                node, own.value(first), fact, axis, row_order
            )
        if mask is not None:
            self._add_mask(node, own, mask)
        own.attributes |= {"empty_rows": "initial", "final_state_layout": layout}
        outputs = self.editor.add_recurrent(node, own)
        for name, old in zip(own.output_names, node.outputs, strict=True):
            if is_used(old):
                new = outputs[name]
                if name != "Y":
                    new = _relaid(self.editor, node, new, layout, old_layout)
                self.editor.replace(old, new)
        for name, finish in finishes.items():
            finish(outputs[name])
        self.editor.succeed(outputs["Y"].producer(), node)

    def _steady(self, initial: ir.Value, final: ir.Value | None) -> Fact:
        """Return a state's fact, with any axis left free that the steps may broadcast."""
        before = args.shape_of(self.facts, initial)
        after = (self.facts(final).shape if final else None) or before
        if final is None and self.facts(initial).load is not None:
            after = tuple(new_size() if dim == 1 else dim for dim in before)
        pairs = zip(before, after, strict=True)
        return Fact(self.facts(initial).dtype, tuple(b if a == 1 else a for a, b in pairs))

    def _expose_program(self, node: ir.Node, mask: ir.Value | None) -> None:
        program, finishes = program_of(self.editor, node), []
        if mask is not None:
            _skip_masked_steps(program, mask)
        finals = {
            output.register: value
            for output, value in zip(program.outputs, node.outputs, strict=True)
            if isinstance(output, StateOutput)
        }
        for state in (edge.state for edge in program.back_edges):
            initial = state.source
            assert isinstance(initial, ir.Value)
            fact = self._steady(initial, finals.get(state))
            state.source, finish = self.open(node, initial, fact, None)
            program.outputs.append(StateOutput(state, type=fact.dtype))
            finishes.append(finish)
        new = reissue_program(self.editor, node, program)
        for finish, final in zip(finishes, new.outputs[len(node.outputs) :], strict=True):
            finish(final)

    def _expose_loop(self, node: ir.Node) -> None:
        ports = ports_of(self.editor, node)
        assert ports is not None
        for state in ports.states:
            assert state.final is not None
            fact = self._steady(state.initial, state.final)
            start, finish = self.open(node, state.initial, fact, None)
            node.replace_input_with(state.input_index, start)
            finish(state.final)
        self.editor.note_change()


def _skip_masked_steps(program: Program, mask: ir.Value) -> None:
    if any(isinstance(output, LastOutput) for output in program.outputs):
        raise Declined("it returns a value of its last step, but its frames come late")
    builder = Builder(program)
    is_taken = builder.input(mask, ir.DataType.BOOL, ())
    program.sliced_inputs.append(SlicedInput(is_taken, axis=0))
    for edge in program.back_edges:
        choice = is_taken, edge.next, edge.state
        edge.next = builder.elementwise("Where", *choice, type=edge.next.type)


def _relaid(editor: Editor, before: ir.Node, value: ir.Value, layout: str, wanted: str) -> ir.Value:
    """Return a final state in the layout that its readers had asked for."""
    if layout == wanted:
        return value
    letters = layouts.axes_of(layout)
    order = sorted(range(len(letters)), key=lambda i: wanted.find(letters[i]))
    sizes = layouts.sizes_in(layout, editor.facts(value).shape)
    shape = [dim if isinstance(dim, int) else -1 for dim in layouts.shape_for(wanted, sizes)]
    moved = editor.add(before, "Transpose", value, perm=order)
    return editor.add(before, "Reshape", moved, np.array(shape, np.int64))
