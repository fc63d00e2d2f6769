"""Small per-frame models, written as text, for the tests of how state is found and kept."""

import numpy as np
import onnx

from ort_recurrent.base.state_metadata import output_names, read_pairs


def draw(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def parsed(text, **constants):
    """Return a model with these constants. It may also read the weights W and R of a GRU of 4."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    if "GRU" in text:
        constants |= {"W": draw(1, 12, 4), "R": -draw(1, 12, 4)}
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def recorded(model):
    """Return the output for each state input that the model's metadata names."""
    return output_names(read_pairs({entry.key: entry.value for entry in model.metadata_props}))


def sampler(rows="N", result="float[N, 4] y", seed="<seed = 3.0>", last="y = Add(hn, noise)"):
    """Return a model that adds noise to its output. The state's rows may have another name."""
    return parsed(
        f"""g (float[N, 4] x, float[{rows}, 4] h) => ({result}, float[{rows}, 4] hn) {{
            a = Add(x, h)  b = Tanh(a)  c = Mul(b, b)  hn = Sin(c)
            noise = RandomNormalLike {seed} (hn)
            {last}
        }}"""
    )
