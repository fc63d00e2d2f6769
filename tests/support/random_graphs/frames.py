"""The stacks of cells and cached convolutions of `frame_models`."""

from frame_models import frame_at, frame_model, random_frames
from random_graphs.case import STEPPED, Case


def draw(dice):
    seed, count = dice.number(0, 2**31), dice.pick(1, 3, 10)
    model = frame_model(seed, stays_with_ort=dice.chance(0.2))
    del model.graph.output[1]  # "loudest" compares a value that is not exact
    frames = random_frames(model, count, seed)
    initial = {
        port.name: dice.normal(*(dim.dim_value for dim in port.type.tensor_type.shape.dim))
        for port in model.graph.input
        if port.name.startswith("cache")
    }
    clip = [frame_at(frames, index) for index in range(count)]
    return Case(model, dice.pick(*STEPPED), [clip], initial, dice.pick(("mode",), ("gain", "mode")))
