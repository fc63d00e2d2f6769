"""Export decoders and modern recurrences from Keras 3 as cases, in the form of from_keras.py."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers, ops


class ScalarLSTMCell(layers.Layer):
    """The sLSTM of xLSTM, with four heads."""

    state_size, output_size = (128, 128, 128, 128), 128

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 4 * 128))
        self.r = self.add_weight(shape=(4, 32, 4 * 32))

    def call(self, x, states):
        h, c, n, peak = states
        again = ops.einsum("bhi,hio->bho", ops.reshape(h, (-1, 4, 32)), self.r)
        z, i, f, o = ops.split(x @ self.w + ops.reshape(again, (-1, 4 * 128)), 4, -1)
        f = ops.log_sigmoid(f) + peak
        peak = ops.maximum(f, i)
        i, f = ops.exp(i - peak), ops.exp(f - peak)
        c, n = f * c + i * ops.tanh(z), f * n + i
        h = ops.sigmoid(o) * c / n
        return h, [h, c, n, peak]


class ClosedFormCell(layers.Layer):
    """A closed-form continuous-time cell. The last input is the time since the frame before."""

    state_size = output_size = 64

    def build(self, shape):
        self.backbone = self.add_weight(shape=(shape[-1] + 64, 128))
        self.heads = self.add_weight(shape=(128, 4 * 64))

    def call(self, x, states):
        features = ops.silu(ops.concatenate([x, states[0]], -1) @ self.backbone)
        early, late, rate, offset = ops.split(features @ self.heads, 4, -1)
        share = ops.sigmoid(rate * ops.abs(x[:, -1:]) + offset)
        h = ops.tanh(early) * (1 - share) + ops.tanh(late) * share
        return h, [h]


class Translator(keras.Model):
    """A GRU encoder, and a greedy decoder that attends to it."""

    def __init__(self, is_unrolled):
        super().__init__()
        self.encoder = layers.GRU(64, return_sequences=True, return_state=True)
        self.embed, self.cell = layers.Embedding(50, 32), layers.GRUCell(64)
        self.choose, self.is_unrolled = layers.Dense(50), is_unrolled
        self.embed.build()
        self.cell.build((None, 32 + 64))
        self.choose.build((None, 64))

    def step(self, memory, h, word):
        weights = ops.softmax(ops.einsum("btd,bd->bt", memory, h))
        context = ops.einsum("bt,btd->bd", weights, memory)
        h, _ = self.cell(ops.concatenate([self.embed(word), context], -1), [h])
        return h, tf.argmax(self.choose(h), -1, tf.int32)  # tf2onnx cannot convert ops.argmax

    def call(self, x):
        memory, h = self.encoder(x)
        word = ops.ones_like(h[:, 0], "int32")
        if self.is_unrolled:
            words = []
            for _ in range(16):
                h, word = self.step(memory, h, word)
                words.append(word)
            return ops.stack(words)

        def body(t, h, word, words):
            h, word = self.step(memory, h, word)
            return t + 1, h, word, words.write(t, word)

        def goes_on(t, h, word, words):
            return (t < 30) & ops.any(word != 0)

        words = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        return tf.while_loop(goes_on, body, (0, h, word, words))[-1].stack()


CASES = {
    "slstm": lambda: layers.RNN(ScalarLSTMCell(), return_sequences=True),
    "closed_form": lambda: layers.RNN(ClosedFormCell(), return_sequences=True),
    "translator": lambda: Translator(is_unrolled=False),
    "translator_unrolled": lambda: Translator(is_unrolled=True),
}


def export(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 50, 24)).astype(np.float32)
    model(x)
    model.set_weights([rng.normal(0, 0.15, w.shape) for w in model.get_weights()])
    signature = [tf.TensorSpec((None, None, 24), name="x")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    exported, _ = tf2onnx.convert.from_function(
        function, signature, output_path=str(folder / "model.onnx")
    )
    np.savez(folder / "inputs.npz", x=x)
    np.savez(folder / "outputs.npz", **{exported.graph.output[0].name: np.asarray(model(x))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name, make in CASES.items():
        export(root / f"keras_{name}", make())


if __name__ == "__main__":
    main()
