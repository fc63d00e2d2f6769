"""Records of softmax and the normalisation layers."""

import numpy as np

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import reduced_shape, with_size
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.ops.axes import AxisUse, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import SameShape, Trait, Types, describes, named_type
from ort_recurrent.compiler.program.instructions import layers
from ort_recurrent.compiler.program.registers import FLOAT, Register


class Normalization(SameShape):
    keeps_type = True
    to_stream = "Normalise each frame on its own, or by running sums, as CumSum gives"

    def normalized(self) -> range:
        """Return the axes that each result takes its statistics from."""
        raise NotImplementedError

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank(), self.normalized())

    def epsilon(self) -> float:
        if self.attribute("stash_type", FLOAT) != FLOAT:
            raise self.declined("keeps its statistics in another type")
        return float(self.attribute("epsilon", 1e-5))


@describes("Hardmax")
class Distribution(Normalization):
    def normalized(self) -> range:
        if self.facts.opset < 13:
            return range(self.axis(1), self.input_rank())
        return range(self.axis(-1), self.axis(-1) + 1)


@describes("LogSoftmax", "Softmax")
class Softmax(Distribution):
    folds = True

    def cannot_fail(self) -> bool:
        return bool(self.normalized())

    def lower(self, b: Emitter) -> Register:
        kind = layers.Softmax if self.name == "Softmax" else layers.LogSoftmax
        return b.apply(kind(tuple(self.normalized())), self.floats(b))


@describes("LpNormalization")
class LpNormalization(Normalization):
    def normalized(self) -> range:
        return range(self.axis(-1), self.axis(-1) + 1)

    def lower(self, b: Emitter) -> Register:
        x, axes, power = self.floats(b), self.normalized(), self.attribute("p", 2)
        if power == 1:
            norm = b.reduce("ReduceSum", b.elementwise("Abs", x), axes)
        elif power == 2:
            norm = b.elementwise("Sqrt", b.reduce("ReduceSumSquare", x, axes))
        else:
            raise self.declined("is not valid")
        is_zero = b.elementwise("Equal", norm, 0.0)
        return b.elementwise("Where", is_zero, 0.0, b.elementwise("Div", x, norm))


class OverLastAxes(Normalization):
    def normalized(self) -> range:
        return range(self.axis(-1), self.input_rank())

    def types(self) -> Types:
        statistics = named_type(self.attribute("stash_type", FLOAT))
        return [self.fact(1).dtype, statistics, statistics]

    def shapes(self) -> list[Shape]:
        statistics = reduced_shape(self.shape(), self.normalized(), keepdims=True)
        return [self.shape(), statistics, statistics]

    def parameter(self, b: Emitter, index: int) -> Register:
        """Return the scale or the bias, or decline if ORT might not broadcast it as we would."""
        x, shape, count = self.input_shape(), self.input_shape(index), len(self.normalized())
        is_aligned = shape[-count:] == x[-count:] or set(shape[:-count]) <= {1}
        clashes = any(
            isinstance(own, int) and isinstance(size, int) and own not in (1, size)
            for own, size in zip(reversed(shape), reversed(x), strict=False)
        )
        if len(shape) > len(x) or clashes or not is_aligned:
            raise self.declined("has a scale or a bias of another shape than its input")
        return self.floats(b, index)

    def data(self, b: Emitter) -> Register:
        """Return the input, reshaped so that a free axis that does not fit the parameters fails."""
        x, shape = self.floats(b), list(self.input_shape())
        for index in range(1, len(self.inputs)):
            sizes = self.input_shape(index)[-len(shape) :]
            for axis, own in enumerate(sizes, -len(sizes)):
                if isinstance(own, int) and own != 1 and not isinstance(shape[axis], int):
                    shape[axis] = own
        return x if tuple(shape) == self.input_shape() else b.reshape(x, b.sizes(shape, x))

    def root_mean_square(self, b: Emitter, x: Register) -> Register:
        mean = b.reduce("ReduceMean", b.elementwise("Mul", x, x), self.normalized())
        return b.elementwise("Sqrt", b.affine(mean, 1, self.epsilon()))


@describes("LayerNormalization", traits=Trait.NORMALIZES)
class LayerNormalization(OverLastAxes):
    def lower(self, b: Emitter) -> list[Register]:
        x, axes = self.data(b), self.normalized()
        parameters = [self.parameter(b, index) for index in range(1, len(self.inputs))]
        y = b.layer_norm(x, axes, self.epsilon(), *parameters)
        if len(self.node.outputs) == 1:
            return [y]
        mean = b.reduce("ReduceMean", x, axes)
        deviation = self.root_mean_square(b, b.elementwise("Sub", x, mean))
        return [y, mean, b.elementwise("Reciprocal", deviation)]


@describes("RMSNormalization", "SimplifiedLayerNormalization")
class RMSNormalization(OverLastAxes):
    def lower(self, b: Emitter) -> Register:
        if len(self.inputs) > 2:
            raise self.declined("is not valid: it has a bias")
        x = self.data(b)
        scaled = b.elementwise("Div", x, self.root_mean_square(b, x))
        return b.elementwise("Mul", scaled, self.parameter(b, 1))


class PerChannel(Normalization):
    """A normalisation of an input [N, C, ...], whose parameters are vectors."""

    def normalized(self) -> range:
        return range(1, self.input_rank())

    def parameter_count(self) -> int:
        shapes = {self.input_shape(index) for index in range(1, len(self.inputs))}
        count = self.fact(1).size
        if count is None or shapes != {(count,)} or self.input_rank() < 2:
            raise self.declined("has parameters that are not lists of one fixed length")
        return count

    def with_channels(self, b: Emitter, count: int) -> Register:
        """Return the input, reshaped so that another number of channels is an error."""
        x, shape = self.floats(b), self.input_shape()
        if isinstance(shape[1], int) and shape[1] != count:
            raise self.declined("is not valid: its parameters do not fit its channels")
        return x if shape[1] == count else b.reshape(x, b.sizes(with_size(shape, 1, count), x))

    def parameters(self, b: Emitter, *sizes: int) -> list[Register]:
        """Return the scale and the bias, with these sizes in the place of the channels."""
        shape = [*sizes, *[1] * (self.input_rank() - 2)]
        return [b.reshape(self.floats(b, index), shape) for index in (1, 2)]


@describes("InstanceNormalization", traits=Trait.NORMALIZES)
class InstanceNormalization(PerChannel):
    def lower(self, b: Emitter) -> Register:
        count, axes = self.parameter_count(), range(2, self.input_rank())
        if not axes:
            raise self.declined("is not valid")
        x = self.with_channels(b, count)
        return b.layer_norm(x, axes, self.epsilon(), *self.parameters(b, count))


@describes("GroupNormalization", traits=Trait.NORMALIZES)
class GroupNormalization(PerChannel):
    limits = "a fixed number of channels"

    def lower(self, b: Emitter) -> Register:
        count, shape = self.parameter_count(), self.input_shape()
        groups, channels = self.attribute("num_groups"), shape[1]
        if not isinstance(channels, int) or groups < 1 or channels % groups:
            raise self.declined("has channels that are not known to make its groups")
        each = 1 if self.facts.opset < 21 else channels // groups  # parameters in a group
        if count != groups * each:
            raise self.declined("is not valid: its parameters do not fit its channels")
        grouped: tuple[Int, ...] = with_size(shape, 1, groups, channels // groups)
        x, axes = b.reshape_to(self.floats(b), grouped), range(2, len(grouped))
        y = b.layer_norm(x, axes, self.epsilon(), *self.parameters(b, groups, each))
        return b.reshape_to(y, shape)


@describes("BatchNormalization")
class BatchNormalization(PerChannel):
    keeps_type = False
    limits = "constant statistics, not in training"

    def is_training(self) -> bool:
        return bool(self.attribute("training_mode")) or len(self.node.outputs) > 1

    def normalized(self) -> range:
        is_per_channel = self.attribute("spatial", 1) and not self.is_training()
        return range(1, 2) if is_per_channel else range(self.input_rank())

    def lower(self, b: Emitter) -> Register:
        count, given = self.parameter_count(), map(self.facts.constant, self.inputs[1:])
        arrays = [array.astype(np.float32) for array in given if array is not None]
        if len(arrays) < 4 or self.normalized() != range(1, 2):
            raise self.declined("does not have constant statistics for each channel")
        scale, bias, mean, variance = arrays
        shape = (count, *[1] * (self.input_rank() - 2))
        # Rounded as in ORT, so that an input that equals the mean cancels it.
        with np.errstate(all="ignore"):
            times = 1 / np.sqrt(variance + np.float32(self.epsilon())) * scale
            plus = bias - mean * times
        scaled = b.elementwise("Mul", self.with_channels(b, count), times.reshape(shape))
        return b.elementwise("Add", scaled, plus.reshape(shape))


@describes("LRN", "MeanVarianceNormalization")
class OtherLayer(SameShape):
    """A layer of which only the shape is known."""
