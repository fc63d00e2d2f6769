"""Export recurrences from Keras 3 as cases: FOLDER/NAME/{model.onnx, inputs.npz, outputs.npz}."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers, ops


class NormalisedCell(layers.Layer):
    state_size = output_size = 14

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 14))
        self.r = self.add_weight(shape=(14, 14))
        self.norm = layers.LayerNormalization()
        self.norm.build((None, 14))

    def call(self, x, states):
        h = ops.softsign(self.norm(x @ self.w + states[0] @ self.r))
        return h, [h]


class LeakyCell(layers.Layer):
    state_size, output_size = (10, 10), 10

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1] + 10, 10))

    def call(self, x, states):
        fast = 0.5 * states[0] + ops.elu(ops.concatenate([x, states[1]], -1) @ self.w)
        slow = 0.9 * states[1] + 0.1 * ops.softmax(fast)
        return fast - slow, [fast, slow]


ALL = {"return_sequences": True}
CASES = {
    "gru_reset_before_backwards": lambda: [
        layers.GRU(19, reset_after=False, go_backwards=True, **ALL)
    ],
    "gru_no_bias_relu": lambda: [layers.GRU(33, use_bias=False, activation="relu")],
    "gru_hard_sigmoid": lambda: [layers.GRU(12, recurrent_activation="hard_sigmoid", **ALL)],
    "gru_stack_masked": lambda: [layers.Masking(), layers.GRU(9, **ALL), layers.GRU(17, **ALL)],
    "gru_masked_last": lambda: [layers.Masking(), layers.GRU(21), layers.Dense(3)],
    "gru_masked_backwards": lambda: [layers.Masking(), layers.GRU(8, go_backwards=True, **ALL)],
    "bigru_sum": lambda: [layers.Bidirectional(layers.GRU(15, **ALL), merge_mode="sum")],
    "bigru_last": lambda: [layers.Bidirectional(layers.GRU(15))],
    "birnn_masked": lambda: [layers.Masking(), layers.Bidirectional(layers.SimpleRNN(13, **ALL))],
    "bilstm_masked_last": lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(7))],
    "rnn_elu": lambda: [layers.SimpleRNN(40, activation="elu", **ALL)],
    "rnn_swish": lambda: [layers.SimpleRNN(6, activation="swish", **ALL)],
    "lstm_masked_softsign": lambda: [
        layers.Masking(),
        layers.LSTM(25, activation="softsign", **ALL),
    ],
    "stacked_cells": lambda: [layers.RNN([layers.LSTMCell(10), layers.GRUCell(12)], **ALL)],
    "normalised_cell": lambda: [layers.RNN(NormalisedCell(), **ALL)],
    "leaky_cell_masked": lambda: [layers.Masking(), layers.RNN(LeakyCell(), **ALL)],
    "conv_then_gru": lambda: [layers.Conv1D(8, 3), layers.GRU(10, **ALL), layers.Dense(2)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name, make in CASES.items():
        rng, folder = np.random.default_rng(0), root / f"keras_{name}"
        folder.mkdir(parents=True, exist_ok=True)
        model = keras.Sequential([keras.Input((None, 11)), *make()])
        model.set_weights([rng.normal(0, 0.2, w.shape) for w in model.get_weights()])
        x = (rng.normal(size=(3, 12, 11)) * (rng.random((3, 12, 1)) < 0.7)).astype(np.float32)
        signature = [tf.TensorSpec((None, None, 11), name="x")]
        function = tf.function(lambda x, model=model: model(x), input_signature=signature)
        exported, _ = tf2onnx.convert.from_function(
            function, signature, output_path=str(folder / "model.onnx")
        )
        np.savez(folder / "inputs.npz", x=x)
        np.savez(folder / "outputs.npz", **{exported.graph.output[0].name: np.asarray(model(x))})


if __name__ == "__main__":
    main()
