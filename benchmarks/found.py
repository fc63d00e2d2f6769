"""Models that are mostly picture convolutions, GridSample or a vocoder, and many lengths."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

import generated
import runtimes
from frames import Clip
from ort_recurrent.base.interrupts import reraise_interrupt
from report import Figures, Table, micros, on_threads, section
from runtimes import Call, Feeds, over_stock
from serving import serve
from settings import CannotRun, Settings
from starting import mebibytes

TOLERANCE = 2e-3
WIDTHS = 100, 320, 640, 1000
MATTING_FACTORS = 1, 4, 8
FRAMES = 4  # that are compared, and then repeated
REQUESTS, LONGEST_REQUEST = 800, 400
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
KOKORO_TOKENS = 50

Calls = dict[str, Call]
Rows = Iterator[tuple[str, Calls]]  # each size, with a call of each runtime


def _on_feeds(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Calls:
    ways = {"ORT": runtimes.stock, "ours": runtimes.rewritten}
    return {name: way(model, feeds, threads) for name, way in ways.items()}


def at_its_own_size(folder: Path, threads: int) -> Rows:
    yield "its own", _on_feeds(*runtimes.load_case(folder), threads)


def at_each_width(folder: Path, threads: int) -> Rows:
    model, feeds = runtimes.load_case(folder)
    ((name, image),) = feeds.items()
    for width in WIDTHS:
        line = image.take(range(width), axis=-1, mode="wrap")
        yield f"width {width}", _on_feeds(model, {name: line}, threads)


def with_state_carried(folder: Path, threads: int) -> Rows:
    model, feeds = runtimes.load_case(folder)
    pairs = json.loads((folder / "state.json").read_text())
    ((name, pictures),) = np.load(folder / "stream.npz").items()
    outputs = [each.name for each in model.graph.output]
    positions = {state: outputs.index(output) for output, state in pairs.items()}
    for factor in MATTING_FACTORS:
        larger = np.tile(pictures[:FRAMES], (factor, factor))
        frames = [{name: picture} for picture in larger]
        clip = Clip(frames, {state: feeds[state] for state in positions}, outputs, positions)
        ways = {"ORT": runtimes.stock_session, "ours": runtimes.our_session}
        calls = {k: clip.by_hand(runtimes.running(way(model, threads))) for k, way in ways.items()}
        yield "{} by {}".format(*larger.shape[-2:]), calls


SIZES_OF = {
    "paddleocr-rec": at_each_width,
    "text_line_any_width": at_each_width,
    "matting_convgru": with_state_carried,
    "flow_refinement_loop": at_its_own_size,
}


def _cases(settings: Settings, threads: int) -> Iterator[tuple[str, str, Calls]]:
    for name in filter(settings.wants, SIZES_OF):
        (folder,) = settings.folders(f"found/slow/{name}")
        for size, calls in SIZES_OF[name](folder, threads):
            yield name, size, calls
    if settings.wants(name := "generated-grid-samples"):
        yield name, "50 steps", _on_feeds(*generated.grid_samples(steps=50), threads)


def speed_table(settings: Settings, threads: int) -> Table:
    table = Table(f"Microseconds {on_threads(threads)}", "model", "size", "ORT", "ours", "speed-up")
    for name, size, calls in _cases(settings, threads):
        for _ in range(FRAMES):
            runtimes.check_agreement(calls, TOLERANCE)
        times = runtimes.medians(calls, threads, 0.25 * settings.effort)
        table.add(name, size, *map(micros, times.values()), f"{over_stock(times):.2f}")
    return table


def mixed_lengths(feeds: Feeds, count: int) -> list[Feeds]:
    """Return requests like these [1, length] inputs and their length, at random lengths."""
    return [
        {
            name: array.take(range(length), 1, mode="wrap")
            if array.ndim > 1
            else np.array([length])
            for name, array in feeds.items()
        }
        for length in np.random.default_rng(0).integers(5, LONGEST_REQUEST + 1, count)
    ]


def kokoro_path() -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*KOKORO))
    except (ImportError, OSError) as error:
        reraise_interrupt(error)
        raise CannotRun(f"Kokoro cannot be downloaded: {error}") from None


def kokoro_request() -> Feeds:
    phonemes = np.random.default_rng(0).integers(43, 69, KOKORO_TOKENS)  # the ids of a to z
    return {
        "input_ids": np.pad(phonemes, 1)[None],
        "style": generated.normal(1, 256, scale=0.1),
        "speed": np.ones(1, np.float32),
    }


def _served(model: Path, requests: Sequence[Feeds]) -> list[dict[str, float]]:
    """Return the figures of stock ORT, of our first start, and of our start from the cache."""
    with tempfile.TemporaryDirectory() as cache:
        return [serve(way, model, requests, 1, Path(cache)) for way in ("ORT", "ours", "ours")]


def process_table(settings: Settings) -> Table:
    columns = "figure", "ORT", "first start", "second start", "second start over ORT"
    table = Table("In a new process, on one thread", *columns)

    def add(figure: str, served: Sequence[dict[str, float]], key: str) -> None:
        values = [each[key] for each in served]
        cells = [f"{1000 * value:,.0f}" if key == "time" else mebibytes(value) for value in values]
        table.add(figure, *cells, f"{values[-1] / values[0]:.2f}")

    if settings.wants("tashkeel"):
        (folder,) = settings.folders("models/tashkeel")
        requests = mixed_lengths(runtimes.load_case(folder)[1], REQUESTS)
        served = _served(folder / "model.onnx", requests)
        add(f"tashkeel, MiB resident after {REQUESTS} requests", served, "held")
    if settings.wants("kokoro"):
        served = _served(kokoro_path(), [kokoro_request()] * max(1, round(4 * settings.effort)))
        add(f"kokoro, ms for {KOKORO_TOKENS} tokens", served, "time")
        add("kokoro, MiB at the peak", served, "peak")
    return table


def run(settings: Settings) -> Figures:
    tables = [speed_table(settings, threads) for threads in settings.threads]
    return {"found": section("found", [*tables, process_table(settings)])}
