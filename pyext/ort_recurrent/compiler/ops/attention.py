"""Records of Attention, and of the ops that serve it: RotaryEmbedding and TensorScatter."""

import math

import numpy as np

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import END
from ort_recurrent.compiler.graph.nodes import is_used
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, Types, describes
from ort_recurrent.compiler.program.instructions.layers import Softmax
from ort_recurrent.compiler.program.instructions.resizing import SizeOf
from ort_recurrent.compiler.program.instructions.searches import Scatter
from ort_recurrent.compiler.program.registers import BOOL, FLOAT, INT64, Register

_QUERY, _KEY, _VALUE, _MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = range(7)
_HEADS_FIRST = [0, 2, 1, 3]
# Exporters mask with the lowest float, which ORT takes to hide a key, as -inf does.
_HIDDEN = float(np.finfo(np.float32).min)


def _size(b: Emitter, x: Register, axis: int) -> Register:
    """Return the size of an axis, as a scalar."""
    return b.squeeze(b.integer(shape_in(x)[axis], x), [0])


def _by_head(op: Op, index: int, heads_name: str) -> Shape:
    """Return an input's shape as [batch, heads, tokens, size], where two of those are numbers."""
    shape, heads = op.input_shape(index), op.attribute(heads_name, 0)
    if len(shape) == 3 and heads > 0 and isinstance(shape[2], int) and shape[2] % heads == 0:
        shape = shape[0], heads, shape[1], shape[2] // heads
    if len(shape) != 4 or not all(isinstance(size, int) and size for size in shape[1::2]):
        raise op.declined("is not known to have a fixed number of heads, of a fixed size")
    return shape


def _split_heads(op: Op, b: Emitter, index: int, heads_name: str) -> Register:
    x, (_, heads, _, size) = b[op.input(index)], _by_head(op, index, heads_name)
    if op.fact(index).dtype != FLOAT:
        raise op.declined("is compiled only for float32")
    assert isinstance(heads, int) and isinstance(size, int)
    return x if x.rank == 4 else b.transpose(b.reshape_last(x, 2, heads, size), _HEADS_FIRST)


def _join_heads(b: Emitter, x: Register) -> Register:
    columns = math.prod(size for size in shape_in(x)[1::2] if isinstance(size, int))
    return b.reshape_last(b.transpose(x, _HEADS_FIRST), 2, columns)


@describes("Attention", traits=Trait.CONTRACTION)
class Attention(Op):
    limits = "fixed numbers and sizes of heads; no window, and no output of the scores"

    def types(self) -> Types:
        return [self.fact(index).dtype for index in (_QUERY, _KEY, _VALUE, _QUERY)]

    def shapes(self) -> list[Shape]:
        batch, heads, queries, _ = _by_head(self, _QUERY, "q_num_heads")
        caches = []
        for index, past in ((_KEY, _PAST_KEY), (_VALUE, _PAST_VALUE)):
            shape = _by_head(self, index, "kv_num_heads")
            earlier: Int = _by_head(self, past, "")[2] if self.optional(past) else 0
            caches.append((batch, shape[1], earlier + shape[2], shape[3]))
        if self.input_rank() == 4:
            return [(batch, heads, queries, caches[1][3]), *caches]
        return [(batch, queries, heads * caches[1][3]), *caches]

    def _check(self) -> None:
        if any(self.attribute(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
            raise self.declined("has a window")
        if any(map(is_used, self.node.outputs[3:])):
            raise self.declined("gives its scores")
        if self.attribute("softmax_precision", FLOAT) != FLOAT:
            raise self.declined("has a softmax that is not float32")
        has_past = {self.optional(index) is not None for index in (_PAST_KEY, _PAST_VALUE)}
        has_one_rank = len({self.input_rank(index) for index in (_QUERY, _KEY, _VALUE)}) == 1
        if len(has_past) > 1 or not has_one_rank or (True in has_past and self.optional(_LENGTHS)):
            raise self.declined("is not valid")
        queries = _by_head(self, _QUERY, "q_num_heads")[2]
        keys = _by_head(self, _KEY, "kv_num_heads")[2]
        may_be_one_of_many = queries != keys and (queries == 1 or not isinstance(queries, int))
        # ORT then shows it all the keys, and ONNX does not.
        if self.attribute("is_causal", 0) and True in has_past and may_be_one_of_many:
            raise self.declined("is causal, and may have one query for several new keys")
        is_masked_twice = self.optional(_MASK) and self.optional(_LENGTHS)
        if is_masked_twice and self.input_shape(_MASK)[-1:] != (keys,):
            raise self.declined("has lengths, and a mask that may be shorter than its keys")
        if self.attribute("softcap", 0.0) < 0 or self.attribute("scale") == 0:
            raise self.declined("has a softcap below 0, or a scale of 0")

    def lower(self, b: Emitter) -> list[Register]:
        self._check()
        query = _split_heads(self, b, _QUERY, "q_num_heads")
        keys, values = (_split_heads(self, b, index, "kv_num_heads") for index in (_KEY, _VALUE))
        if self.optional(_PAST_KEY):
            keys = b.concat([self.floats(b, _PAST_KEY), keys], 2)
            values = b.concat([self.floats(b, _PAST_VALUE), values], 2)
        (_, heads, _, size), groups = shape_in(query), shape_in(keys)[1]
        assert isinstance(heads, int) and isinstance(size, int) and isinstance(groups, int)
        if heads % groups or shape_in(values)[1] != groups:
            raise self.declined("is not valid")

        def multiply(rows: Register, shared: Register) -> Register:
            """Multiply each head's rows by the matrix of its group."""
            if heads == groups:
                return b.matmul(rows, shared)
            rest = SizeOf(rows, 2), SizeOf(rows, 3)
            grouped = b.reshape_last(rows, 1, groups, heads // groups, *rest)
            product = b.matmul(grouped, b.unsqueeze(shared, [2]))
            return b.reshape_last(product, 1, heads, SizeOf(product, 3), SizeOf(product, 4))

        scaled = b.elementwise("Mul", query, self.attribute("scale", 1 / math.sqrt(size)))
        scores = multiply(scaled, b.transpose(keys, [0, 1, 3, 2]))
        if cap := self.attribute("softcap", 0.0):
            scores = b.elementwise(
                "Mul", b.elementwise("Tanh", b.elementwise("Div", scores, cap)), cap
            )
        mixed = multiply(self._weights(b, scores), values)
        return [mixed if self.input_rank() == 4 else _join_heads(b, mixed), keys, values]

    def _weights(self, b: Emitter, scores: Register) -> Register:
        """Return the softmax of the masked scores. A query that may see nothing gets zeros."""
        bias = self._bias(b, scores)
        if bias is None:
            return b.apply(Softmax((3,)), scores)
        weights = b.apply(Softmax((3,)), b.elementwise("Add", scores, bias))
        is_blind = b.elementwise("LessOrEqual", b.reduce("ReduceMax", bias, [-1]), _HIDDEN)
        return b.elementwise("Where", is_blind, 0.0, weights)

    def _bias(self, b: Emitter, scores: Register) -> Register | None:
        """Return what the masks add to the scores, if there are any."""
        bias = None
        if self.optional(_MASK):
            if self.fact(_MASK).dtype not in (BOOL, FLOAT) or not 2 <= self.input_rank(_MASK) <= 4:
                raise self.declined("has a mask of another type or rank than ORT takes")
            bias = b[self.input(_MASK)]
            if bias.type == BOOL:
                bias = b.elementwise("Where", bias, 0.0, -math.inf)
        is_causal = self.attribute("is_causal", 0)
        if not is_causal and not self.optional(_LENGTHS):
            return bias

        # Each query sees the keys before its limit.
        queries = _size(b, scores, 2)
        if self.optional(_LENGTHS):
            if self.input_rank(_LENGTHS) != 1:
                raise self.declined("is not valid")
            limit = b.unsqueeze(b[self.input(_LENGTHS)], [1, 2, 3])
            earlier: Register | int = b.elementwise("Sub", limit, queries)
        else:
            earlier = _size(b, b[self.input(_PAST_KEY)], 2) if self.optional(_PAST_KEY) else 0
        if is_causal:
            own = b.unsqueeze(b.range(1, b.elementwise("Add", queries, 1), 1), [1])
            limit = b.elementwise("Add", own, earlier)
        places = b.cast(b.range(0, _size(b, scores, 3), 1), FLOAT)
        is_seen = b.elementwise("Less", places, b.cast(limit, FLOAT))
        return b.elementwise("Where", is_seen, 0.0 if bias is None else bias, -math.inf)


@describes("RotaryEmbedding")
class RotaryEmbedding(SameShape):
    keeps_type = True
    limits = "fixed numbers and sizes of heads"

    def _factors(self, b: Emitter, index: int, pairs: int) -> Register:
        """Return the cosines or the sines, as [batch, 1, tokens, pairs]."""
        table, positions = self.floats(b, index), self.optional(3)
        is_valid = self.input_rank(index) == (2 if positions else 3)
        if not is_valid or self.input_shape(index)[-1] != pairs:
            raise self.declined("is not known to have an angle for each pair")
        if positions:
            if self.input_rank(3) != 2:
                raise self.declined("is not valid")
            table = b.gather(table, _never_from_the_end(b, b[positions]), 0)
        return b.unsqueeze(table, [1])

    def lower(self, b: Emitter) -> Register:
        x = _split_heads(self, b, 0, "num_heads")
        size = shape_in(x)[3]
        assert isinstance(size, int)
        turned = self.attribute("rotary_embedding_dim", 0) or size
        if turned % 2 or not 0 < turned <= size:
            raise self.declined("is not valid")
        pairs, is_interleaved = turned // 2, self.attribute("interleaved", 0)
        cosines, sines = (self._factors(b, index, pairs) for index in (1, 2))
        if is_interleaved:
            first, second = (b.slice(x, 3, start, turned, 2) for start in (0, 1))
        else:
            first, second = (b.slice(x, 3, start, start + pairs) for start in (0, pairs))

        def times(half: Register, factors: Register) -> Register:
            return b.elementwise("Mul", half, factors)

        parts = [
            b.elementwise("Sub", times(first, cosines), times(second, sines)),
            b.elementwise("Add", times(first, sines), times(second, cosines)),
        ]
        if is_interleaved:
            parts = [b.reshape_last(b.concat([b.unsqueeze(p, [4]) for p in parts], 4), 3, turned)]
        y = b.concat([*parts, b.slice(x, 3, turned, size)], 3)
        return y if self.input_rank() == 4 else _join_heads(b, y)


def _never_from_the_end(b: Emitter, indices: Register) -> Register:
    """Put a negative index out of any range, so that it fails as it does in ORT."""
    return b.elementwise("Where", b.elementwise("Less", indices, 0), END // 2, indices)


@describes("TensorScatter", traits=Trait.PASSES_ON)
class TensorScatter(SameShape):
    keeps_type = True

    def lower(self, b: Emitter) -> Register:
        rank, axis, mode = self.input_rank(), self.axis(-2), self.attribute("mode", "linear")
        if not axis or self.input_rank(1) != rank or mode not in ("linear", "circular"):
            raise self.declined("is not valid")
        order = [0, axis, *(each for each in range(1, rank) if each != axis)]
        cache, update = (b.transpose(b[self.input(index)], order) for index in (0, 1))
        places = b.range(0, _size(b, update, 1), 1)
        if self.optional(2):
            if self.input_rank(2) != 1 or self.fact(2).dtype != INT64:
                raise self.declined("is not valid")
            starts = b.unsqueeze(b[self.input(2)], [1])
            places = b.elementwise("Add", _never_from_the_end(b, starts), places)
            if mode == "circular":
                wrapped = b.elementwise("Mod", places, _size(b, cache, 1))
                places = b.elementwise("Where", b.elementwise("Less", starts, 0), places, wrapped)
        rows = b.unsqueeze(b.range(0, _size(b, cache, 0), 1), [1])
        sizes = [SizeOf(update, 0), SizeOf(update, 1)]
        indices = b.concat([b.unsqueeze(b.expand(each, sizes), [2]) for each in (rows, places)], 2)
        return b.transpose(b.apply(Scatter(), cache, indices, update), np.argsort(order).tolist())
