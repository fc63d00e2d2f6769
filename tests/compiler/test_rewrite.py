"""The graph pass on standard nodes, and on awkward models."""

import copy

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import oracle
import ort_recurrent
from graphs import Graph, check_rewrite, ops_in
from helpers import (
    STANDARD_INPUTS,
    assert_close,
    declare,
    enabled,
    random_case,
    random_tensors,
    run,
    standard_model,
)
from ort_recurrent.base.messages import InternalErrorWarning


def with_gru(g, x, *extra, directions=1, **attributes):
    attributes.setdefault("direction", "bidirectional" if directions == 2 else "forward")
    weights = g.weights(directions, 15, 4), g.weights(directions, 15, 5), g.weights(directions, 30)
    return g.GRU(x, *weights, *extra, hidden_size=5, outputs=2, name="gru", **attributes)


def simple():
    g = Graph()
    return g, g.model(*with_gru(g, g.input("x", g.random(6, 2, 4))))


@pytest.mark.parametrize("seed", range(120))
def test_every_attribute_carries_over(seed):
    op, tensors, attributes = random_case(seed)
    model, feeds = standard_model(
        op, tensors, [STANDARD_INPUTS, ["X", "B"], ["X", "R"], ["X"], ["X"]][seed % 5], **attributes
    )
    if seed % 3 == 0:
        model.graph.input[0].CopyFrom(declare("X", tensors["X"].dtype, tensors["X"].shape))
    rewritten = ort_recurrent.rewrite(model)
    (decision,) = ort_recurrent.explain(model)  # a cell may go on into a program
    assert decision.becomes in (f"{op}Sequence", f"{op}Cell")
    assert op not in ops_in(rewritten)
    assert_close(run(enabled(rewritten), feeds), oracle.run(op, tensors, attributes))


def test_constant_weights_become_fico_with_one_bias():
    tensors = random_tensors(np.random.default_rng(0), "LSTM", 2, 1, 3, 1, dtype=np.float16)
    graph = ort_recurrent.rewrite(standard_model("LSTM", tensors)[0]).graph
    w, _, b = (numpy_helper.to_array(t) for t in graph.initializer)
    np.testing.assert_array_equal(w, tensors["W"][:, [2, 0, 3, 1]])
    wide = tensors["B"].astype(np.float32)
    np.testing.assert_array_equal(b, (wide[:, :4] + wide[:, 4:])[:, [2, 0, 3, 1]], strict=True)


@pytest.mark.parametrize(("steps", "op"), [(1, "GRUCell"), (None, "GRUSequence")])
def test_a_cell_only_where_one_step_is_proved(steps, op):
    g = Graph()
    y, _ = with_gru(g, g.input("x", g.random(1, 2, 4), [steps, None, 4]))
    assert check_rewrite(g.model(y), g.feeds) == [op]


def test_transposes_and_reshapes_are_absorbed():
    g = Graph()
    x = g.Transpose(
        g.Squeeze(g.input("x", g.random(2, 1, 4, 6), [None, 1, 4, None]), [1]), perm=[2, 0, 1]
    )
    y, h = with_gru(g, x, directions=2)
    y = g.Transpose(g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), perm=[1, 2, 0])
    assert check_rewrite(g.model(y, g.Flatten(g.Transpose(h, perm=[1, 0, 2]))), g.feeds) == [
        "GRUSequence"
    ]


def test_a_reshape_that_is_not_proved_stays():
    g = Graph()
    y, _ = with_gru(g, g.input("x", g.random(6, 2, 4)))
    model = g.model(g.Reshape(y, [6, -1, 5]))
    assert check_rewrite(model, g.feeds, {"x": g.random(3, 2, 4)}) == ["GRUSequence", "Reshape"]


def test_zero_states_and_full_lengths_go_when_proved():
    g = Graph()
    x = g.input("x", g.random(6, 2, 4))
    rows = g.Gather(g.Shape(x), [1])
    lengths = g.Expand(g.Cast(g.length(x), to=6), rows)
    model = g.model(*with_gru(g, x, lengths, g.ConstantOfShape(g.Concat([1], rows, [5], axis=0))))
    assert check_rewrite(model, g.feeds) == ["GRUSequence"]


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["", np.zeros((1, 3, 5), np.float32)], "initial_h"),
        ([np.full(2, 7, np.int32)], "sequence_lens"),
    ],
)
def test_an_invalid_model_stays_an_error(extra, named):
    g = Graph()
    model = g.model(*with_gru(g, g.input("x", g.random(6, 2, 4)), *extra))
    with pytest.raises(Exception, match=f"node 'gru'.*{named}"):
        ort_recurrent.InferenceSession(model).run(None, g.feeds)


@pytest.mark.parametrize("attributes", [{"direction": "up"}, {"mystery": 1}, {"clip": -1.0}])
def test_a_node_with_wrong_attributes_stays(attributes):
    g = Graph()
    model = g.model(*with_gru(g, g.input("x", g.random(6, 2, 4)), **attributes))
    (decision,) = ort_recurrent.explain(model)
    assert decision.becomes is None
    assert next(iter(attributes)) in decision.reason
    assert ort_recurrent.rewrite(model) == model


@pytest.mark.parametrize("own_lengths", [True, False])
def test_reversals_become_a_direction_only_with_the_nodes_lengths(own_lengths):
    g = Graph()
    x, lengths = g.input("x", g.random(6, 2, 4)), g.input("n", np.array([6, 3]), [None])
    y, h = with_gru(g, g.ReverseSequence(x, lengths), *[g.Cast(lengths, to=6)] * own_lengths)
    ops = check_rewrite(g.model(g.ReverseSequence(g.Squeeze(y, [1]), lengths), h), g.feeds)
    assert ops.count("ReverseSequence") == (0 if own_lengths else 2)


def test_shared_and_computed_weights():
    g = Graph()
    w, r = g.Mul(g.Tanh(g.weights(1, 5, 5)), 0.5), g.Transpose(g.weights(1, 5, 5), perm=[0, 2, 1])
    y = g.input("x", g.random(6, 2, 5))
    for _ in range(3):
        y = g.Squeeze(g.RNN(y, w, r, hidden_size=5), [1])
    model = g.model(y)
    assert check_rewrite(model, g.feeds) == ["RNNSequence"] * 3
    assert len(ort_recurrent.rewrite(model).graph.initializer) == 2


def test_names_and_metadata_are_kept_and_the_argument_is_not_changed(tmp_path):
    _, model = simple()
    model.doc_string, model.producer_name, model.model_version = "doc", "maker", 3
    helper.set_model_props(model, {"key": "value"})
    before = copy.deepcopy(model)
    onnx.save(model, path := tmp_path / "model.bin")
    rewritten = ort_recurrent.rewrite(model)
    assert model == before
    assert (
        rewritten
        == ort_recurrent.rewrite(path)
        == ort_recurrent.rewrite(str(path))
        == ort_recurrent.rewrite(path.read_bytes())
    )
    assert rewritten.graph.node[0].name == "gru"
    assert rewritten.graph.input == model.graph.input
    assert [v.name for v in rewritten.graph.output] == [v.name for v in model.graph.output]
    for field in ("doc_string", "producer_name", "model_version", "metadata_props"):
        assert getattr(rewritten, field) == getattr(model, field)


def unsorted(model):
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def opset_7_and_ir_3(model):
    model.opset_import[0].version, model.ir_version = 7, 3
    model.graph.input.extend(declare(t.name, shape=t.dims) for t in model.graph.initializer)


def wrong_value_info(model):
    model.graph.value_info.append(declare(model.graph.node[0].output[0], shape=[1, 1, "n", 5]))


def sparse_weights(model):
    dense = model.graph.initializer.pop()
    values = numpy_helper.to_array(dense).ravel()
    parts = (
        numpy_helper.from_array(values[::2], dense.name),
        numpy_helper.from_array(np.arange(0, values.size, 2)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dense.dims))


def in_a_function(model):
    node = copy.deepcopy(model.graph.node[0])
    call = helper.make_node("Layer", node.input, node.output, domain="local", size=5)
    size = next(a for a in node.attribute if a.name == "hidden_size")
    size.CopyFrom(onnx.AttributeProto(name="hidden_size", ref_attr_name="size", type=size.type))
    model.functions.append(
        helper.make_function(
            "local", "Layer", node.input, node.output, [node], model.opset_import, ["size"]
        )
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.graph.node[0].CopyFrom(call)


def after_another_domain(model):
    model.graph.node.insert(0, helper.make_node("Gelu", ["x"], ["gelu"], domain="com.microsoft"))
    model.graph.node[1].input[0] = "gelu"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def long_domain_name(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


@pytest.mark.parametrize(
    "spoil",
    [
        unsorted,
        opset_7_and_ir_3,
        wrong_value_info,
        sparse_weights,
        in_a_function,
        after_another_domain,
        long_domain_name,
    ],
)
def test_whatever_ort_takes(spoil):
    g, model = simple()
    spoil(model)
    assert "GRUSequence" in check_rewrite(model, g.feeds)


def test_in_the_branches_of_an_if():
    g, branches = Graph(), {}
    x = g.input("x", g.random(6, 2, 4))
    for name in ("then_branch", "else_branch"):
        branch = Graph(len(branches))
        branches[name] = branch.body(with_gru(branch, x)[0])
    model = g.model(g.If(g.input("flag", True), **branches))
    assert check_rewrite(model, g.feeds, g.feeds | {"flag": np.array(False)}) == [
        "If",
        "GRUSequence",
        "GRUSequence",
    ]


def test_external_data(tmp_path):
    g, model = simple()
    expected = enabled(model).run(None, g.feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(
        enabled(ort_recurrent.rewrite(tmp_path / "model.onnx")).run(None, g.feeds), expected
    )


@pytest.mark.parametrize("location", ["../secret", "link", "/absolute"])
def test_external_data_cannot_leave_the_models_folder(tmp_path, location):
    _, model = simple()
    (secret := tmp_path / "secret").write_bytes(bytes(1000))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(secret)
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(
        tensor, str(secret) if location == "/absolute" else location, 0, 240
    )
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="external data"):
        ort_recurrent.rewrite(folder / "model.onnx")


@pytest.mark.parametrize("options", [ort.SessionOptions, ort_recurrent.enable])
def test_a_model_that_ort_has_optimised(tmp_path, options):
    g, model = simple()
    settings = options()
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(model.SerializeToString(), settings)
    assert check_rewrite(onnx.load(tmp_path / "saved.onnx"), g.feeds) == ["GRUSequence"]


def test_a_failing_pass_leaves_the_model_as_it_was(monkeypatch):
    g, model = simple()
    monkeypatch.setattr("ort_recurrent.compiler.pipeline.absorb_input_layouts", lambda _: 1 / 0)
    with pytest.warns(InternalErrorWarning):
        assert ort_recurrent.rewrite(model) == model
        assert "ZeroDivisionError" in ort_recurrent.explain(model)[0].reason
        session = ort_recurrent.InferenceSession(model)
    assert_close(session.run(None, g.feeds), enabled(model).run(None, g.feeds))


def test_warnings_about_a_damaged_model_hold_no_control_characters(caplog):
    caplog.set_level("WARNING", "onnx_ir")
    g = Graph()
    model = g.model(g.Relu(g.input("x", g.random(2))))
    model.graph.node[0].input[0] = "\x1b[2Jmissing"
    ort_recurrent.explain(model)
    assert "\\x1b[2Jmissing" in caplog.records[0].getMessage()


def test_external_data_behind_links_as_a_hub_caches_it(tmp_path):
    g, model = simple()
    expected = enabled(model).run(None, g.feeds)
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(
        model, tmp_path / "blobs/a", save_as_external_data=True, location="w", size_threshold=0
    )
    (tmp_path / "blobs/b").hardlink_to(tmp_path / "blobs/w")
    (tmp_path / "snapshot/w").symlink_to("../blobs/b")
    (path := tmp_path / "snapshot/model.onnx").symlink_to("../blobs/a")
    assert_close(enabled(ort_recurrent.rewrite(path)).run(None, g.feeds), expected)
    (tmp_path / "blobs/b").write_bytes(b"cut")
    with pytest.raises(ValueError, match="'w' is too short"):
        ort_recurrent.rewrite(path)
