"""The cost of a frame in `StreamPool` and in `Stream.run`, beside stock ORT a frame at a time."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import ort_recurrent
import runtimes
from frames import Clip, load_clip
from from_tests import pool_models
from report import Figures, Table, headline, micros, section, summary
from runtimes import Call, Feeds
from settings import Settings

TOLERANCE = 2e-3
CALLERS, MANY_CALLERS, FRAMES = 64, 256, 200
STOCK_BATCHES = (16, 64, 256)


def rows_of(clip: Clip, count: int) -> Feeds:
    """Return ``count`` frames along a first axis. Scalars are the same for all."""
    frames = list(itertools.islice(itertools.cycle(clip.frames), count))
    return {
        name: np.stack([frame[name] for frame in frames]) if value.ndim else value
        for name, value in frames[0].items()
    }


def checked(call: Call, clip: Clip, expected: list[list[np.ndarray]]) -> Call:
    """``expected`` is stock's outputs for each row of the first call."""
    outputs = call()
    for row, wanted in enumerate(expected):
        actual = clip.in_order({name: rows[row] for name, rows in outputs.items()})
        if not runtimes.agree(actual, wanted, TOLERANCE):
            raise AssertionError(f"row {row} of {len(expected)} is not stock ORT's")
    return call


def pool_call(
    ours: ort.InferenceSession, stock: ort.InferenceSession, clip: Clip, count: int
) -> Call:
    pool = ort_recurrent.StreamPool(ours, clip.pairs, initial=clip.zero_state)
    call = partial(pool.step, [pool.open() for _ in range(count)], rows_of(clip, count))
    expected = [stock.run(None, frame | clip.zero_state) for frame in clip.frames[:count]]
    return checked(call, clip, expected)


def clip_call(
    ours: ort.InferenceSession, stock: ort.InferenceSession, clip: Clip, count: int
) -> Call:
    by_hand = clip.by_hand(runtimes.running(stock))
    call = partial(clip.stream(ours).run, rows_of(clip, count))
    return checked(call, clip, [by_hand() for _ in range(count)])


def stock_batches(stock: ort.InferenceSession, clip: Clip) -> dict[int, Call]:
    """Return a call for each batch size that the model takes on its first free axis."""
    declared = {port.name: port.shape for port in stock.get_inputs()}
    calls = {}
    for batch in STOCK_BATCHES:
        feeds = clip.frames[0] | clip.zero_state
        for name, shape in declared.items():
            free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
            feeds[name] = feeds[name].repeat(batch, free[0]) if free else feeds[name]
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        try:
            first, *_ = stock.run(None, feeds, quiet)
        except runtimes.ORT_ERRORS:
            continue
        if len(first) == batch:
            calls[batch] = partial(stock.run, None, feeds)
    return calls


def measure(folder: Path, settings: Settings) -> dict[str, float]:
    """Return the seconds for a frame, each way."""
    model, feeds = runtimes.load_case(folder)
    stock, ours = runtimes.stock_session(model, 1), runtimes.our_session(model, 1)
    clip = load_clip(folder, feeds, stock)
    ways = {
        "ORT": (1, clip.by_hand(runtimes.running(stock))),
        "step": (1, clip.streamed(ours)),
        "pool of 1": (1, pool_call(ours, stock, clip, 1)),
        "run of 1": (1, clip_call(ours, stock, clip, 1)),
        "pool": (CALLERS, pool_call(ours, stock, clip, CALLERS)),
        "run": (FRAMES, clip_call(ours, stock, clip, FRAMES)),
    }
    ways |= {f"batch {n}": (n, call) for n, call in stock_batches(stock, clip).items()}
    calls = {name: call for name, (_, call) in ways.items()}
    times = runtimes.medians(calls, 1, 0.2 * settings.effort)
    times = {name: seconds / ways[name][0] for name, seconds in times.items()}
    if 2 in settings.threads:
        sessions = {"one thread": ours, "two threads": runtimes.our_session(model, 2)}
        calls = {
            name: pool_call(each, stock, clip, MANY_CALLERS) for name, each in sessions.items()
        }
        times |= runtimes.medians(calls, 2, 0.3 * settings.effort)
    return times


def generated_steps() -> dict[str, tuple[onnx.ModelProto, tuple[int, ...]]]:
    """Return steps that are not one program, or need care to be, with the shape of x and h."""
    around, picture = pool_models.around, pool_models.image_cell
    return {
        "many weights, free batch": (around("v = Relu(u)", "N", 1536), (1, 1536)),
        "many weights, batch of 1": (around("v = Relu(u)", 1, 1536), (1, 1536)),
        "small pictures": (picture(side=4), (1, 32, 4, 4)),
        "large pictures": (picture(side=32), (1, 32, 32, 32)),
        "a sampler, batch of 1": (pool_models.sampling(1, 128), (1, 128)),
        "a node that mixes its batch": (around("v = Hardmax <axis = 0> (u)", "N", 128), (1, 128)),
        "arithmetic on a sample rate": (pool_models.with_rate(128), (1, 128)),
    }


def against_calls_by_hand(settings: Settings) -> Table:
    table = Table(
        "Steps that are not all ours: microseconds for a frame on one thread, and the speed over "
        "calls of the same session by hand",
        *("step", "by hand", "`Stream.step`", "pool of 1", f"pool of {CALLERS}"),
        f"`run` of {CALLERS}",
    )
    for name, (model, shape) in generated_steps().items():
        session = runtimes.our_session(model, 1)
        frame = {"x": np.ones(shape, np.float32)}
        frame |= {"sr": np.array(16000)} if len(model.graph.input) > 2 else {}
        clip = Clip([frame], {"h": np.zeros(shape, np.float32)}, ["y", "h_out"], {"h": 1})
        pool = ort_recurrent.StreamPool(session, clip.pairs, initial=clip.zero_state)
        callers, rows = [pool.open() for _ in range(CALLERS)], rows_of(clip, CALLERS)
        ways = {
            "by hand": (1, clip.by_hand(runtimes.running(session))),
            "step": (1, clip.streamed(session)),
            "pool of 1": (1, partial(pool.step, callers[:1], rows_of(clip, 1))),
            "pool": (CALLERS, partial(pool.step, callers, rows)),
            "run": (CALLERS, partial(clip.stream(session).run, rows)),
        }
        calls = {way: call for way, (_, call) in ways.items()}
        times = runtimes.medians(calls, 1, 0.2 * settings.effort)
        by_hand, *others = (times[way] / count for way, (count, _) in ways.items())
        table.add(name, micros(by_hand), *(f"{micros(t)} ({by_hand / t:.2f})" for t in others))
    return table


def run(settings: Settings) -> Figures:
    folders = [each for each in settings.folders("models/*") if (each / "stream.npz").exists()]
    results = {folder.name: measure(folder, settings) for folder in folders}
    if not results:
        return {}
    table = Table(
        "Microseconds for a frame on one thread, and the speed over stock a frame at a time",
        *("model", "ORT", "ORT's best batch", "`Stream.step`", "pool of 1", "`run` of 1"),
        *(
            f"pool of {CALLERS}",
            f"`run` of {FRAMES}",
            f"two threads over one, pool of {MANY_CALLERS}",
        ),
    )
    for name, times in results.items():
        batched = [seconds for way, seconds in times.items() if way.startswith("batch")]
        table.add(
            name,
            micros(times["ORT"]),
            micros(min(batched)) if batched else "",
            *(micros(times[way]) for way in ("step", "pool of 1", "run of 1")),
            *(f"{micros(times[way])} ({times['ORT'] / times[way]:.1f})" for way in ("pool", "run")),
            f"{times['one thread'] / times['two threads']:.2f}" if "one thread" in times else "",
        )
    pool, clip = ([t["ORT"] / t[way] for t in results.values()] for way in ("pool", "run"))
    table.note(f"The pool over stock: {summary(pool)}. `run` over stock: {summary(clip)}.")
    tables = [table, against_calls_by_hand(settings)]
    return {"many": section("many", tables), "headline-many": headline(pool, clip)}
