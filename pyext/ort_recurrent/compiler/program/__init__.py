"""The body of a TensorIterator as a typed program. docs/program-format.md says what one means.

A `Register` is one value, with a type and a symbolic shape. An `Instruction` applies an
`Operation`, such as `Slice(axis=1, start=0, end=4)`, to registers and defines new ones. A `Program`
is instructions in order, with the ports that tie registers to the node's inputs and outputs.

A `Builder` makes one, and works out each result's type and shape. This is a small RNN:

>>> import numpy as np
>>> import onnx_ir as ir
>>> from ort_recurrent.compiler.program.builder import Builder
>>> from ort_recurrent.compiler.program.encoding import encode
>>> from ort_recurrent.compiler.program.registers import FLOAT
>>> from ort_recurrent.compiler.program.passes import optimize
>>> from ort_recurrent.compiler.program.ports import BackEdge, ConcatenatedOutput, SlicedInput
>>> from ort_recurrent.compiler.program.printer import program_text
>>> b = Builder()
>>> x = b.input(ir.Value(name="xs"), FLOAT, (None, 4))  # the shape that one step sees
>>> h = b.input(ir.Value(name="h0"), FLOAT, (1, 4))
>>> new_h = b.elementwise("Tanh", b.elementwise("Add", x, b.linear(h, np.eye(4, dtype="f"))))
>>> b.program.sliced_inputs.append(SlicedInput(x, axis=0))
>>> b.program.back_edges.append(BackEdge(h, new_h))
>>> b.program.outputs.append(ConcatenatedOutput(new_h, axis=0))
>>> program = optimize(b.program)
>>> print(program_text(program))
r0: float32[n0, 4] = input 'xs', sliced along axis 0
r1: float32[1, 4] = input 'h0', then r5
r2: float32[4, 4] = constant
r3: float32[1, 4] = Linear(r1, r2)
r4: float32[n0, 4] = Add(r0, r3)
r5: float32[n0, 4] = Tanh(r4)
output 0: r5 of every step, along new axis 0
>>> inputs, attributes = encode(program)  # of the node; `decode` reads them back

Lowerings should emit the plain form. Sharing, folding and fusing are the work of `optimize`.
"""
