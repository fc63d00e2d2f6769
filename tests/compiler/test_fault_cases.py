"""Small models that once gave another answer than stock ORT's, which outputs.npz holds."""

import pytest

from graphs import Graph, check_rewrite
from helpers import ROOT, check_case, rewritten

CASES = sorted(path.parent for path in ROOT.glob("tests/faults/*/model.onnx"))


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_fault_case(folder):
    check_case(folder, rewritten)


@pytest.mark.parametrize("opset", [13, 17, 23])
def test_orts_own_normalisation_is_compiled(opset):
    g = Graph()
    x, scale = g.input("x", g.random(5, 4)), g.weights(4)
    results = g.scan(lambda b, e: [b.SimplifiedLayerNormalization(e, scale)], [], [x])
    assert "Scan" not in check_rewrite(g.model(*results, opset=opset), g.feeds)
