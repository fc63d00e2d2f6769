"""Export decoders and modern recurrences from JAX as cases, in the form of from_torch.py."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from jax2onnx import to_onnx


def matrices(*shapes):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in shapes]


def gated_linear_unit(x):
    """The RG-LRU of Griffin."""
    recurrence, admission, rates = matrices((256, 256), (256, 256), (1, 256))

    def step(h, frame):
        a = jnp.exp(-8 * jax.nn.softplus(rates[0]) * jax.nn.sigmoid(frame @ recurrence))
        h = a * h + jnp.sqrt(1 - a * a) * jax.nn.sigmoid(frame @ admission) * frame
        return h, h

    return lax.scan(step, jnp.zeros(256), x)


def delta_rule(x):
    def step(memory, frame):
        q, k, v = jnp.split(frame, 3, -1)
        k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
        error = v - jnp.einsum("hk,hkv->hv", k, memory)
        memory = memory + 0.5 * k[:, :, None] * error[:, None]
        return memory, jnp.einsum("hk,hkv->hv", q / 8, memory)

    return lax.scan(step, jnp.zeros((4, 64, 64)), x)


def hidden_markov_path(x):
    (transitions,) = matrices((12, 12))

    def forwards(best, frame):
        scores = best[:, None] + transitions
        return scores.max(0) + frame, scores.argmax(0)

    best, pointers = lax.scan(forwards, jnp.zeros(12), x)
    return lax.scan(lambda s, back: (back[s], s), best.argmax(), pointers[::-1])


def sampler(noise):
    """A character model, which draws by adding the noise to its scores."""
    table, again, choose = matrices((65, 128), (128, 128), (128, 65))

    def step(carried, frame):
        h, symbol = carried
        h = jnp.tanh(jnp.asarray(table)[symbol] + h @ again)
        symbol = jnp.argmax(h @ choose + frame)
        return (h, symbol), symbol

    return (lax.scan(step, (jnp.zeros(128), jnp.int32(0)), noise)[1],)


def equilibrium(x):
    """Iterate until nothing moves."""
    (again,) = matrices((96, 96))

    def step(carried):
        h, _, count = carried
        new = jnp.tanh(0.9 * h @ again + x)
        return new, jnp.abs(new - h).max(), count + 1

    start = jnp.zeros_like(x), jnp.float32(1), jnp.int32(0)
    h, _, count = lax.while_loop(lambda c: (c[1] > 1e-4) & (c[2] < 100), step, start)
    return h, count


def runge_kutta(x):
    enter, leave = matrices((8, 64), (64, 8))

    def slope(y):
        return jnp.tanh(y @ enter) @ leave

    def step(y, _):
        a = slope(y)
        b = slope(y + 0.025 * a)
        c = slope(y + 0.025 * b)
        y = y + 0.05 / 6 * (a + 2 * b + 2 * c + slope(y + 0.05 * c))
        return y, y

    return lax.scan(step, x, None, length=50)


# name: (the function, the shape of its input)
CASES = {
    "gated_linear_unit": (gated_linear_unit, (128, 256)),
    "delta_rule": (delta_rule, (64, 4, 3 * 64)),
    "hidden_markov_path": (hidden_markov_path, (100, 12)),
    "sampler": (sampler, (100, 65)),
    "equilibrium": (equilibrium, (1, 96)),
    "runge_kutta": (runge_kutta, (1, 8)),
}


def export(folder, function, shape):
    folder.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    results = map(np.asarray, function(x))
    model = to_onnx(function, [shape])
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **{model.graph.input[0].name: x})
    names = [value.name for value in model.graph.output]
    np.savez(folder / "outputs.npz", **dict(zip(names, results, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name, (function, shape) in CASES.items():
        export(root / f"jax_{name}", function, shape)


if __name__ == "__main__":
    main()
