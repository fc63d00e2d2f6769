"""Every model and case against stock ORT, at its own size and at ten times each free size."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx

import generated
import runtimes
from ort_recurrent.base.draws import model_draws
from ort_recurrent.base.interrupts import reraise_interrupt
from report import Figures, Table, WrongAnswers, on_threads, section, summary
from runtimes import Feeds
from settings import Settings

FACTOR = 10
NOISE = 0.05
GENERATED = {"generated-crnn": generated.crnn, "generated-word-model": generated.word_model}


def cases(settings: Settings) -> Iterator[tuple[str, onnx.ModelProto, Feeds, Feeds]]:
    """Yield each name, model and inputs, and the right outputs if they are recorded."""
    for name, make in GENERATED.items():
        if settings.wants(name):
            yield name, *make(), {}
    for folder in settings.folders("**"):
        model, feeds = runtimes.load_case(folder)
        # Neither has a time to compare, and stock ORT aborts the process on some empty inputs.
        if (folder / "error.txt").exists() or any(array.size == 0 for array in feeds.values()):
            continue
        recorded = folder / "outputs.npz"
        yield folder.name, model, feeds, dict(np.load(recorded)) if recorded.exists() else {}


def sizes(model: onnx.ModelProto, feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
    """Yield the inputs, and then larger ones. The model may refuse some of those."""
    yield "its own", feeds
    # Axes that must grow together have one name or, if the exporter made names up, one size.
    by_name, by_size = defaultdict(list), defaultdict(list)
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim if value.name in feeds else []):
            if dim.dim_value <= 0 and axis < feeds[value.name].ndim:
                by_size[feeds[value.name].shape[axis]].append((value.name, axis))
                if dim.dim_param:
                    by_name[dim.dim_param].append((value.name, axis))
    for axes in dict.fromkeys(map(tuple, [*by_name.values(), *by_size.values()])):
        name, axis = axes[0]
        yield f"axis {axis} of `{name}` times {FACTOR}", enlarged(feeds, axes)


def enlarged(feeds: Feeds, axes: tuple[tuple[str, int], ...]) -> Feeds:
    larger = dict(feeds)
    for name, axis in axes:
        size = feeds[name].shape[axis]
        larger[name] = np.concatenate([larger[name]] * FACTOR, axis)
    for name, array in feeds.items():
        holds_lengths = array.dtype.kind == "i" and array.ndim == 1 and array.max() == size
        if holds_lengths and name not in dict(axes):
            larger[name] = array * FACTOR
    return larger


def speedups(
    model: onnx.ModelProto, feeds: Feeds, recorded: Feeds, threads: int, effort: float
) -> dict[str, float | None]:
    """Return the speed-up at each size that stock ORT runs, or None where the answers differ."""
    in_float16 = any(t.data_type == onnx.TensorProto.FLOAT16 for t in model.graph.initializer)
    in_float16 |= any(array.dtype == np.float16 for array in feeds.values())
    tolerance = 2e-2 if in_float16 else 2e-3
    try:
        stock = runtimes.stock_session(model, threads)
        results = stock.run(list(recorded), feeds)
    except runtimes.ORT_ERRORS:
        return {}
    if recorded and not runtimes.agree(results, list(recorded.values()), tolerance):
        return {}
    ours, found = runtimes.our_session(model, threads), {}
    draws = model_draws(memoryview(model.SerializeToString()))
    for size, inputs in sizes(model, feeds):
        try:
            stock.run(None, inputs)
        except runtimes.ORT_ERRORS:
            continue
        if draws:  # two sessions agree only after as many calls
            stock = runtimes.stock_session(model, threads)
            ours = runtimes.our_session(model, threads)
        calls = runtimes.calling(stock, inputs), runtimes.calling(ours, inputs)
        try:
            found[size] = runtimes.quick_speedup(*calls, threads, effort, tolerance)
        except (AssertionError, *runtimes.ORT_ERRORS) as error:
            reraise_interrupt(error)
            found[size] = None
    return found


def run(settings: Settings) -> Figures:
    title = f"The generated models, and all that is more than {NOISE:.0%} slower than stock ORT"
    table = Table(title, "model", "size", "threads", "speed-up")
    ratios, timed, left_out, wrong = defaultdict(list), set(), set(), set()
    for name, model, feeds, recorded in cases(settings):
        for threads in settings.threads:
            found = speedups(model, feeds, recorded, threads, settings.effort)
            (timed if found else left_out).add(name)
            for size, ratio in found.items():
                if ratio is None:
                    wrong.add(name)
                    table.add(name, size, threads, "other answers")
                    continue
                ratios[threads].append(ratio)
                if ratio < 1 - NOISE or name in GENERATED or settings.only:
                    table.add(name, size, threads, f"{ratio:.2f}")
    for threads, own in ratios.items():
        table.note(
            f"{len(timed)} models at {len(own)} sizes, {on_threads(threads)}: {summary(own)}."
        )
    if left_out:
        table.note(f"Stock ORT fails, or is wrong, on {len(left_out)} more.")
    figures = {"never_slower": section("never_slower", [table])}
    if wrong:
        raise WrongAnswers(f"our answers are not stock's on {', '.join(sorted(wrong))}", figures)
    return figures
