"""Under `run`, and with the session option, a native host gets stock's answers and behaviour."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, branch
from helpers import assert_close, assert_same, options, stock
from native_hosts import OPTION, REPORT, both_ways, built, host, needs_hosts, write_tensors
from session_models import FEEDS, gru_step, save

pytestmark = [needs_hosts, pytest.mark.usefixtures("shared_cache")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ways_in")


@pytest.fixture
def shared_cache(folder, monkeypatch):
    monkeypatch.setenv("ORT_RECURRENT_CACHE", str(folder / "cache"))


@pytest.fixture(scope="module")
def model(folder):
    return save(gru_step(), folder / "step.onnx")


def check_like_stock(model, feeds, *settings, way, says, **more):
    expected = host(model, feeds, *[each for each in settings if each != OPTION], **more)
    ours = host(model, feeds, *settings, way=way, flags=REPORT, **more)
    assert says in ours.log
    assert_same(ours.outputs, expected.outputs, 2e-5)
    assert ours.seen["shapes"] == expected.seen["shapes"]
    return ours


@both_ways
@pytest.mark.parametrize("settings", ["", "bytes", "container", "bytes container", "sessions=3"])
def test_a_model_is_rewritten_however_it_is_loaded(model, way, settings):
    ours = check_like_stock(model, FEEDS, *settings.split(), way=way, says=": rewritten")
    assert ours.seen["shapes"] == [[1, -1, 32], [1, -1, 32]]  # of which the file says nothing


def test_a_host_need_give_no_options(model):
    check_like_stock(model, FEEDS, "no_options", way="run", says=": rewritten")


def test_a_host_may_register_the_op_library_itself(model):
    library = f"library={ort_recurrent.get_library_path()}"
    for way in "run", "option":
        check_like_stock(model, FEEDS, library, way=way, says=": rewritten")


def test_the_option_may_be_given_twice(model):
    check_like_stock(model, FEEDS, OPTION, OPTION, way="option", says=": rewritten")


@both_ways
def test_it_is_silent_unless_asked(model, way):
    assert host(model, FEEDS, way=way).log == ""


def test_the_option_tells_orts_log(model):
    assert "step.onnx: rewritten" in host(model, FEEDS, "log=1", way="option").log


@both_ways
def test_one_node_runs_on_the_hosts_own_threads(model, way):
    threads = host(model, FEEDS, "threads=4").seen["threads"]
    assert host(model, FEEDS, "threads=4", way=way).seen["threads"] == threads


def test_the_option_serves_python_too(model):
    settings = options()
    settings.register_custom_ops_library(ort_recurrent.get_library_path(rewrite=True))
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(model, settings)
    parts = session.get_provider_graph_assignment_info()
    assert [part.ep_name for part in parts] == ["OrtRecurrentExecutionProvider"]
    assert_close(session.run(None, FEEDS), stock(model).run(None, FEEDS))


def test_options_that_come_before_the_environment_are_told_so(model):
    says = "must create its environment before"
    check_like_stock(model, FEEDS, "late_environment", way="option", says=says)


@both_ways
@pytest.mark.parametrize("setter", ["weights", "external_weights"])
def test_weights_in_the_options_count(way, setter, tmp_path):
    model = save(gru_step(), tmp_path / "model.onnx", is_external=True)
    given = write_tensors(tmp_path / "given", {"weights": np.zeros((1, 96, 32), np.float32)})
    ours = check_like_stock(model, FEEDS, f"{setter}={given}", way=way, says="supply weights")
    assert not np.allclose(ours.outputs["scores"], host(model, FEEDS).outputs["scores"])


@both_ways
def test_files_that_the_options_hold_in_memory_never_reach_the_cache(way, tmp_path):
    model = save(gru_step(3), tmp_path / "own/m.onnx", is_external=True)
    save(gru_step(4), tmp_path / "secret/m.onnx", is_external=True)
    setting, cache = (
        f"file=data={tmp_path / 'secret/data'}",
        {"ORT_RECURRENT_CACHE": str(tmp_path / "cache")},
    )
    check_like_stock(model, FEEDS, setting, way=way, says="supply weights", environment=cache)
    assert not (tmp_path / "cache").exists()


@both_ways
def test_an_input_that_overrides_a_weight_counts(way, folder):
    model = save(gru_step(has_free_gain=True), folder / "gain.onnx")
    for feeds in FEEDS, FEEDS | {"gain": np.array([-3], np.float32)}:
        check_like_stock(model, feeds, way=way, says=": rewritten")


@both_ways
@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_the_optimised_model_is_saved_as_stock_would(model, way, name, tmp_path):
    check_like_stock(model, FEEDS, f"save={tmp_path / name}", way=way, says="save the optimised")
    assert_close(stock(tmp_path / name).run(None, FEEDS), stock(model).run(None, FEEDS))


@pytest.mark.parametrize(("way", "is_first"), [("run", True), ("option", True), ("option", False)])
def test_another_provider_keeps_its_nodes(way, is_first, tmp_path):
    graph = gru_step()
    graph.graph.node[-1].op_type = "Relu"
    plugin = f"plugin={built('tests/native/plugin_provider.cc', '-shared', '-fPIC')}"
    settings = [plugin] if is_first else [OPTION, plugin]
    ours = check_like_stock(
        save(graph, tmp_path / "m.onnx"), FEEDS, *settings, way=way, says="left as it is"
    )
    assert (ours.outputs["scores"] == 7).all()


@both_ways
def test_the_same_graph_with_other_external_data_is_another_model(way, tmp_path):
    models = [
        save(gru_step(seed), tmp_path / f"{seed}/m.onnx", is_external=True) for seed in (1, 2)
    ]
    assert (tmp_path / "1/m.onnx").read_bytes() == (tmp_path / "2/m.onnx").read_bytes()
    for says in ": rewritten\n", "from the cache":
        for model in models:
            check_like_stock(model, FEEDS, way=way, says=says)


@both_ways
def test_a_folder_for_external_data_is_obeyed(way, tmp_path):
    model = save(gru_step(1), tmp_path / "own/m.onnx", is_external=True)
    save(gru_step(2), tmp_path / "named/m.onnx", is_external=True)
    entry = f"config=session.model_external_initializers_file_folder_path={tmp_path / 'named'}"
    check_like_stock(model, FEEDS, "bytes", entry, way=way, says="name a folder")


@both_ways
def test_a_size_that_the_options_fix_is_reported(model, way):
    ours = check_like_stock(model, FEEDS, "size=rows=2", way=way, says="step.onnx")
    assert ours.seen["shapes"] == [[1, 2, 32], [1, 2, 32]]


@both_ways
def test_a_profile_is_one_file(model, way, tmp_path):
    host(model, FEEDS, f"profile={tmp_path / 'profile'}", way=way)
    (file,) = tmp_path.iterdir()
    assert any(event["name"] == "model_run" for event in json.loads(file.read_text()))


@both_ways
def test_a_file_in_orts_own_format_runs(model, way, tmp_path):
    host(model, FEEDS, "level=1", f"save={tmp_path / 'model.ort'}")
    check_like_stock(tmp_path / "model.ort", FEEDS, way=way, says="ort-recurrent: ")


@both_ways
@pytest.mark.parametrize("fault", ["absent", "damaged", "too new", "bad input"])
def test_an_error_is_stocks(way, fault, tmp_path):
    graph, path = gru_step(), tmp_path / "model.onnx"
    graph.opset_import[0].version = 99 if fault == "too new" else 17
    if fault != "absent":
        path.write_bytes(graph.SerializeToString()[: 500 if fault == "damaged" else None])
    feeds = FEEDS | {"h": np.zeros((1, 2, 31), np.float32)}
    ours, expected = host(path, feeds, way=way), host(path, feeds)
    assert ours.outputs is None
    assert ours.log.endswith(expected.log[expected.log.index("host: ") :])


@both_ways
def test_a_loop_that_never_ends_can_be_stopped(way, tmp_path):
    g = Graph()
    n, h = g.input("n", 2**62), g.input("h", g.random(2, 8))
    loop = g.loop(lambda b, i, h: (True, b.Tanh(b.MatMul(h, b.weights(8, 8)))), n, [h], 0)
    log = host(
        save(g.model(*loop), tmp_path / "m.onnx"), g.feeds, "stop", way=way, flags=REPORT
    ).log
    assert ": rewritten" in log
    assert "terminate" in log


@both_ways
def test_odd_ports_and_inner_graphs(way, tmp_path):
    """An input that nothing reads, one that only a branch reads, and outputs that no node gives."""
    g = Graph()
    x, inner = g.input("x", g.random(5, 1, 8)), g.input("inner", g.random(8))
    g.input("unread", g.random(2))
    y, _ = g.GRU(x, g.weights(1, 24, 8), g.weights(1, 24, 8), hidden_size=8, outputs=2)
    sides = [lambda b: [b.Add(y, inner)], lambda b: [b.Det(b.Reshape(y, [-1, 2, 2]))]]
    model = g.model(
        *branch(g, g.input("flag", True), *sides), g.weights(3), g.TopK(y, [2], outputs=2)[1]
    )
    model.graph.output.append(model.graph.input[0])
    check_like_stock(save(model, tmp_path / "m.onnx"), g.feeds, way=way, says=": rewritten")


@both_ways
def test_a_models_own_functions(way, tmp_path):
    model = gru_step()
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "Squash", "local"
    model.opset_import.add(domain="local", version=1)
    text = '<domain: "local", opset_import: ["" : 17]> Squash (x) => (y) { y = Softsign(x) }'
    model.functions.append(onnx.parser.parse_function(text))
    check_like_stock(save(model, tmp_path / "m.onnx"), FEEDS, way=way, says=": rewritten")


@both_ways
def test_a_model_that_was_rewritten_offline_runs(model, way, tmp_path):
    offline = save(ort_recurrent.rewrite(model), tmp_path / "offline.onnx")
    assert_same(host(offline, FEEDS, way=way).outputs, host(model, FEEDS).outputs, 2e-5)


def test_the_option_leaves_a_model_with_text_to_ort(tmp_path):
    model = gru_step()
    model.graph.node.append(onnx.helper.make_node("Cast", ["scores"], ["text"], to=8))
    model.graph.output.append(onnx.helper.make_tensor_value_info("text", 8, None))
    settings = options()
    settings.register_custom_ops_library(ort_recurrent.get_library_path(rewrite=True))
    session = ort.InferenceSession(model.SerializeToString(), settings)
    assert (session.run(["text"], FEEDS)[0] == stock(model).run(["text"], FEEDS)[0]).all()


@both_ways
def test_smaller_weights_are_opt_in(way, tmp_path):
    g = Graph()
    x = g.input("x", g.random(5, 1, 256))
    matrices = [g.random(1, 768, 256, scale=0.05) for _ in range(2)]
    model = save(g.model(g.GRU(x, *matrices, hidden_size=256)), tmp_path / "m.onnx")
    (expected,) = host(model, g.feeds).outputs.values()
    if way == "run":
        small = host(model, g.feeds, flags=["--weights", "int8"])
    else:
        small = host(model, g.feeds, "config=ort_recurrent.weights=int8", way=way)
    assert 1e-4 < np.abs(next(iter(small.outputs.values())) - expected).max() < 0.05
    assert_close(list(host(model, g.feeds, way=way).outputs.values()), [expected])
