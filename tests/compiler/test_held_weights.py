"""Weights that are held apart from their model come back as they were, wherever they lay."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import ort_recurrent
from helpers import assert_close, declare, make_model, stock
from ort_recurrent.base.wire import field
from ort_recurrent.compiler.graph.split_model import SplitModel
from starts import Lstm, is_rewritten

VALUES = np.arange(9001, dtype=np.float32) % 7
TYPES = [
    "FLOAT",
    "DOUBLE",
    "FLOAT16",
    "BFLOAT16",
    "FLOAT8E4M3FN",
    "INT4",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "BOOL",
]


def weights_everywhere():
    """Return an LSTM beside large tensors of every type, and in every place."""
    lstm = Lstm()
    graph, large = lstm.model.graph, numpy_helper.from_array(VALUES, "inner")
    lstm.model.opset_import[0].version, lstm.model.ir_version = 21, 10
    for name in TYPES:
        tensor = ir.tensor(VALUES.astype(ir.DataType[name].numpy()), name=name)
        graph.initializer.append(ir.serde.serialize_tensor(tensor))
        graph.node.append(helper.make_node("Cast", [name], [f"{name}_out"], to=1))
    graph.initializer.append(helper.make_tensor("listed", 1, VALUES.shape, VALUES))
    graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    negate = helper.make_node("Neg", ["inner"], ["negated"])
    constant = helper.make_node("Constant", [], ["constant"], value=large)
    branches = {
        "then_branch": helper.make_graph([negate], "then", [], [declare("negated")], [large]),
        "else_branch": helper.make_graph([constant], "else", [], [declare("constant")]),
    }
    graph.node.append(helper.make_node("If", ["flag"], ["branch_out"], **branches))
    graph.node.append(helper.make_node("Constant", [], ["attribute_out"], value=large))
    graph.node.append(helper.make_node("Neg", ["listed"], ["listed_out"]))
    graph.input.append(declare("flag", bool, []))
    graph.output.extend(
        declare(f"{name}_out") for name in [*TYPES, "branch", "attribute", "listed"]
    )
    return lstm


def test_parsing_leaves_the_weights_out_and_joining_restores_them():
    model = weights_everywhere().model
    split = SplitModel.of(model.SerializeToString())
    stay = VALUES.size * 8 + VALUES.nbytes  # the int64s, and those that are not raw
    assert split.proto.ByteSize() < stay + 8000
    assert split.joined() == model == SplitModel.of(model).joined()


@pytest.mark.parametrize("way", ["file", "external", "bytes", "message"])
def test_sessions_get_every_weight(tmp_path, cache, way):
    lstm = weights_everywhere()
    path = lstm.save(tmp_path / "model.onnx", is_external=way == "external")
    given = {"bytes": path.read_bytes(), "message": lstm.model}.get(way, path)
    for flag in (True, False):
        feeds = lstm.feeds | {"flag": np.array(flag)}
        session = ort_recurrent.InferenceSession(given)
        assert is_rewritten(session)
        assert_close(session.run(None, feeds), stock(path).run(None, feeds))


def test_a_tensor_in_two_parts_is_merged_as_protobuf_does():
    first, second = (
        numpy_helper.from_array(each).SerializeToString() for each in (VALUES, VALUES[:1])
    )
    node = field(5, field(1, "value") + field(5, first) + field(5, second))
    data = make_model([], [], [declare("y")]).SerializeToString() + field(7, field(1, node))
    assert SplitModel.of(data).joined() == onnx.load_from_string(data)


def test_damage_is_found_where_protobuf_finds_it():
    data, rng = Lstm().model.SerializeToString(), np.random.default_rng(0)
    for place in rng.integers(0, 200, 300):
        damaged = data[:place] + rng.bytes(1) + data[place + 1 :]
        try:
            joined = SplitModel.of(damaged).joined()
        except ValueError:
            continue  # ORT then gets the original
        assert joined == onnx.load_from_string(damaged)
