"""`with_stft`: a per-frame model on spectra, as one that takes samples and gives samples."""

import contextlib
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from ort_recurrent.base import state_metadata, timing_metadata
from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.state_evidence import Evidence, Port
from ort_recurrent.base.state_metadata import StatePair, output_names, read_pairs, write_pairs
from ort_recurrent.base.timing_metadata import ModelTiming, OutputTiming, read_timing, write_timing
from ort_recurrent.compiler.editing.editor import Editor, Operand
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.geometry import INT32_MAX
from ort_recurrent.compiler.graph.model_files import ModelLike, load_model
from ort_recurrent.compiler.graph.nodes import Declined, all_graphs, describe, values_in
from ort_recurrent.compiler.graph.symbols import Expr
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.loops.read_evidence import read_evidence
from ort_recurrent.compiler.pipeline import evidence_in
from ort_recurrent.compiler.program.passes.fourier import Basis
from ort_recurrent.compiler.regions.frame_state import grows
from ort_recurrent.compiler.repetition.by_loop import repeat_by_loop
from ort_recurrent.compiler.repetition.by_ports import Repetition, named
from ort_recurrent.compiler.streaming.find_time import sizes_behind

SAMPLES, SAMPLES_OUT = "samples", "samples_out"
LONGEST_WINDOW = 8192
# Overlapping windows that add up to less than this share of their peak would amplify rounding.
_LEAST_OVERLAP = 1e-6


def with_stft(
    model: ModelLike,
    *,
    window: ArrayLike,
    hop: int,
    input: str | None = None,
    output: str | None = None,
) -> onnx.ModelProto:
    """Return a model that runs a per-frame model on spectra from `samples` to `samples_out`.

    The spectra have real and imaginary parts on their last axis. ``input`` and ``output`` name
    them, if that is not clear. ``window`` serves both transforms, which start from silence. A model
    that changes nothing gives its samples back, late by the window less a hop.
    """
    analysis = _checked_window(window, hop)
    original = load_model(model)
    try:
        editor = Editor(normalize(original))
        evidence = evidence_in(original) or read_evidence(editor)
        _wrap(editor, evidence, analysis, int(hop), input, output)
    except Declined as declined:
        raise ValueError(f"the model cannot be wrapped: {declined}") from None
    return ir.serde.serialize_model(editor.model)


def _checked_window(window: ArrayLike, hop: int) -> Array:
    values = np.asarray(window)
    is_real_vector = values.dtype.kind in "biuf" and values.ndim == 1
    if not (is_real_vector and 2 <= len(values) <= LONGEST_WINDOW and np.isfinite(values).all()):
        raise ValueError(f"window must be an array of 2 to {LONGEST_WINDOW} finite real numbers")
    if not isinstance(hop, int | np.integer) or not 1 <= hop <= len(values):
        raise ValueError(f"hop must be a whole number from 1 to the window's {len(values)}")
    return values.astype(np.float64)


def _synthesis_window(window: Array, hop: int) -> Array:
    """Return the window, divided by what the squares of all that overlap add up to."""
    phases = np.arange(len(window)) % hop
    sums = np.bincount(phases, window**2)
    if sums.min() <= _LEAST_OVERLAP * sums.max():
        raise ValueError(f"with a hop of {hop}, some samples fall where every window is about 0")
    return np.asarray(window / sums[phases])


def _wrap(
    editor: Editor,
    evidence: Evidence,
    window: Array,
    hop: int,
    input: str | None,
    output: str | None,
) -> None:
    graph, metadata = editor.model.graph, editor.model.metadata_props
    timing = read_timing(metadata)
    if not len(graph):
        raise Declined("it has no nodes")
    if timing and (timing.is_late or timing.stride > 1):
        raise Declined("it does not give one frame for each frame that it takes")
    for value in graph.outputs:  # a loop needs their types
        if value.type is None and (dtype := editor.facts(value).dtype) is not None:
            value.type = ir.TensorType(dtype)
    pairs = find_state(evidence, read_pairs(metadata))
    pairs = {n: pair for n, pair in pairs.items() if n != input and pair.output != output}
    bins, carried = len(window) // 2 + 1, output_names(pairs)
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    outputs = [value for value in graph.outputs if value.name not in carried.values()]
    noisy = _spectrum(
        [v for v in inputs if v.name not in pairs], input, "input", bins, evidence.inputs
    )
    clean = _spectrum(outputs, output, "output", bins, evidence.outputs)
    ports = {value.name for value in (*graph.inputs, *graph.outputs) if value not in (noisy, clean)}
    if not ports.isdisjoint((SAMPLES, SAMPLES_OUT)):
        raise Declined(f"it has an input or an output named {SAMPLES!r} or {SAMPLES_OUT!r} already")
    if not pairs:
        _check_hides_no_state(editor, noisy)
    growing = {pair.output for name, pair in pairs.items() if _may_grow(editor, name, pair)}

    transforms = _Transforms(editor, window, hop)
    transforms.surround(noisy, clean)
    graph.sort()
    results = dict(evidence.outputs) | transforms.outputs
    results |= dict.fromkeys(growing, Port(None, None))  # so a Loop, as a Scan's states cannot grow
    step = Repetition("hops", [transforms.samples], carried | transforms.carried)
    repeat_by_loop(editor.model, step, results)
    _take_samples_in_a_row(editor.model, transforms.samples, transforms.samples_out, hop)

    pairs |= {name: StatePair(following) for name, following in transforms.carried.items()}
    metadata[state_metadata.KEY] = write_pairs(pairs)
    in_hops = ModelTiming(hop, {SAMPLES: 0}, {SAMPLES_OUT: OutputTiming(0, 0)})
    metadata[timing_metadata.KEY] = write_timing(in_hops)


def _check_hides_no_state(editor: Editor, noisy: ir.Value) -> None:
    """Refuse a recurrence over the spectrum's frames, which would start again in every hop."""
    free = {size for size in editor.facts(noisy).shape or () if isinstance(size, Expr)}
    for node in editor.model.graph:
        with contextlib.suppress(Declined):
            ports = ports_of(editor, node)
            if ports and ports.steps is not None and free & sizes_behind(editor, [ports.steps]):
                raise ValueError(
                    f"the model cannot be wrapped: {describe(node)} steps through a whole "
                    "sequence of frames; give the model to make_streamable first"
                )


def _may_grow(editor: Editor, name: str, pair: StatePair) -> bool:
    """Return whether a state may be a cache that gains entries in every hop."""
    graph = editor.model.graph
    before = editor.facts(named(graph.inputs, name)).shape or ()
    after = editor.facts(named(graph.outputs, pair.output)).shape or ()
    if timing_metadata.KEY in editor.model.metadata_props:  # it is compiled, which hides that
        return any(isinstance(s, Expr) for axis, s in enumerate(before) if axis != pair.batch_axis)
    return len(before) == len(after) and grows(before, after)


def _spectrum(
    values: Iterable[ir.Value], name: str | None, kind: str, bins: int, ports: Mapping[str, Port]
) -> ir.Value:
    def fits(value: ir.Value) -> bool:
        shape, is_float = ports[value.name or ""].shape, value.dtype in (ir.DataType.FLOAT, None)
        if not is_float or not shape or shape[-1] not in (2, None):
            return kind == "output" and not shape and is_float
        sizes = [size for size in shape[:-1] if size not in (1, None)]
        return sizes == [bins] or (kind == "output" and not sizes and None in shape)

    candidates = [value for value in values if name in (None, value.name)]
    found = list(filter(fits, candidates))
    if len(found) > 1:
        raise Declined(f"{[v.name for v in found]} could each be its spectrum; pass {kind}=")
    if not found:
        shapes = {value.name: ports[value.name or ""].shape for value in candidates}
        raise Declined(
            f"no {kind}{f' named {name!r}' if name else ''} is one float32 frame of {bins} bins, "
            f"with 2 parts on its last axis; it has {shapes}"
        )
    return found[0]


class _Transforms:
    """Adds the two transforms of one hop, and their states."""

    def __init__(self, editor: Editor, window: Array, hop: int) -> None:
        self.editor, self.graph = editor, editor.model.graph
        self.window, self.hop, self.size = window, hop, len(window)
        self.bins = self.size // 2 + 1
        self.samples, self.samples_out = map(editor.fresh_name, ("hop", "hop_out"))
        self.carried: dict[str, str] = {}
        self.outputs: dict[str, Port] = {}
        self.basis = Basis(np.ones(self.size), self.bins, sine_sign=-1, is_interleaved=False)

    def _add(self, op: str, *inputs: Operand, **attributes: object) -> ir.Value:
        return self.editor.add(self.graph[0], op, *inputs, **attributes)

    def _reshaped(self, value: ir.Value, *shape: int) -> ir.Value:
        return self._add("Reshape", value, np.array(shape, np.int64))

    def _cut(self, value: ir.Value, start: int, end: int = INT32_MAX) -> ir.Value:
        return self._add("Slice", value, starts=[start], ends=[end], axes=[0])

    def _input(self, name: str, size: int) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([size]))
        self.graph.inputs.append(value)
        return value

    def _output(self, name: str, value: ir.Value, size: int) -> None:
        value.name, value.type = name, ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape([size])
        self.graph.outputs.append(value)
        self.outputs[name] = Port("float32", (size,))

    def _carry(self, state: ir.Value, following: ir.Value) -> None:
        name = self.carried[state.name or ""] = self.editor.fresh_name(f"{state.name}_out")
        self._output(name, following, self.size - self.hop)

    def surround(self, noisy: ir.Value, clean: ir.Value) -> None:
        """Compute ``noisy`` from a hop of samples, and a hop of samples from ``clean``."""
        overlap, fresh_name = self.size - self.hop, self.editor.fresh_name
        frame = self._input(self.samples, self.hop)
        if overlap:
            heard = self._input(fresh_name("earlier_samples"), overlap)
            frame = self._add("Concat", heard, frame, axis=0)
        parts = self._transformed(self._add("Mul", frame, self.window.astype(np.float32)))
        pairs = self._add("Transpose", parts, perm=[1, 0])
        shape = [size if isinstance(size, int) else 1 for size in noisy.shape or ()]
        spectrum = self._reshaped(pairs, *shape[:-1], 2)

        self.graph.outputs.remove(clean)
        signal = self._inverse(spectrum if clean is noisy else clean)
        noisy.replace_all_uses_with(spectrum)
        self.graph.inputs.remove(noisy)
        if overlap:
            owed = self._input(fresh_name("overlap"), overlap)
            silence = np.zeros(self.hop, np.float32)
            signal = self._add("Add", signal, self._add("Concat", owed, silence, axis=0))
        self._output(self.samples_out, self._cut(signal, 0, self.hop), self.hop)
        if overlap:
            self._carry(heard, self._cut(frame, self.hop))
            self._carry(owed, self._cut(signal, self.hop))

    def _transformed(self, frame: ir.Value) -> ir.Value:
        """Return the spectrum as [2, bins]. Products work at any opset, as a DFT node does not."""
        first, second = self.basis.stages()
        n2, n1, _ = first.shape
        samples = self._add("Transpose", self._reshaped(frame, n1, n2), perm=[1, 0])
        # One frame cannot repay a matrix for each j2. They differ by their first row, as a factor.
        sums = self._reshaped(self._add("MatMul", samples, first[0]), n2, 2, n1)
        inner = self._reshaped(self._rotated(sums, first[:, 0].reshape(n2, 2, n1)), 2 * n2, n1)
        padded = self._reshaped(self._add("MatMul", second, inner), 2, self.basis.padded_bins)
        return self._add("Slice", padded, starts=[0], ends=[self.bins], axes=[1])

    def _rotated(self, values: ir.Value, factors: Array) -> ir.Value:
        """Return the product of complex numbers, whose two parts lie along axis 1."""
        real, imaginary = np.split(factors, 2, axis=1)
        swapped = self._add("Gather", values, np.array([1, 0], np.int64), axis=1)
        straight = self._add("Mul", values, np.concatenate([real, real], axis=1))
        crossed = self._add("Mul", swapped, np.concatenate([-imaginary, imaginary], axis=1))
        return self._add("Add", straight, crossed)

    def _inverse(self, spectrum: ir.Value) -> ir.Value:
        """Return the windowed frame, by the Hartley transform, which is its own inverse."""
        both = self._add("Transpose", self._reshaped(spectrum, self.bins, 2), perm=[1, 0])
        hartley = self._real_less_imaginary(both)
        signal = self._real_less_imaginary(self._transformed(hartley))
        scales = _synthesis_window(self.window, self.hop) / self.size
        return self._add("Mul", signal, scales.astype(np.float32))

    def _real_less_imaginary(self, parts: ir.Value) -> ir.Value:
        """Return that for every bin, given the parts [2, bins] of the first half."""
        real, imaginary = (self._add("Gather", parts, np.array(i, np.int64)) for i in (0, 1))
        # The first bin and the middle one have no imaginary part.
        signs = (2 * np.arange(self.bins) % self.size != 0).astype(np.float32)
        lower = self._add("Sub", real, self._add("Mul", imaginary, signs))
        mirrored = np.arange(self.size - self.bins, 0, -1, dtype=np.int64)
        upper = self._add("Gather", self._add("Add", real, imaginary), mirrored)
        return self._add("Concat", lower, upper, axis=0)


def _take_samples_in_a_row(model: ir.Model, hops: str, hops_out: str, hop: int) -> None:
    """Replace the ports [hops, hop] by the first input and output, of one axis."""
    editor, graph = Editor(model), model.graph
    for value in (value for each in all_graphs(graph) for value in values_in(each)):
        if value.name in (SAMPLES, SAMPLES_OUT):
            value.name = editor.fresh_name(f"{value.name}/inner")
    given, result = named(graph.inputs, hops), named(graph.outputs, hops_out)
    samples = ir.Value(name=SAMPLES, type=given.type, shape=ir.Shape([SAMPLES]))
    graph.inputs[:] = [samples, *(value for value in graph.inputs if value is not given)]
    given.replace_all_uses_with(editor.add(graph[0], "Reshape", samples, np.array([-1, hop])))
    joined = editor.add(graph[0], "Reshape", result, np.array([-1]))
    joined.name, joined.type, joined.shape = SAMPLES_OUT, given.type, ir.Shape([SAMPLES])
    graph.outputs[:] = [joined, *(value for value in graph.outputs if value is not result)]
    editor.tidy()
