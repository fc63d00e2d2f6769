"""Recognising an LSTM, GRU or RNN in the meaning of its new state.

The gate algebra says which activation is which gate, so their order and spelling do not matter.
Every term must be accounted for: a formula that differs by an operand or a sign is no match.

Say the new state means a h - a b + b, where a and b are activations. Split by a, that is
a (h - b) + b: a GRU, with the update gate a and the candidate b. Each one's argument must then be
affine in the same x and h, and its matrices and bias are that gate's rows of W, R and B.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.state_names import names_match
from ort_recurrent.compiler.cells.algebra import (
    ONE,
    ZERO,
    Activation,
    Algebra,
    Atom,
    Leaf,
    Poly,
    Product,
    Vector,
    add,
    minus,
    of,
    times,
)
from ort_recurrent.compiler.facts.queries import moved_from
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Trained weights are not all multiples of this, even in 16 bits.
_COARSE_STEP = 2.0**-6


@dataclass
class Cell:
    kind: str
    x: Poly
    h: Poly
    weights: dict[str, Array]  # as a cell op takes them
    attributes: dict[str, Any]
    c: Poly | None = None
    c_next: Poly | None = None
    more_x: tuple[Poly, ...] = ()  # the input is x with these joined on


@dataclass
class _Affine:
    """A gate's input: the matrices that its operands meet, a bias, and whatever is left over."""

    bias: Array
    matrices: dict[Poly, Array] = field(default_factory=dict)
    rest: Poly = ZERO


def _split(poly: Poly, factor: Atom) -> tuple[Poly, Poly]:
    """Return (a, b) such that poly = factor * a + b."""
    inside = [(tuple(a for a in t if a is not factor), f) for t, f in poly if t.count(factor) == 1]
    return add(inside), add((term, f) for term, f in poly if term.count(factor) != 1)


def _only_term(poly: Poly) -> tuple[Atom, ...]:
    """Return the atoms of a polynomial that is just their product, and else nothing."""
    terms = [term for term, factor in poly if factor == 1]
    return terms[0] if len(terms) == len(poly) == 1 else ()


def _activations(poly: Poly) -> list[Activation]:
    found = {atom for term, _ in poly for atom in term if isinstance(atom, Activation)}
    return sorted(found, key=lambda atom: atom.serial)


def _check_scale(factor: float, matrices: Iterable[Array]) -> None:
    """Decline to round a scale into hand-made weights: their sums are exact, and 7 / 7 is 1."""
    if abs(math.frexp(factor)[0]) == 0.5:
        return
    if all(each.any() and not (each % _COARSE_STEP).any() for each in matrices):
        raise Declined("a scale would round its exact sums")


class _Matcher:
    def __init__(
        self, algebra: Algebra, state: ir.Value, previous: Poly | None, joins: bool
    ) -> None:
        self.joins = joins
        self.algebra = algebra
        self.previous = previous
        self.width = algebra.width(state)
        self.dtype = algebra.facts(state).dtype

    def affine(self, poly: Poly, width: int) -> _Affine:
        affine, rest = _Affine(np.zeros(width)), []
        for term, factor in sorted(poly, key=lambda item: [atom.serial for atom in item[0]]):
            atom = term[0] if len(term) == 1 else None
            if not term:
                affine.bias = affine.bias + factor
            elif isinstance(atom, Vector) and len(atom.values) == width:
                affine.bias = affine.bias + factor * atom.values
            elif isinstance(atom, Product) and atom.matrix.shape[1] == width:
                _check_scale(factor, [atom.matrix])
                key = self.algebra(atom.operand)
                matrix = atom.matrix if factor == 1 else factor * atom.matrix.astype(np.float64)
                if key in affine.matrices:
                    matrix = matrix + affine.matrices[key].astype(np.float64)
                affine.matrices[key] = matrix
            else:
                rest.append((term, factor))
        affine.rest = add(rest)
        return affine

    def operands(self, gate: _Affine, c: Poly | None = None) -> tuple[list[Poly], Poly]:
        """Return x's pieces, and h.

        Of those with the state's width, any as h computes the same. But only the product of x can
        be done for many frames at once, and h is recorded as state, so the likeliest is taken.
        """
        last_first = list(reversed(gate.matrices))
        for h in sorted(last_first, key=lambda each: self._doubts(each, c)):
            if len(gate.matrices[h]) == self.width and self.previous in (None, h):
                with contextlib.suppress(Declined):
                    return self.input_pieces(gate, h), h
        raise Declined("a gate is not an affine function of one input and the state")

    def input_pieces(self, gate: _Affine, h: Poly) -> list[Poly]:
        """Return a gate's operands other than h. If several, the model itself must join them."""
        pieces = [operand for operand in gate.matrices if operand != h]
        if len(pieces) != 1 and not (self.joins and pieces and self.algebra.joined(pieces)):
            raise Declined("a gate does not read one input")
        return pieces

    def _origin(self, meaning: Poly | None) -> ir.Value | None:
        value = None if meaning is None else self.algebra.value_of.get(meaning)
        return None if value is None else moved_from(value)

    def _doubts(self, h: Poly, c: Poly | None) -> tuple[int, ...]:
        """Return a sort key that is lowest for the operand most likely to be the state.

        A state is given and not computed, is listed beside c, is named as an output is, and is not
        the first input.
        """
        origin, partner = self._origin(h), self._origin(c)
        if origin is None or origin.producer() is not None:
            return (2,)
        if origin.graph is None or not origin.is_graph_input():
            return (1,)
        inputs = list(origin.graph.inputs)
        place = inputs.index(origin)
        distance = abs(place - inputs.index(partner)) if partner and partner in inputs else 0
        is_named = any(names_match(origin.name or "", v.name or "") for v in origin.graph.outputs)
        return 0, distance, not is_named, place == 0

    def cell(
        self, kind: str, gates: list[_Affine], functions: list[Activation], x: list[Poly], h: Poly
    ) -> Cell:
        if any(gate.rest or gate.matrices.keys() != {*x, h} for gate in gates):
            raise Declined("the gates do not all read the same input and state")
        weights = {
            name: np.block([[gate.matrices[piece].T for piece in pieces] for gate in gates])
            for name, pieces in (("W", x), ("R", [h]))
        }
        weights["B"] = np.concatenate([gate.bias for gate in gates])
        attributes: dict[str, Any] = {"hidden_size": len(gates[0].bias)}
        names, parameters = zip(*(activation.function for activation in functions), strict=True)
        for name, values in zip(names, parameters, strict=True):
            if name == "HardSigmoid" and values[1] == 0:  # a Clip and a division
                _check_scale(values[0], [weights["W"], weights["R"]])
        if list(names) != _USUAL[kind]:
            attributes["activations"] = list(names)
            attributes["activation_alpha"] = [float(p[0]) for p in parameters if len(p) > 0]
            attributes["activation_beta"] = [float(p[1]) for p in parameters if len(p) > 1]
        return Cell(kind, x[0], h, weights, attributes, more_x=tuple(x[1:]))

    def rnn(self, h_next: Poly) -> Iterator[Cell]:
        term = _only_term(h_next)
        if len(term) == 1 and isinstance(term[0], Activation):
            gate = self.affine(term[0].argument, self.width)
            yield self.cell("RNN", [gate], [term[0]], *self.operands(gate))

    def gru(self, h_next: Poly) -> Iterator[Cell]:
        for z, n in itertools.permutations(_activations(h_next), 2):
            slope, base = _split(h_next, z)
            # z h + (1 - z) n, or with z's meaning turned round: 1 - sigmoid(a) is sigmoid(-a).
            turned = base != of(n)
            h = base if turned else add([*slope, *base])
            if not turned or (z.function[0] == "Sigmoid" and slope == minus(of(n), h)):
                with contextlib.suppress(Declined):
                    yield from self._gru_gates(z, n, h, turned)

    def _gru_gates(self, z: Activation, n: Activation, h: Poly, turned: bool) -> Iterator[Cell]:
        update = self.affine(minus(ZERO, z.argument) if turned else z.argument, self.width)
        if self.previous not in (None, h):
            return
        x = self.input_pieces(update, h)
        candidate = self.affine(n.argument, self.width)
        for reset in _activations(add(itertools.chain(candidate.rest, *candidate.matrices))):
            found = self._without_reset(candidate, reset, h)
            if found is None or reset.function != z.function:
                continue
            gate, recurrent_bias = found
            gates = [update, self.affine(reset.argument, self.width), gate]
            cell = self.cell("GRU", gates, [z, n], x, h)
            if recurrent_bias is not None:
                cell.attributes["linear_before_reset"] = 1
                cell.weights["B"] = np.concatenate([cell.weights["B"], recurrent_bias])
            yield cell

    def _without_reset(
        self, candidate: _Affine, reset: Activation, h: Poly
    ) -> tuple[_Affine, Array | None] | None:
        """Return a GRU's candidate as if its reset gate were one, or None if that is not its gate.

        If the gate scales `h @ R + b`, and not h, then b comes second.
        """
        if h in candidate.matrices:
            return None
        gate = _Affine(candidate.bias, dict(candidate.matrices))
        if not candidate.rest:
            reset_h = times(of(reset), h)
            if reset_h not in gate.matrices:
                return None
            gate.matrices[h] = gate.matrices.pop(reset_h)
            return gate, None
        scaled_by_reset, gate.rest = _split(candidate.rest, reset)
        from_h = self.affine(scaled_by_reset, self.width)
        if from_h.rest or from_h.matrices.keys() != {h}:
            return None
        gate.matrices[h] = from_h.matrices[h]
        return gate, from_h.bias

    def lstm(self, h_next: Poly) -> Iterator[Cell]:
        """Match h_next = o squashed(c_next), or that times a projection."""
        term, projection = _only_term(h_next), None
        if len(term) == 1 and isinstance(term[0], Product):
            projection = term[0].matrix.T
            term = _only_term(self.algebra(term[0].operand))
        factors = [atom for atom in term if isinstance(atom, Activation)]
        if len(term) != 2 or len(factors) != 2:
            return
        hidden = self.width if projection is None else projection.shape[1]
        for o, squashed in itertools.permutations(factors):
            c_next = squashed.argument
            for f, i, g, c in self._cell_updates(c_next):
                if len({(f or i).function, i.function, o.function}) > 1:
                    continue
                with contextlib.suppress(Declined):
                    gates = [self.affine(gate.argument, hidden) for gate in (f or i, i, g, o)]
                    forget_gate, input_gate, _, output_gate = gates
                    peepholes = [
                        self._peephole(input_gate, c),
                        self._peephole(output_gate, c_next),
                        self._peephole(forget_gate, c),
                    ]
                    cell = self.cell("LSTM", gates, [i, g, squashed], *self.operands(input_gate, c))
                    cell.c, cell.c_next = c, c_next
                    if np.any(peepholes):
                        cell.weights["P"] = np.concatenate(peepholes)
                    if projection is not None:
                        cell.weights["projection"] = projection
                    if f is None:
                        cell.attributes["input_forget"] = 1
                    yield cell

    @staticmethod
    def _cell_updates(
        c_next: Poly,
    ) -> Iterator[tuple[Activation | None, Activation, Activation, Poly]]:
        """Yield each (f, i, g, c) for which c_next = f c + i g; f is None if it is 1 - i."""
        activations = _activations(c_next)
        for i, g in itertools.permutations(activations, 2):
            if not of(i, g) <= c_next:
                continue
            kept = c_next - of(i, g)
            for f in activations:
                slope, base = _split(kept, f)
                if not base and slope:
                    yield f, i, g, slope
                elif f is i and kept == times(minus(ONE, of(i)), base):
                    yield None, i, g, base

    @staticmethod
    def _peephole(gate: _Affine, c: Poly) -> Array:
        """Take the term p * c out of a gate, and return p."""
        for vector in {atom for term, _ in gate.rest for atom in term if isinstance(atom, Vector)}:
            if gate.rest == times(of(vector), c) and len(vector.values) == len(gate.bias):
                gate.rest = ZERO
                return vector.values
        return np.zeros(len(gate.bias))

    def cell_op(self, h_next: Poly) -> Iterator[Cell]:
        """Match a state that comes from a cell op, which a standard node in a body has become."""
        term, algebra = _only_term(h_next), self.algebra
        node = term[0].value.producer() if term and isinstance(term[0], Leaf) else None
        if node is None or not is_recurrent(node) or h_next != algebra(node.outputs[0]):
            return
        cell_op = RecurrentNode.read(node)
        x, h, c = (cell_op.value(name) for name in ("X", "H0", "C0"))
        names = cell_op.inputs.keys() - {"X", "H0", "C0"}
        weights = {name: cell_op.array(algebra.facts, name) for name in names}
        features_last = all(cell_op.layout(of)[-1] in "IH" for of in ("x", "state", "final_state"))
        lacks_c = cell_op.kind == "LSTM" and c is None
        if cell_op.form != "Cell" or x is None or h is None or lacks_c or not features_last:
            return
        constants = {name: array for name, array in weights.items() if array is not None}
        attributes = {k: v for k, v in cell_op.attributes.items() if not k.endswith("_layout")}
        attributes.pop("direction", None)
        if len(constants) == len(weights) and algebra(h) == self.previous:
            cell = Cell(cell_op.kind, algebra(x), algebra(h), constants, attributes)
            if c is not None:
                cell.c, cell.c_next = algebra(c), algebra(node.outputs[1])
            yield cell


def find_cells(
    algebra: Algebra, state: ir.Value, previous: Poly | None = None, joins: bool = False
) -> Iterator[Cell]:
    """Yield each way that ``state`` is the new h of a cell.

    ``previous`` is the meaning of the old h. Without it no RNN is found, as any layer with two
    inputs would pass for one. With ``joins``, the input may be a Concat.
    """
    try:
        matcher = _Matcher(algebra, state, previous, joins)
    except Declined:
        return
    if matcher.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16):
        return
    dtype = np.float64 if matcher.dtype == ir.DataType.DOUBLE else np.float32
    matches = [matcher.lstm, matcher.gru]
    if previous:
        matches.append(matcher.rnn)
    for match in matches:
        with contextlib.suppress(Declined):
            for cell in match(algebra(state)):
                cell.weights = {k: v.astype(dtype, copy=False) for k, v in cell.weights.items()}
                yield cell
    if previous:
        with contextlib.suppress(Declined):
            yield from matcher.cell_op(algebra(state))
