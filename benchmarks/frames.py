"""A per-frame model's clip, and calls that each run its next frame."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ort_recurrent
from ort_recurrent.runtime.streams.first_state import first_state
from ort_recurrent.runtime.streams.model import StreamModel
from runtimes import Call, Feeds, Runner


@dataclass
class Clip:
    frames: list[Feeds]  # all inputs but the state
    zero_state: Feeds
    outputs: list[str]
    state_positions: dict[str, int]  # for each state input, which output feeds it

    def by_hand(self, run: Runner) -> Call:
        """Return a call that carries the state as a user would, and returns every output."""
        frames, state = itertools.cycle(self.frames), dict(self.zero_state)
        positions = list(self.state_positions.items())

        def call() -> list[np.ndarray]:
            results = run(next(frames) | state)
            for name, position in positions:
                state[name] = results[position]
            return results

        return call

    @property
    def pairs(self) -> dict[str, str]:
        return {self.outputs[position]: name for name, position in self.state_positions.items()}

    def stream(self, session: ort.InferenceSession) -> ort_recurrent.Stream:
        return ort_recurrent.Stream(session, self.pairs, initial=self.zero_state)

    def streamed(self, session: ort.InferenceSession) -> Call:
        """Return a call of `Stream.step`, which gives the outputs that are not state, by name."""
        step, frames = self.stream(session).step, itertools.cycle(self.frames)
        return lambda: step(next(frames))

    def in_order(self, stepped: Feeds) -> list[np.ndarray | None]:
        """Return a step's outputs as a session would, with None for the state."""
        state = self.state_positions.values()
        return [None if i in state else stepped[name] for i, name in enumerate(self.outputs)]


def load_clip(folder: Path, feeds: Feeds, stock: ort.InferenceSession) -> Clip | None:
    """The state is each input, other than a scalar, that stream.npz has no frames for."""
    if not (folder / "stream.npz").exists():
        return None
    arrays = dict(np.load(folder / "stream.npz"))
    scalars = {name: value for name, value in feeds.items() if value.ndim == 0}
    frames = [
        scalars | dict(zip(arrays, frame, strict=True))
        for frame in zip(*arrays.values(), strict=True)
    ]
    state = {name: np.zeros_like(value) for name, value in feeds.items() if name not in frames[0]}
    pairs = first_state(StreamModel(stock), state, frames[0], state, {}).pairs
    outputs = [output.name for output in stock.get_outputs()]
    return Clip(frames, state, outputs, {name: outputs.index(pairs[name]) for name in state})
