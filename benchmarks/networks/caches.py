"""Steps that attend to a cache of keys and values, which grows or is cut to a window."""

from networks.builder import Builder, Value
from networks.layers import (
    END,
    attend,
    classify,
    dense,
    embed,
    feed_forward,
    layer_norm,
    split,
    split_heads,
)
from networks.recurrences import draw_stack, with_state


def _remember(
    g: Builder, name: str, new: Value, axes: list[int | str], window: int | None
) -> Value:
    """Return a cache with ``new`` added on its last axis but one, and make that an output."""
    joined = g.Concat(g.input(f"past_{name}", axes), new, axis=len(axes) - 2).sized(new.width)
    length = axes[-2] if isinstance(axes[-2], int) else "present"
    kept = g.Slice(joined, [-window], [END], [len(axes) - 2]) if window else joined
    present = g.output(f"present_{name}", kept, [*axes[:-2], length, axes[-1]])
    return joined if window else present


def cached_step(g: Builder) -> str:
    heads, blocks = g.pick(1, 2, 4, 4, 6, 8), g.number(1, 4)
    head_width, window = g.width(12, 64), g.pick(None, None, g.number(16, 256))
    width, activation = heads * head_width, g.pick("Gelu", "Relu", "Swish")
    if window and g.chance(0.5):  # full from the start, so only the batch and the chunk vary
        batch, past = g.free("batch", 1, 16), window
        chunk = g.free("chunk", 1, 16, is_mostly_least=True)
    else:
        batch, chunk = g.batch(), g.pick(1, 1, 1, 2, 4, 8)
        past = g.free("past", 1, window or 600, multiplies_work=False)
    positions = chunk if isinstance(chunk, int) else 1
    if g.chance(0.5):
        words = g.number(30, 2000)
        x = embed(g, g.input("tokens", [batch, chunk], 0, positions, ids_below=words), words, width)
    else:
        bands = g.number(16, 160)
        x = dense(g, g.input("frames", [batch, chunk, bands], bands, positions), width)
    stack = draw_stack(g, 32, 320) if g.chance(0.6) else None
    form, factor = g.pick("separate", "separate", "fused", "inputs"), g.pick(0, 2, 4)
    for block in range(blocks):
        normal = layer_norm(g, x)
        if form == "inputs":  # the cache holds the layer's inputs, which are projected again
            memory = _remember(g, f"input{block}", normal, [batch, past, width], window)
            memory = memory.sized(positions=window or 200)
            parts = [split_heads(g, dense(g, v, width), heads) for v in (normal, memory, memory)]
        else:
            if form == "fused":
                projected = split(g, dense(g, normal, 3 * width), 3, 2)
            else:
                projected = [dense(g, normal, width) for _ in range(3)]
            query, key, value = (split_heads(g, each, heads) for each in projected)
            axes = [batch, heads, past, head_width]
            keys = _remember(g, f"key{block}", key, axes, window)
            parts = [query, keys, _remember(g, f"value{block}", value, axes, window)]
        x = g.Add(x, attend(g, *parts, heads))
        x = feed_forward(g, x, factor, activation) if factor else x
    if stack:
        x = with_state(g, g.Transpose(x, perm=[1, 0, 2]), stack, batch)
        x = g.Transpose(x, perm=[1, 0, 2])
    classes = g.number(4, 1500)
    g.output("scores", classify(g, layer_norm(g, x), classes), [batch, chunk, classes])
    cache = f"window {window}" if window else "growing"
    return f"{blocks}x{width} {heads} heads, {cache} ({form}), {stack or 'no cell'}"


MAKERS = (cached_step,)
