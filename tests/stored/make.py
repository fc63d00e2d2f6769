"""Write the stored models of a new format version. Those of a released one never change.

Before a release, delete the version's folder to write it again.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import ort_recurrent
from by_hand import SAMPLES
from graphs import Graph, gru_step, lstm_step
from helpers import STANDARD_INPUTS, assert_close, declare, enabled, random_tensors, standard_model
from ort_recurrent.base.precision import WEIGHT_TYPES
from ort_recurrent.base.signatures import FORMAT_VERSION
from programs import model_of
from reference_programs import interpret


def standard(op, steps, **attributes):
    directions = 1 + (attributes.get("direction") == "bidirectional")
    optional = [name for name in STANDARD_INPUTS if steps > 1 or name != "sequence_lens"]
    tensors = random_tensors(np.random.default_rng(0), op, steps, 2, 3, 5, directions, optional)
    model, feeds = standard_model(op, tensors, hidden_size=5, **attributes)
    model.graph.input[0].CopyFrom(declare("X", shape=[steps, None, 3]))
    return model, feeds


def masked_projection():
    g = Graph()

    def step(b, h, c, x, live):
        gates = b.Split(b.MatMul(b.Concat(x, h, axis=1), b.weights(5, 16)), axis=1, outputs=4)
        i, f, o = (b.Sigmoid(gate) for gate in gates[:3])
        new_c = b.Add(b.Mul(f, c), b.Mul(i, b.Tanh(gates[3])))
        new_h = b.MatMul(b.Mul(o, b.Tanh(new_c)), b.weights(4, 2))
        return b.Where(live, new_h, h), b.Where(live, new_c, c), b.Where(live, new_h, 0.0)

    x, mask = (
        g.input("x", g.random(4, 2, 3), [4, 2, 3]),
        g.input("mask", g.rng.random((4, 2, 1)) < 0.6, [4, 2, 1]),
    )
    return g.model(
        *g.scan(step, [g.random(1, 2), g.random(1, 4)], [x, mask], scan_output_directions=[1])
    ), g.feeds


def iterator():
    g = Graph()

    def step(b, h, c, other, token):
        h, c = lstm_step(b, b.Gather(b.weights(6, 3), token), h, c, 3, 4)
        other = gru_step(b, b.Softmax(b.MatMul(h, b.weights(4, 3))), other, 3, 4)
        outer = b.MatMul(b.Unsqueeze(h, [2]), b.Expand(b.Reshape(other, [-1, 1, 4]), [1, 1, 4]))
        mean = b.ReduceMean(b.Transpose(outer, perm=[0, 2, 1]), axes=[2], keepdims=0)
        return (
            h,
            c,
            other,
            b.Concat(b.LeakyRelu(mean, alpha=0.2), b.Slice(c, [3], [0], [1], [-2]), axis=1),
        )

    tokens = g.input("tokens", g.rng.integers(0, 6, (2, 5)), [2, None])
    return g.model(
        *g.scan(
            step, [g.random(2, 4)] * 3, [tokens], scan_input_axes=[1], scan_input_directions=[1]
        )
    ), g.feeds


def compiled_step():
    g = Graph()
    h = gru_step(g, g.Relu(g.input("x", g.random(2, 3))), g.input("h", g.random(2, 17)), 3, 17)
    return g.model(g.Sigmoid(g.MatMul(h, g.weights(17, 2))), h), g.feeds


MODELS = {
    "lstm_sequence": standard("LSTM", 4, direction="bidirectional", clip=2.0),
    "gru_sequence": standard("GRU", 4, direction="reverse", linear_before_reset=1),
    "rnn_sequence": standard("RNN", 4, activations=["Elu"], activation_alpha=[0.5]),
    "lstm_cell": standard("LSTM", 1, input_forget=1),
    "gru_cell": standard("GRU", 1),
    "rnn_cell": standard("RNN", 1),
    "masked_projection": masked_projection(),
    "iterator": iterator(),
    "compiled_step": compiled_step(),
}


def store(folder, name, models, feeds):
    """``models`` is by weight type."""
    arrays = {f"input/{key}": value for key, value in feeds.items()}
    for weights, model in models.items():
        onnx.save(model, folder / f"{name}.{weights}.onnx")
        arrays |= {f"{weights}/{i}": y for i, y in enumerate(enabled(model).run(None, feeds))}
    np.savez_compressed(folder / f"{name}.npz", **arrays)


def main():
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    folder.mkdir()
    for name, (original, feeds) in MODELS.items():
        models = {each: ort_recurrent.rewrite(original, weights=each) for each in WEIGHT_TYPES}
        store(folder, name, models, feeds)
    for make in SAMPLES:
        sample = make()
        model, feeds = model_of(sample.program, sample.feeds)
        assert_close(enabled(model).run(None, feeds), interpret(sample.program, feeds))
        store(folder, make.__name__, {"float32": model}, feeds)


if __name__ == "__main__":
    main()
