"""Policies that take one step for each of 1 to 500 agents."""

import numpy as np

from networks.builder import Builder, Value
from networks.layers import (
    RECTIFIER_GAIN,
    activate,
    conv,
    dense,
    embed,
    join,
    layer_norm,
)
from networks.recurrences import draw_stack, one_step

# The side of a picture, and the kernel and stride of each convolution on it.
VIEWS = (
    (7, [(2, 1), (2, 1), (2, 1)]),
    (11, [(3, 1), (3, 1)]),
    (15, [(5, 3), (3, 1)]),
    (32, [(3, 2), (3, 2), (3, 2)]),
    (42, [(4, 2), (4, 2), (3, 2)]),
    (64, [(8, 4), (4, 2), (3, 1)]),
    (84, [(8, 4), (4, 2), (3, 1)]),
)


def _perceptron(g: Builder, x: Value, depth: int, activation: str) -> Value:
    width, normalises = g.width(32, 512), g.chance(0.25)
    for _ in range(depth):
        x = dense(g, x, width, 1.0 if activation == "Tanh" else RECTIFIER_GAIN, is_matrix=True)
        x = activate(g, layer_norm(g, x) if normalises else x, activation)
        width = max(16, width // g.pick(1, 1, 2))
    return x


def _readings(g: Builder, agents: str) -> Value:
    width = g.number(4, 300)
    x = g.input("observation", [agents, width], width)
    if g.chance(0.5):
        x = g.Clip(g.Div(g.Sub(x, g.bias(width)), g.scales(width)), -5.0, 5.0)
    return x


def _picture(g: Builder, agents: str, side: int, layers: list[tuple[int, int]]) -> Value:
    channels, width = g.pick(1, 3, 3, 4, 12), g.width(8, 32)
    if g.chance(0.4):
        x = g.input("view", [agents, side, side, channels], channels, side * side)
        x = g.Transpose(x, perm=[0, 3, 1, 2])
    else:
        x = g.input("view", [agents, channels, side, side], channels, side * side)
    for kernel, stride in layers:
        side = (side - kernel) // stride + 1
        x = conv(g, x, width, [kernel] * 2, [stride] * 2, pads=[0] * 4, gain=RECTIFIER_GAIN)
        x, width = g.Relu(x.sized(positions=side * side)), min(64, width * g.pick(1, 2, 2))
    return g.Flatten(x).sized(x.width * side * side, 1)


def _heads(g: Builder, x: Value, agents: str) -> None:
    for index in range(g.pick(1, 1, 1, 2, 4)):
        actions = g.number(2, 24)
        y = dense(g, x, actions, is_matrix=True)
        match g.pick("logits", "Softmax", "LogSoftmax", "bounded"):
            case "bounded":
                y = g.Mul(g.Tanh(y), np.linspace(0.5, 2, actions))
            case "Softmax" | "LogSoftmax" as op:
                y = getattr(g, op)(y, axis=-1)
        g.output(f"action{index}", y, [agents, actions])
    if g.chance(0.6):
        g.output("value", dense(g, x, 1, is_matrix=True), [agents, 1])


def policy(g: Builder) -> str:
    agents, activation = g.free("agents", 1, 500), g.pick("Relu", "Tanh", "Elu", "Swish", "Gelu")
    if g.chance(0.35):
        side, layers = g.pick(*VIEWS)
        x = _perceptron(g, _picture(g, agents, side, layers), 1, activation)
        encoder = f"CNN on {side}x{side}"
    else:
        depth = g.number(1, 3)
        x = _perceptron(g, _readings(g, agents), depth, activation)
        encoder = f"MLP {depth}x{x.width}"
    if g.chance(0.25):
        x = join(g, [x, embed(g, g.input("last_action", [agents], ids_below=18), 18, 16)], 1)
    stack = draw_stack(g, 32, 384)
    x = one_step(g, x, stack, agents)
    _heads(g, _perceptron(g, x, g.pick(0, 0, 1, 2), activation), agents)
    return f"{encoder} {activation}, {stack}"


MAKERS = (policy,)
