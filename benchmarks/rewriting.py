"""Time the graph pass on models of growing size."""

import sys
import time
from pathlib import Path

import ort_recurrent
from ort_recurrent.model_files import nodes_in
from runtimes import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from growing_models import GROWING_MODELS


def main() -> None:
    print_header("model", "nodes", "seconds", "ms a node")
    for make in GROWING_MODELS:
        for count in (100, 400):
            model, start = make(count), time.perf_counter()
            ort_recurrent.rewrite(model)
            seconds, nodes = time.perf_counter() - start, len(list(nodes_in(model)))
            print_row(
                make.__name__.replace("_", " "),
                nodes,
                f"{seconds:.1f}",
                f"{1000 * seconds / nodes:.2f}",
            )


if __name__ == "__main__":
    main()
