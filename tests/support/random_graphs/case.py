"""What a generator returns."""

from dataclasses import dataclass, field

import onnx

STEPPED = ("rewrite", "over_frames", "over_streams")


@dataclass
class Case:
    """A model, what to feed it, and the name of the transform to put it through.

    A clip is a list of feeds of the same shapes, which run one after another from ``initial``.
    The next value of a state is the output that has its name and "_out".
    """

    model: onnx.ModelProto
    transform: str
    clips: list
    initial: dict = field(default_factory=dict)
    shared: tuple = ()  # the inputs that are the same throughout a clip
    time_axes: dict = field(default_factory=dict)  # of inputs and outputs, for `make_streamable`
    tolerance: float = 1e-4

    @property
    def state(self):
        return {f"{name}_out": name for name in self.initial}
