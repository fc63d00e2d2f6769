"""Time whole models against stock ORT. Each is a folder with model.onnx and inputs.npz."""

import argparse
from pathlib import Path

import numpy as np
import onnx

import ort_recurrent
import runtimes
from runtimes import micros, print_header, print_row, summary


def has_loop(model: onnx.ModelProto) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in model.graph.node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="folders, or the models in them")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--loops", action="store_true", help="only those whose loops all go")
    parser.add_argument("--openvino", action="store_true", help="run OpenVINO too")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each runtime and model")
    arguments = parser.parse_args()
    makers = {"ORT": runtimes.stock, "enable": runtimes.enabled, "rewritten": runtimes.rewritten}

    print(f"{arguments.threads} thread(s), times in µs\n")
    names = [*makers, *["OpenVINO"] * arguments.openvino]
    print_header("model", *names, "enable's speed-up", "rewritten's speed-up")
    ratios: dict[str, list[float]] = {"enable": [], "rewritten": []}
    for given in arguments.paths:
        path = given / "model.onnx" if given.is_dir() else given
        if path.suffix != ".onnx":
            continue
        model, feeds = onnx.load(path), dict(np.load(path.with_name("inputs.npz")))
        if arguments.loops and (not has_loop(model) or has_loop(ort_recurrent.rewrite(model))):
            continue
        calls = {name: make(model, feeds, arguments.threads) for name, make in makers.items()}
        if arguments.openvino:
            try:
                peer = runtimes.openvino(model, feeds, arguments.threads)
                if runtimes.largest_difference(peer(), calls["ORT"]()) < 1e-4:
                    calls["OpenVINO"] = peer
            except (RuntimeError, ValueError):
                pass  # shown as "fails", like a wrong result
        times = runtimes.race(calls, arguments.threads, arguments.seconds, tolerance=2e-3)
        for name, own in ratios.items():
            own.append(times["ORT"] / times[name])
        cells = [micros(times[name]) if name in times else "fails" for name in names]
        print_row(path.parent.name, *cells, *(f"{own[-1]:.2f}" for own in ratios.values()))
    for name, own in ratios.items():
        print(f"\n{name}: {summary(own)}")


if __name__ == "__main__":
    main()
