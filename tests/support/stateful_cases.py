"""Random nodes of LinearAttention and CausalConvWithState, in both of their domains."""

import numpy as np

RULES = ("linear", "gated", "delta", "gated_delta")
ORTS = {"domain": "com.microsoft"}


def linear_attention(g, domain, rule=None, tokens=None):
    """``g`` is a Sample. ORT's own op also takes fewer heads of queries or keys than of values."""
    heads, rule = g.pick(1, 2, 4), rule or g.pick(*RULES)
    query_heads = heads * g.pick(1, 1, 3)
    key_heads = heads
    if domain and g.maybe():
        query_heads = key_heads = max(heads // 2, 1)
    batch, depth, width = g.pick(1, 3), g.pick(1, 5, 16), g.pick(1, 7, 16, 48, 67, 130)
    tokens = g.pick(1, 1, 2, 9) if tokens is None else tokens

    def by_token(columns, change=lambda values: values):
        values = change(g.random(batch, tokens, columns, scale=0.25))
        return g.data(batch, tokens, columns, values=values)

    inputs = [by_token(query_heads * depth), by_token(key_heads * depth), by_token(heads * width)]
    inputs.append(g.data(batch, heads, depth, width) if g.maybe() else "")
    inputs.append(by_token(heads * g.pick(1, depth), lambda v: -abs(v)) if "gated" in rule else "")
    if "delta" in rule:
        inputs.append(by_token(g.pick(1, heads), np.abs))
    attributes = {"q_num_heads": query_heads, "kv_num_heads": heads, "update_rule": rule}
    attributes |= g.some(scale=0.7, chunk_size=4)
    return g.LinearAttention(*inputs, outputs=2, **attributes, **domain)


def causal_conv(g, domain, length=None):
    batch, channels, taps = g.pick(1, 3), g.pick(1, 5, 16, 37), g.pick(1, 2, 3, 4, 4, 6)
    length = g.pick(1, 1, 2, 5, 40) if length is None else length
    attributes = g.some(activation=g.pick("none", "silu", "swish"))
    if domain:
        attributes |= g.some(dilation=g.pick(1, 3), channels_last=g.pick(0, 1))
    history = (taps - 1) * attributes.get("dilation", 1)

    def over_time(count):
        if attributes.get("channels_last"):
            return g.data(batch, count, channels)
        return g.data(batch, channels, count)

    weights = g.weights(channels, 1, taps) if g.pick(0, 1, 1) else g.data(channels, 1, taps)
    inputs = [over_time(length), weights, g.pick("", g.weights(channels))]
    inputs += [over_time(history)] if g.maybe() else []
    return g.CausalConvWithState(*inputs, outputs=2, **attributes, **domain)
