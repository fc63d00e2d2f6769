"""Repeat, for independent callers, a step that has programs and a few nodes of ORT's.

The step is cut into *stages*: each program, and each run of other nodes. A program is repeated by
its ports. A run of nodes takes the callers as its batch if that is proved right, and otherwise goes
inside a loop. What is the same for all callers is computed once, before the stages.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_recurrent.base import pool_costs
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.state_evidence import Port
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.graph.fact import Fact, Shape
from ort_recurrent.compiler.graph.nodes import Declined, describe, is_used, op_of, reads
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.ops.arguments import input_for
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.program.decoding import decode, is_program
from ort_recurrent.compiler.repetition.batch_proof import (
    assume_scalars,
    may_differ_between_runs,
    prove_batch,
)
from ort_recurrent.compiler.repetition.by_loop import repeat_by_loop
from ort_recurrent.compiler.repetition.by_ports import Repetition, declare_axis, repeat_by_ports


def repeated_stages(
    model: onnx.ModelProto, repetition: Repetition, scalars: Collection[str]
) -> onnx.ModelProto:
    """Return a rewritten model with a first axis on its varying inputs and on all its outputs.

    ``scalars`` are the inputs that a single step is given with rank 0. Raises Declined if no
    program would run for all callers at once, or if the other nodes would lose by it.
    """
    assert not repetition.carried
    return _Stages(Editor(normalize(model)), repetition, scalars).repeated()


def _runs_once(node: ir.Node) -> bool:
    return is_program(node) and not decode(node).is_loop


def _likely_batch(shape: Shape) -> int:
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    return free[0] if free else shape.index(1) if 1 in shape else 0


def _bytes_of(fact: Fact) -> int:
    """Return a tensor's size, taking each free axis to have one entry."""
    count = math.prod(size for size in fact.shape or () if isinstance(size, int))
    return count * (4 if fact.dtype in (None, ir.DataType.STRING) else fact.dtype.bitwidth // 8)


class _Stages:
    def __init__(self, editor: Editor, repetition: Repetition, scalars: Collection[str]) -> None:
        self.editor, self.facts, self.graph = editor, editor.facts, editor.model.graph
        self.repetition = repetition
        editor.tidy()
        assume_scalars(self.facts, self.graph, scalars)
        for node in self.graph:
            for value in node.outputs if is_program(node) else ():
                if value.shape is not None:  # as the pass that made the program proved it
                    sizes = (dim if isinstance(dim, int) else new_size() for dim in value.shape)
                    self.facts.set(value, Fact(value.dtype, tuple(sizes)))
        self.facts.refresh()
        self.varying = {value for value in self.graph.inputs if value.name in repetition.varying}
        self.nodes: list[onnx.NodeProto] = []  # of the new graph
        self.gain = pool_costs.BYTES_FOR_A_CALL  # over a run for each caller
        self.first = repetition.varying[0]  # an input by which to count the callers

    def repeated(self) -> onnx.ModelProto:
        if self.facts.opset < 9:
            raise Declined("its opset is too old for a loop over the callers")
        if any(value.producer() is None for value in self.graph.outputs):
            raise Declined("an output of the step is one of its inputs or weights")
        staged = []
        for node in self.graph:
            if may_differ_between_runs(node) or not self.varying.isdisjoint(reads(node)):
                self.varying.update(node.outputs)
                staged.append(node)
        if not any(map(_runs_once, staged)):
            raise Declined("no part of the step is a program")
        shared_outputs = {v: v.name or "" for v in self.graph.outputs if v not in self.varying}
        for value, name in shared_outputs.items():
            value.name = self.editor.fresh_name(name)
        self.nodes += map(ir.serde.serialize_node, (n for n in self.graph if n not in staged))
        for are_programs, group in itertools.groupby(staged, _runs_once):
            nodes = list(group)
            for stage in [[node] for node in nodes] if are_programs else [nodes]:
                self._add_stage(stage, are_programs)
        if self.gain < 0:
            raise Declined("looping over ORT's nodes would cost more than the programs save")
        for value, name in shared_outputs.items():
            self._add_for_each_caller(value.name or "", name)

        declare_axis(self.editor.model, self.repetition)
        model = ir.serde.serialize_model(self.editor.model)
        del model.graph.node[:], model.graph.value_info[:]
        model.graph.node.extend(self.nodes)
        for value, port in zip(self.graph.outputs, model.graph.output, strict=True):
            port.name = shared_outputs.get(value, port.name)
            port.type.tensor_type.ClearField("shape")
        # ORT cannot infer the types of a program's results.
        results = (v for node in filter(is_program, self.graph) for v in node.outputs)
        for value in results:
            if value in self.varying and is_used(value) and not value.is_graph_output():
                model.graph.value_info.append(self._declared(value, with_shape=False))
        return model

    def _add_stage(self, nodes: list[ir.Node], is_one_program: bool) -> None:
        inside = set(nodes)
        read = dict.fromkeys(v for n in nodes for v in reads(n) if v.producer() not in inside)
        inputs = [value for value in read if value in self.varying]
        later = {v for node in self.graph if node not in inside for v in reads(node)}
        outputs = [v for n in nodes for v in n.outputs if v in later or v.is_graph_output()]
        model = self._model_of(nodes, list(read), outputs)
        if not is_one_program and (axes := self._batch_axes(model, inputs, outputs)):
            return self._add_batched(model, inputs, outputs, axes)

        names = [value.name or "" for value in inputs]
        if not names:  # it only draws, but a loop needs something to count
            names = [self.first]
            if self.first not in (value.name for value in read):
                first = next(value for value in self.graph.inputs if value.name == self.first)
                model.graph.input.append(self._declared(first))
        stage = ir.serde.deserialize_model(model)
        repetition = Repetition(self.repetition.axis_name, names, {})
        if is_one_program:
            repeat_by_ports(stage, repetition)
            weights = sum(_bytes_of(self.facts(v)) for v in read if self.facts(v).load)
            self.gain += pool_costs.BYTES_FOR_A_CALL + weights // pool_costs.WEIGHTS_FOR_A_BYTE
        else:
            copied = sum(_bytes_of(self.facts(value)) for value in (*inputs, *outputs))
            self.gain -= pool_costs.BYTES_FOR_A_LOOP + pool_costs.COPIES_IN_A_LOOP * copied
            self._loop(stage, repetition, nodes, outputs)
        kept = {value.name for value in outputs}
        for node in stage.graph:
            node.name = self.editor.fresh_name(f"{self.repetition.axis_name}/{node.op_type}")
            for value in node.outputs:
                value.name = value.name if value.name in kept else self.editor.fresh_name("count")
        self.nodes += map(ir.serde.serialize_node, stage.graph)

    def _loop(
        self, stage: ir.Model, repetition: Repetition, nodes: list[ir.Node], outputs: list[ir.Value]
    ) -> None:
        for node in nodes:
            is_fused = any(op_of(each) == "DequantizeLinear" for each in node.predecessors())
            if is_fused or has_trait(node, Trait.CONVOLUTION):
                raise Declined(f"ORT would not optimise {describe(node)} inside a loop")
        shapes = {value.name or "": self.facts(value).shape for value in outputs}
        ports = {n: Port("", None if s is None else (None,) * len(s)) for n, s in shapes.items()}
        try:
            repeat_by_loop(stage, repetition, ports)
        except ValueError as error:
            reraise_interrupt(error)
            raise Declined(str(error)) from None

    def _declared(self, value: ir.Value, with_shape: bool = True) -> onnx.ValueInfoProto:
        fact = self.facts(value)
        if fact.dtype is None:
            raise Declined(f"{value.name!r} is not a tensor of a known type")
        sizes = [size if isinstance(size, int) else None for size in fact.shape or ()]
        shape = sizes if with_shape and fact.shape is not None else None
        return onnx.helper.make_tensor_value_info(value.name or "", int(fact.dtype), shape)

    def _model_of(
        self, nodes: list[ir.Node], read: list[ir.Value], outputs: list[ir.Value]
    ) -> onnx.ModelProto:
        """Return a stage as a model, in which the weights are inputs unless they are small."""
        small = {
            value: array
            for value in read
            if self.facts(value).is_small and (array := self.facts.constant(value)) is not None
        }
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in nodes],
            "stage",
            [self._declared(value) for value in read if value not in small],
            [self._declared(value, with_shape=False) for value in outputs],
            [onnx.numpy_helper.from_array(array, value.name) for value, array in small.items()],
        )
        opsets = self.editor.model.opset_imports.items()
        imports = [onnx.helper.make_opsetid(*each) for each in opsets]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)

    def _batch_axes(
        self, model: onnx.ModelProto, inputs: list[ir.Value], outputs: list[ir.Value]
    ) -> dict[str, int] | None:
        """Return an axis of each of a stage's tensors that is proved to take the callers."""
        shapes = {value.name or "": self.facts(value).shape or () for value in inputs}
        if not shapes or not all(shapes.values()):
            return None
        read = (value for node in self.graph for value in reads(node))
        scalars = [value.name or "" for value in read if self.facts(value).rank == 0]
        # The first axes; or else those that may hold just one row, a free one before any other.
        proposals = [dict.fromkeys(shapes, 0), {n: _likely_batch(s) for n, s in shapes.items()}]
        for axes in proposals[: 1 + any(proposals[1].values())]:
            with contextlib.suppress(Declined):
                found = axes | prove_batch(model, axes, scalars)
                sizes = [shapes[name][axis] for name, axis in axes.items()]
                may_be_one = all(size == 1 or not isinstance(size, int) for size in sizes)
                is_whole = len(found) == len(inputs) + len(outputs)
                if is_whole and (may_be_one or self._merges_rows([*inputs, *outputs], found)):
                    return found
        return None

    def _merges_rows(self, values: list[ir.Value], axes: dict[str, int]) -> bool:
        """Return whether a caller may bring any number of rows to a batched stage.

        If not, it must bring one. A Squeeze fails on any other, and the pool then runs them singly.
        """
        shapes = [self.facts(value).shape or () for value in values]
        if any(axes.values()) or len({shape[:1] for shape in shapes}) > 1 or shapes[0][0] == 1:
            return False
        return all(isinstance(size, int) and size for shape in shapes for size in shape[1:])

    def _add_batched(
        self,
        model: onnx.ModelProto,
        inputs: list[ir.Value],
        outputs: list[ir.Value],
        axes: dict[str, int],
    ) -> None:
        stage = ir.serde.deserialize_model(model).graph
        merges = self._merges_rows([*inputs, *outputs], axes)
        inner = {value.name: value for value in (*stage.inputs, *stage.outputs)}
        for value in inputs:
            name, (_, *sizes) = value.name or "", self.facts(value).shape or ()
            if merges:
                inner[name].name = self._add("Reshape", [name, self._integers([-1, *sizes])])
            else:
                swapped = self._swapped(name, value, axes[name] + 1)
                inner[name].name = self._add_with_first_axis("Squeeze", swapped)
        for value in outputs:
            inner[value.name].name = self.editor.fresh_name(value.name or "")
        self.nodes += map(ir.serde.serialize_node, stage)
        for value in outputs:
            name, batch = value.name or "", inner[value.name].name or ""
            if merges:
                sizes = [-1, *(self.facts(value).shape or ())[1:]]
                rows = self._add("Reshape", [batch, self._after_count(self._integers(sizes))])
            else:
                lifted = self._add_with_first_axis("Unsqueeze", batch)
                rows = self._swapped(lifted, value, axes[name] + 1)
            self._add("Identity", [rows], name)

    def _swapped(self, data: str, like: ir.Value, axis: int) -> str:
        """Swap an axis with the first, in a tensor that has one axis more than ``like``."""
        if (rank := self.facts(like).rank) is None:
            raise Declined(f"the rank of {like.name!r} is not known")
        order = list(range(rank + 1))
        order[0], order[axis] = axis, 0
        return self._add("Transpose", [data], perm=order)

    def _add_for_each_caller(self, shared: str, name: str) -> None:
        self._add("Expand", [shared, self._after_count(self._add("Shape", [shared]))], name)

    def _after_count(self, sizes: str) -> str:
        """Return a list of the number of callers and then these sizes."""
        count = self._add("Gather", [self._add("Shape", [self.first]), self._integers([0])])
        return self._add("Concat", [count, sizes], axis=0)

    def _add_with_first_axis(self, op: str, data: str) -> str:
        if input_for(op, "axes", self.facts.opset) is None:
            return self._add(op, [data], axes=[0])
        return self._add(op, [data, self._integers([0])])

    def _integers(self, values: Sequence[Any]) -> str:
        tensor = onnx.numpy_helper.from_array(np.array(values, np.int64))
        return self._add("Constant", [], value=tensor)

    def _add(self, op: str, inputs: list[str], name: str | None = None, **attributes: Any) -> str:
        name = name or self.editor.fresh_name(f"{self.repetition.axis_name}/{op}")
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        return name
