"""Records of LinearAttention and CausalConvWithState, as ONNX and as ORT's own domain have them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import attributes_of, is_used
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, new_size
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import Op, Trait, Types, describes
from ort_recurrent.compiler.program.instructions import layers
from ort_recurrent.compiler.program.registers import FLOAT, Register

_STATE = 3  # among the inputs of both ops
# Whether each has the input decay, and the input beta.
_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


class WithState(Op):
    """An op with two outputs: its result and its next state. No schema may have checked it."""

    # The attributes that the rules read, and their defaults. Any other must be left out, or have
    # the value at which it does nothing.
    defaults: ClassVar[Mapping[str, Any]]
    idle: ClassVar[Mapping[str, int]]
    most_inputs: ClassVar[int]

    def types(self) -> Types:
        return [self.fact().dtype, self.fact(_STATE if self.optional(_STATE) else 0).dtype]

    def setting(self, name: str) -> Any:
        value = self.attribute(name, self.defaults[name])
        if type(value) is not type(self.defaults[name]):
            raise self.declined("is not valid")
        return value

    def check_is_plain(self) -> None:
        for name, value in attributes_of(self.node).items():
            if name not in self.defaults and value != self.idle.get(name):
                raise self.declined(f"has the attribute {name!r}")
        if len(self.node.inputs) > self.most_inputs or any(map(is_used, self.node.outputs[2:])):
            raise self.declined("has more inputs or outputs than the rules know")
        if self.input_rank() != 3:
            raise self.declined("is not known to work on one axis of time")

    def registers(self, b: Emitter) -> list[Register | None]:
        if any(self.facts(value).dtype != FLOAT for value in self.inputs):
            raise self.declined("is compiled only for float32")
        return [None if value is None else b[value] for value in self.node.inputs]


def _head_size(columns: Int, heads: int) -> Int:
    return exact_quotient(columns, heads) or new_size()


@describes("LinearAttention", "com.microsoft.LinearAttention", traits=Trait.RECURRENT_LAYER)
class LinearAttention(WithState):
    defaults: ClassVar = {
        **{"q_num_heads": 0, "kv_num_heads": 0, "update_rule": "gated_delta"},
        **{"scale": 0.0, "chunk_size": 64},
    }
    idle: ClassVar = {"state_window": 0}
    most_inputs = 6
    limits = "every update rule; no `state_window`"

    def heads(self) -> tuple[int, int]:
        heads = self.setting("q_num_heads"), self.setting("kv_num_heads")
        if min(heads) < 1:
            raise self.declined("is not valid")
        return heads

    def shapes(self) -> list[Shape]:
        self.check_is_plain()
        if self.input_rank(2) != 3:
            raise self.declined("is not valid")
        (batch, tokens, columns), (query_heads, heads) = self.input_shape(), self.heads()
        depth, width = _head_size(columns, query_heads), _head_size(self.input_shape(2)[2], heads)
        return [(batch, tokens, max(self.heads()) * width), (batch, heads, depth, width)]

    def lower(self, b: Emitter) -> list[Register]:
        self.shapes()
        self.input(1)  # declines if it is left out
        given = self.optional(4) is not None, self.optional(5) is not None
        if _UPDATE_RULES.get(self.setting("update_rule")) != given:
            raise self.declined("does not have just the inputs that its update rule needs")
        operation = layers.LinearAttention(*self.heads(), self.setting("scale"))
        return b.add_instruction(operation, *self.registers(b)).results


@describes("CausalConvWithState", "com.microsoft.CausalConvWithState", traits=Trait.RECURRENT_LAYER)
class CausalConvWithState(WithState):
    defaults: ClassVar = {"activation": "none", "dilation": 1, "channels_last": 0}
    idle: ClassVar = {
        **{"ndim": 1, "state_channels_last": -1, "state_window": 0, "state_length": 0},
        **{"state_update_capacity": 0, "input_channel_offset": 0, "input_channels": 0},
    }
    most_inputs = 4
    limits = "one dimension; no `state_window`"

    def order(self) -> list[int]:
        """Return the permutation between its tensors and [batch, channels, time]."""
        if self.setting("channels_last") not in (0, 1):
            raise self.declined("is not valid")
        return [0, 2, 1] if self.setting("channels_last") else [0, 1, 2]

    def shapes(self) -> list[Shape]:
        self.check_is_plain()
        shape, order, dilation = self.input_shape(), self.order(), self.setting("dilation")
        if self.input_rank(1) != 3 or dilation < 1:
            raise self.declined("is not valid")
        taps = self.input_shape(1)[2]
        history = (taps - 1) * dilation if isinstance(taps, int) and taps else new_size()
        state = shape[0], shape[order[1]], history
        return [shape, tuple(state[axis] for axis in order)]

    def lower(self, b: Emitter) -> list[Register]:
        self.shapes()
        if self.setting("activation") not in ("none", "silu", "swish"):
            raise self.declined("is not valid")
        operation = layers.CausalConv(
            self.setting("dilation"), self.setting("activation") != "none"
        )
        operands = self.registers(b)
        if not self.setting("channels_last"):
            return b.add_instruction(operation, *operands).results
        for index in (0, _STATE):
            if self.optional(index):
                operands[index] = b.transpose(b[self.input(index)], self.order())
        results = b.add_instruction(operation, *operands).results
        for result, shape in zip(results, self.shapes(), strict=True):
            b.declare(result, tuple(shape[axis] for axis in self.order()))
        return [b.transpose(result, self.order()) for result in results]
