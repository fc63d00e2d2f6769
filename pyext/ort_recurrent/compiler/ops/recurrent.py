"""Records of LSTM, GRU and RNN, and of our own sequence and cell ops."""

from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT, INPUTS
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import Op, describes
from ort_recurrent.compiler.program.registers import Register

_DATA = ("X", "H0", "C0")


@describes(*GATE_COUNT)
class Recurrent(Op):
    """A standard recurrent op. A pass turns it into one of ours before anything is compiled."""

    keeps_type = True

    def shapes(self) -> list[Shape]:
        outputs = RecurrentNode.read(self.node).output_facts(self.facts)
        return [fact.shape for fact in outputs if fact.shape is not None]

    def must_fail(self) -> bool:
        return self.input_rank() != len(layouts.axes_of(RecurrentNode.read(self.node).layout("x")))


@describes(*(f"{DOMAIN}.{kind}{form}" for kind in GATE_COUNT for form in ("Cell", "Sequence")))
class OwnRecurrent(Recurrent):
    limits = "constant weights; no lengths, mask or `reverse_y`"

    def lower(self, b: Emitter) -> list[Register]:
        own = RecurrentNode.read(self.node)
        if own.inputs.keys() & {"lengths", "mask"} or own.attributes.get("reverse_y"):
            raise self.declined("has lengths, a mask or a reversed output")
        registers: dict[str, Register] = {}
        for name in own.inputs:
            if name in _DATA and (value := own.value(name)) is not None:
                registers[name] = b[value]
            elif (weights := own.array(self.facts, name)) is not None:
                registers[name] = b.constant(weights)
            else:
                raise self.declined("has run-time weights")
        return b.recurrent(own.op, map(registers.get, INPUTS[own.op]), own.attributes)
