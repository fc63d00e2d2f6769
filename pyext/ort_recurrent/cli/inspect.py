"""Show what each recurrent node and loop becomes, or why it stays."""

import argparse
import dataclasses

from ort_recurrent.cli.terminal import print_decisions, print_json, working
from ort_recurrent.transforms.rewriter import explain


def run(arguments: argparse.Namespace) -> None:
    with working("Reading the model"):
        decisions = explain(arguments.model)
    if arguments.json:
        print_json(
            {
                "model": str(arguments.model),
                "nodes": [dataclasses.asdict(each) for each in decisions],
            }
        )
    else:
        print_decisions(decisions)
