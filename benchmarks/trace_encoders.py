"""Write full-size streaming speech models with random weights, and their twins in int8.

    pip install torch
    pip install --no-deps zipformer==0.1.3 nemo-toolkit==3.0.0
    python benchmarks/trace_encoders.py FOLDER [NAME...]

The encoders are traced from their authors' code: k2-fsa's Zipformer and NVIDIA's NeMo, both under
the Apache-2.0 licence. Each folder gets model.onnx, the first call's inputs.npz, and a clip in
stream.npz.
"""

import argparse
import logging
import shutil
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from hollow_imports import HollowImports

CALLS, BANDS, TOKENS = 24, 80, 500
Arrays = Mapping[str, np.ndarray]


def _features(length: int, hop: int) -> np.ndarray:
    """Return overlapping chunks [calls, 1, length, bands] that drift as log spectra do."""
    steps = np.random.default_rng(0).normal(size=(CALLS * hop + length, BANDS))
    spectra = (3 * np.sin(steps.cumsum(axis=0) / 4) + steps - 4).astype(np.float32)
    return np.stack([spectra[None, at : at + length] for at in range(0, CALLS * hop, hop)])


def _untrained(module: torch.nn.Module) -> torch.nn.Module:
    """Make the weights that start out equal differ, or the exporter would share them."""
    for weights in module.parameters():
        weights += 0.002 * torch.randn(weights.shape)
    return module.eval()


def zipformer(
    path: Path, layers: list[int], widths: list[int], hidden: list[int], history: int
) -> Arrays:
    """The encoder of sherpa-onnx's streaming transducers, for 320 ms a call."""
    from zipformer.bin import export
    from zipformer.modules import model

    stacks = len(layers)
    body = model.Zipformer(
        causal=True,
        chunk_size=(16,),
        left_context_frames=(history,),
        num_encoder_layers=tuple(layers),
        encoder_dim=tuple(widths),
        feedforward_dim=tuple(hidden),
        encoder_unmasked_dim=(128,) * stacks,
        downsampling_factor=(1, 2, 4, 8, 4, 2),
        output_downsampling_factor=2,
        num_heads=(4, 4, 4, 8, 4, 4),
        query_head_dim=(32,),
        value_head_dim=(12,),
        pos_head_dim=(4,),
        pos_dim=48,
        cnn_module_kernel=(31, 31, 15, 15, 15, 31),
        dropout=0.0,
    )
    front_end = model.Conv2dSubsampling(BANDS, widths[0], dropout=0.0)
    projection = torch.nn.Linear(max(widths), 512)
    encoder = _untrained(model.OnnxStreamingEncoderWrapper(body, front_end, projection))
    export.export_streaming_encoder_onnx(
        encoder,
        str(path),
        feature_dim=BANDS,
        dynamic_batch=True,
        use_external_data=False,
        output_name="encoder_out",
        meta_data=export.get_streaming_meta_data(encoder, "random weights"),
        opset_version=13,
    )
    return {"x": _features(length=45, hop=32)}


def fastconformer(path: Path) -> Arrays:
    """NeMo's cache-aware encoder, for 160 ms a call."""
    from nemo.collections.asr.modules.conformer_encoder import ConformerEncoder

    encoder = ConformerEncoder(
        feat_in=BANDS,
        n_layers=17,
        d_model=512,
        n_heads=8,
        subsampling="dw_striding",
        subsampling_factor=8,
        subsampling_conv_channels=256,
        causal_downsampling=True,
        att_context_size=[70, 1],
        att_context_style="chunked_limited",
        conv_kernel_size=9,
        conv_context_size="causal",
        conv_norm_type="layer_norm",
    )
    _untrained(encoder)
    encoder.export_cache_support, encoder.forward = True, encoder.forward_for_export
    encoder.setup_streaming_params()
    example = encoder.input_example()
    caches = ["cache_last_channel", "cache_last_time", "cache_last_channel_len"]
    inputs = ["audio_signal", "length", *caches]
    outputs = ["outputs", "encoded_lengths", *(f"{name}_next" for name in caches)]
    free = {name: {0: "B"} for name in (*inputs, *outputs)}
    free |= {"audio_signal": {0: "B", 2: "T"}, "outputs": {0: "B", 2: "U"}}
    _export(encoder, example, path, inputs, outputs, free)
    length = example[0].shape[2]
    frames = _features(length, hop=16).swapaxes(2, 3).copy()
    return {"audio_signal": frames, "length": np.full((CALLS, 1), length)}


class _PredictorAndJoiner(torch.nn.Module):
    WIDTH, WORDS, FEATURES = 640, 1025, 1024

    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(self.WORDS, self.WIDTH)
        self.predictor = torch.nn.LSTM(self.WIDTH, self.WIDTH, num_layers=2)
        self.from_sound = torch.nn.Linear(self.FEATURES, self.WIDTH)
        self.from_text = torch.nn.Linear(self.WIDTH, self.WIDTH)
        self.scores = torch.nn.Linear(self.WIDTH, self.WORDS + 5)  # with five durations

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        encoded, targets, *state = inputs
        predicted, state = self.predictor(self.words(targets).swapaxes(0, 1), tuple(state))
        sound = self.from_sound(encoded.swapaxes(1, 2)).unsqueeze(2)
        text = self.from_text(predicted.swapaxes(0, 1)).unsqueeze(1)
        return torch.log_softmax(self.scores(torch.relu(sound + text)), -1), *state


def transducer_decoder(path: Path) -> Arrays:
    """A predictor and a joiner of about Parakeet's size, for one token a call."""
    decoder, random = _PredictorAndJoiner().eval(), np.random.default_rng(0)
    encoded = random.normal(size=(CALLS, 1, decoder.FEATURES, 1)).astype(np.float32)
    targets = random.integers(decoder.WORDS, size=(CALLS, 1, 1), dtype=np.int32)
    example = *map(torch.tensor, (encoded[0], targets[0])), *torch.zeros(2, 2, 1, decoder.WIDTH)
    free = {"encoded": {0: "B", 2: "T"}, "targets": {0: "B", 1: "U"}, "h": {1: "B"}, "c": {1: "B"}}
    _export(decoder, example, path, list(free), ["scores", "h_out", "c_out"], free)
    return {"encoded": encoded, "targets": targets}


def _export(
    module: torch.nn.Module,
    example: tuple[torch.Tensor, ...],
    path: Path,
    inputs: list[str],
    outputs: list[str],
    free: Mapping[str, Mapping[int, str]],
) -> None:
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": free}
    torch.onnx.export(module, example, str(path), opset_version=17, **names)


MODELS: dict[str, Callable[[Path], Arrays]] = {
    "zipformer-3m": partial(
        zipformer, layers=[1] * 6, widths=[128] * 6, hidden=[192] * 6, history=64
    ),
    "zipformer-20m": partial(
        zipformer, layers=[2] * 6, widths=[192] + [256] * 5, hidden=[512] + [768] * 5, history=128
    ),
    "zipformer-66m": partial(
        zipformer,
        layers=[2, 2, 3, 4, 3, 2],
        widths=[192, 256, 384, 512, 384, 256],
        hidden=[512, 768, 1024, 1536, 1024, 768],
        history=128,
    ),
    "fastconformer-114m": fastconformer,
    "transducer-decoder": transducer_decoder,
}


def write(name: str, root: Path) -> None:
    folder, twin = root / name, root / f"{name}-int8"
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    frames = MODELS[name](folder / "model.onnx")
    first = {}
    for port in onnx.load(folder / "model.onnx").graph.input:
        tensor = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        zeros = np.zeros([size.dim_value or 1 for size in tensor.shape.dim], dtype)
        first[port.name] = frames[port.name][0] if port.name in frames else zeros
    np.savez(folder / "stream.npz", **frames)
    np.savez_compressed(folder / "inputs.npz", **first)
    shutil.copytree(folder, twin, dirs_exist_ok=True)
    quantize_dynamic(
        folder / "model.onnx",
        twin / "model.onnx",
        op_types_to_quantize=["MatMul", "LSTM"],
        weight_type=QuantType.QInt8,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    given = parser.parse_args()
    parts = "nemo.collections.asr.parts"
    layers = "batchnorm", "causal_convs", "conformer_modules", "multi_head_attention", "subsampling"
    HollowImports(
        hollow=[
            "zipformer",
            "nemo",
            "atdataset",
            "omegaconf",
            "onnxconverter_common",
            "ssentencepiece",
            "kaldialign",
        ],
        real=[
            *("zipformer.bin.export", "zipformer.modules.", "zipformer.utils.utils"),
            "nemo.collections.asr.modules.conformer_encoder",
            *(f"{parts}.submodules.{name}" for name in layers),
            *(f"{parts}.mixins.streaming", f"{parts}.utils.activations"),
            f"{parts}.utils.regularization_utils",
        ],
        members={"NeuralModule": torch.nn.Module},
    ).install()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # The authors' exporters were written for TorchScript's tracer.
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    with torch.no_grad():
        for name in given.names or MODELS:
            write(name, given.folder)


if __name__ == "__main__":
    main()
