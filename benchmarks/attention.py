"""Steps that attend to a long cache, and ONNX's LinearAttention and CausalConvWithState."""

import itertools
from collections.abc import Callable, Iterator
from statistics import geometric_mean

import numpy as np
import onnx
from onnx import helper

import generated
import runtimes
from frames import Clip
from networks.builder import Builder, Value
from networks.layers import END, attend, dense, feed_forward, layer_norm, split_heads
from ort_recurrent import Stream
from report import Figures, Table, micros, on_threads, section
from settings import Settings

TOLERANCE = 1e-4
BLOCKS, HEAD_SIZE, LENGTH = 4, 64, 1000
WIDTHS = 256, 512
HEADS, CHANNELS, TOKENS = 16, 6144, (1, 256)

# Adds a cache's input and output, and returns the entries to attend to. It is given the new ones.
Remember = Callable[[Builder, str, Value], Value]


def _axes(new: Value, length: int | str) -> list[int | str]:
    return [1, new.width // HEAD_SIZE, length, HEAD_SIZE]


def grows(g: Builder, name: str, new: Value) -> Value:
    joined = g.Concat(g.input(name, _axes(new, "past")), new, axis=2)
    return g.output(f"{name}_out", joined, _axes(new, "present"))


def slides(g: Builder, name: str, new: Value) -> Value:
    joined = g.Concat(g.input(name, _axes(new, "past")), new, axis=2)
    g.output(f"{name}_out", g.Slice(joined, [-LENGTH // 2], [END], [2]), _axes(new, "present"))
    return joined


def is_written(g: Builder, name: str, new: Value) -> Value:
    heads = new.width // HEAD_SIZE
    rows = np.array([[0, head] for head in range(heads)])
    places = g.Concat(rows, g.Expand("position", [heads, 1]), axis=1)
    buffer = g.ScatterND(g.input(name, _axes(new, LENGTH)), places, g.Reshape(new, [heads, -1]))
    buffer = g.output(f"{name}_out", buffer, _axes(new, LENGTH))
    return g.Slice(buffer, [0], g.Add("position", 1), [2])


CACHES: dict[str, tuple[Remember, int]] = {
    "is written at a position": (is_written, 1),
    "grows by 1": (grows, 1),
    "grows by 8": (grows, 8),
    "slides by 1": (slides, 1),
    "slides by 8": (slides, 8),
}


def transformer(remember: Remember, width: int, chunk: int) -> tuple[onnx.ModelProto, Clip]:
    """Return a step of a transformer, and a clip of LENGTH frames."""
    g = Builder(0)
    g.opset, g.spells_out = 17, False
    x, heads = g.input("x", [1, chunk, width], width), width // HEAD_SIZE
    for block in range(BLOCKS):
        normal = layer_norm(g, x)
        query, key, value = (split_heads(g, dense(g, normal, width), heads) for _ in range(3))
        caches = remember(g, f"keys{block}", key), remember(g, f"values{block}", value)
        x = feed_forward(g, g.Add(x, attend(g, query, *caches, heads)), 2, "Swish")
    g.output("y", x, [1, chunk, width])
    state = {
        each.name: np.zeros([0 if size == "past" else size for size in each.axes], np.float32)
        for each in g.inputs[1:]
    }
    frames = [{"x": frame} for frame in generated.normal(LENGTH // chunk, 1, chunk, width)]
    if remember is is_written:
        g.input("position", [1], ids_below=LENGTH)
        frames = [frame | {"position": np.array([i])} for i, frame in enumerate(frames)]
    model = g.model()
    outputs = [each.name for each in model.graph.output]
    return model, Clip(frames, state, outputs, {n: outputs.index(f"{n}_out") for n in state})


def cache_table(settings: Settings, threads: int) -> Table:
    title = f"Microseconds a step, over a clip of {LENGTH} frames, {on_threads(threads)}"
    columns = "ORT", "ours", "in `Stream`", "speed-up", "in `Stream`"
    table = Table(title, "the cache", "width", *columns)
    for name, width in itertools.product(filter(settings.wants, CACHES), WIDTHS):
        remember, chunk = CACHES[name]
        model, clip = transformer(remember, width, chunk)
        ours = runtimes.our_session(model, threads)
        calls = {
            "ORT": _by_hand(clip, runtimes.running(runtimes.stock_session(model, threads))),
            "ours": _by_hand(clip, runtimes.running(ours)),
            "Stream": _streamed(clip, clip.stream(ours)),
        }
        runtimes.check_agreement(calls, TOLERANCE)
        took = runtimes.medians(calls, threads, 0.01, rounds=max(1, round(3 * settings.effort)))
        steps = (micros(each / len(clip.frames)) for each in took.values())
        table.add(
            name, width, *steps, *(f"{took['ORT'] / took[k]:.2f}" for k in ("ours", "Stream"))
        )
    return table


def _by_hand(clip: Clip, run: runtimes.Runner) -> runtimes.Call:
    def whole_clip() -> list[np.ndarray]:
        step, at = clip.by_hand(run), clip.outputs.index("y")
        return [step()[at] for _ in clip.frames]

    return whole_clip


def _streamed(clip: Clip, stream: Stream) -> runtimes.Call:
    def whole_clip() -> list[np.ndarray]:
        stream.reset()
        return [stream.step(frame)["y"] for frame in clip.frames]

    return whole_clip


def _one_node(op: str, domain: str, feeds: runtimes.Feeds, **parts: object) -> onnx.ModelProto:
    constants = parts.pop("constants", {})
    inputs = parts.pop("inputs", " ".join(feeds))
    node = generated.node(op, inputs, "y present", domain=domain, **parts)
    shapes = {name: value.shape for name, value in feeds.items()}
    graph = generated.graph([node], shapes, node.output, constants)
    opsets = [
        helper.make_opsetid("", 21 if domain else 27),
        helper.make_opsetid("com.microsoft", 1),
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _op_cases(domain: str, tokens: int) -> Iterator[tuple[str, onnx.ModelProto, runtimes.Feeds]]:
    size = 128
    query, key, value = generated.normal(3, 1, tokens, HEADS * size, scale=size**-0.5)
    decay, beta = np.abs(generated.normal(2, 1, tokens, HEADS, scale=0.3))
    feeds = {"query": query, "key": key, "value": value}
    feeds |= {"past": generated.normal(1, HEADS, size, size), "decay": -decay, "beta": beta}
    heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
    yield "LinearAttention", _one_node("LinearAttention", domain, feeds, **heads), feeds

    feeds = {"x": generated.normal(1, CHANNELS, tokens), "past": generated.normal(1, CHANNELS, 3)}
    constants = {"taps": generated.normal(CHANNELS, 1, 4), "bias": generated.normal(CHANNELS)}
    parts = {"inputs": "x taps bias past", "constants": constants, "activation": "silu"}
    yield "CausalConvWithState", _one_node("CausalConvWithState", domain, feeds, **parts), feeds


def op_table(settings: Settings, threads: int) -> Table:
    columns = "ORT", "ours", "`enable` alone", "speed-up"
    table = Table(f"Microseconds {on_threads(threads)}", "op", "domain", "tokens", *columns)
    ratios = []
    for domain, tokens in itertools.product(("com.microsoft", ""), TOKENS):
        for op, model, feeds in _op_cases(domain, tokens):
            if not settings.wants(op):
                continue
            ways = {"ORT": runtimes.stock, "ours": runtimes.rewritten, "enable": runtimes.enabled}
            calls = {name: way(model, feeds, threads) for name, way in ways.items()}
            took = runtimes.race(calls, threads, 0.25 * settings.effort, TOLERANCE)
            ratios.append(runtimes.over_stock(took))
            times = map(micros, took.values())
            table.add(op, domain or "opset 27", tokens, *times, f"{ratios[-1]:.1f}")
    if ratios:
        table.note(f"The geometric mean is {geometric_mean(ratios):.1f}.")
    return table


def run(settings: Settings) -> Figures:
    tables = [make(settings, n) for n in settings.threads for make in (cache_table, op_table)]
    return {"attention": section("attention", tables)}
