"""A session over a rewritten model looks as a stock one over the original does."""

import gc
import json
import os
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from helpers import SHARED, assert_close, assert_identical, needs_shared, options
from ort_recurrent.runtime.session_options import DATA_FOLDER, config_entry
from ort_recurrent.runtime.sessions import running
from session_models import CPU, FEEDS, both_ways, gru_step, patched, save
from starts import is_rewritten, output_of, python

pytestmark = pytest.mark.usefixtures("cache")
OUTPUTS = ["scores", "h_out"]
LEVELS = ort.GraphOptimizationLevel


@pytest.fixture
def path(tmp_path):
    model = gru_step(has_free_gain=True)
    model.model_version, model.producer_name, model.domain = 0, "exporter", "org.example"
    model.doc_string, model.graph.doc_string = "a model", "a graph"
    onnx.helper.set_model_props(model, {"labels": "yes,no"})
    return save(model, tmp_path / "model.onnx")


def seen(value):
    """Return all that a program can read from one of ORT's objects, its type included."""
    if isinstance(value, list | tuple):
        return [seen(each) for each in value]
    if type(value).__module__ == "builtins" or hasattr(value, "__members__"):
        return value
    names = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    return type(value), {name: seen(getattr(value, name)) for name in names}


def description(session):
    ports = [*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()]
    return seen([ports, list(map(str, ports)), session.get_modelmeta()])


def rounded(values):
    arrays = (each.numpy() if isinstance(each, ort.OrtValue) else each for each in values)
    return [pytest.approx(array, abs=1e-5) for array in arrays]


def ort_values():
    return {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in FEEDS.items()}


def run_bound(session):
    binding = session.io_binding()
    for name, value in FEEDS.items():
        binding.bind_cpu_input(name, value)
    for name in OUTPUTS:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_async(session):
    results = queue.Queue()
    session.run_async(None, FEEDS, lambda values, *_: results.put(values), None)
    return results.get(timeout=60)


def run_vectors(session):
    core, values = ort.capi._pybind_state, ort_values()
    feeds, fetches = core.OrtValueVector(), core.OrtValueVector()
    for value in values.values():
        feeds.push_back(value._get_c_value())
    devices = [ort.OrtDevice.make("cpu", 0)._get_c_device()] * 2
    session.run_with_ortvaluevector(ort.RunOptions(), [*values], feeds, OUTPUTS, fetches, devices)
    return [fetches[index].numpy() for index in range(2)]


def fallback_after(session, method):
    getattr(session, method)()
    return session._enable_fallback


def after_set_providers(session):
    session.set_providers(CPU)
    return description(session), seen(session.get_session_options())


def assigned_providers(session):
    return {part.ep_name for part in session.get_provider_graph_assignment_info()}


def profiled_stages(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    return {event["name"] for event in events} & {"session_initialization", "model_run"}


RUNS = {
    "run": lambda session: session.run(None, FEEDS | {"gain": np.float32([3])}),
    "run_async": run_async,
    "run_with_iobinding": run_bound,
    "io_binding": run_bound,
    "run_with_ort_values": lambda session: [
        value.numpy() for value in session.run_with_ort_values(None, ort_values())
    ],
    "run_with_ortvaluevector": run_vectors,
}
# Every other method is called with no arguments.
CALLS = {
    "create_ortvalue_from_shape_and_type": lambda session: (
        session.create_ortvalue_from_shape_and_type([2], np.float32, "cpu").shape()
    ),
    "disable_fallback": lambda session: fallback_after(session, "disable_fallback"),
    "enable_fallback": lambda session: fallback_after(session, "enable_fallback"),
    "end_profiling": profiled_stages,
    "get_profiling_start_time_ns": lambda session: session.get_profiling_start_time_ns() > 0,
    "get_provider_graph_assignment_info": assigned_providers,
    "set_ep_dynamic_options": lambda session: session.set_ep_dynamic_options({"a": "b"}),
    "set_providers": after_set_providers,
    "set_tuning_results": lambda session: session.set_tuning_results([]),
}


def outcome(session, method):
    try:
        return CALLS[method](session) if method in CALLS else seen(getattr(session, method)())
    except RuntimeError as error:  # for what this build of ORT lacks
        return str(error)


@both_ways
@pytest.mark.parametrize("method", [name for name in dir(ort.InferenceSession) if name[0] != "_"])
def test_every_public_method(open_ours, method, path, tmp_path):
    def settings():
        made = options(threads=2)
        made.enable_profiling, made.profile_file_prefix = True, str(tmp_path / "profile")
        made.inter_op_num_threads = 2
        made.logid, made.execution_mode = "mine", ort.ExecutionMode.ORT_PARALLEL
        made.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return made

    for _ in ("miss", "hit"):
        stock, ours = ort.InferenceSession(path, settings()), open_ours(path, settings())
        assert is_rewritten(ours) and not is_rewritten(stock)
        if method in RUNS:
            assert rounded(RUNS[method](stock)) == RUNS[method](ours)
        else:
            assert outcome(ours, method) == outcome(stock, method)


@both_ways
@pytest.mark.parametrize("as_bytes", [False, True])
def test_sizes_follow_the_options(open_ours, as_bytes, tmp_path, monkeypatch):
    model = gru_step()
    for value in model.graph.input[:2]:
        value.type.tensor_type.shape.dim[1].denotation = "DATA_BATCH"
    given = model.SerializeToString() if as_bytes else save(model, tmp_path / "model.onnx")
    variants = [options() for _ in range(5)]
    variants[1].add_free_dimension_override_by_name("rows", 2)
    variants[2].add_free_dimension_override_by_name("rows", 3)
    variants[3].add_free_dimension_override_by_denotation("DATA_BATCH", 4)
    variants[4].graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    expected = [description(ort.InferenceSession(given, each)) for each in variants]
    assert [description(open_ours(given, each)) for each in variants] == expected
    monkeypatch.setattr(running, "stock_appearance", None)  # a hit starts no stock session
    assert [description(open_ours(given, each)) for each in variants] == expected


@both_ways
def test_sizes_that_only_orts_optimiser_finds(open_ours, tmp_path):
    model = gru_step(has_free_gain=True)
    more = onnx.parser.parse_graph("""
        more () => (float[p, q] table) <int64[2] half = {2, 3}> {
            whole = Add(half, half)
            sizes = Abs(whole)
            table = Expand(gain, sizes)
        }""")
    for part in ("node", "output", "initializer"):
        getattr(model.graph, part).extend(getattr(more, part))
    path, shapes = save(model, tmp_path / "model.onnx"), []
    for disabled in ([], ["ConstantFolding"]):
        stock = ort.InferenceSession(path, disabled_optimizers=disabled)
        assert description(open_ours(path, disabled_optimizers=disabled)) == description(stock)
        shapes.append(stock.get_outputs()[-1].shape)
    assert shapes[0] != shapes[1]


@both_ways
def test_ports_of_every_kind_of_type(open_ours):
    model = gru_step()
    more = onnx.parser.parse_graph("""
        more (optional(float[2, n]) maybe, string[1] text)
            => (seq(float[1, rows, 32]) list, float votes, bool there) {
            list = SequenceConstruct(h_out)
            flat = Flatten <axis = 2> (scores)
            votes = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (flat)
            there = OptionalHasElement(maybe)
        }""")
    more.output[1].ClearField("type")  # ORT infers a sequence of maps
    for part in ("node", "input", "output"):
        getattr(model.graph, part).extend(getattr(more, part))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    ours = open_ours(data := model.SerializeToString())
    assert is_rewritten(ours) and description(ours) == description(ort.InferenceSession(data))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [*SHARED.glob("models/*/model.onnx"), *SHARED.glob("cases/*/*/model.onnx")],
    ids=lambda model: model.parent.name,
)
def test_real_models(model):
    fixed = options()
    dims = {d.dim_param for i in onnx.load(model).graph.input for d in i.type.tensor_type.shape.dim}
    for name in dims:
        if "batch" in name.lower():
            fixed.add_free_dimension_override_by_name(name, 1)
    for settings in (options(), fixed):
        try:
            stock = ort.InferenceSession(model, settings)
        except Exception:
            stock = ort.InferenceSession(model, ort_recurrent.enable(settings))
        for open_ours in (patched, patched, ort_recurrent.InferenceSession):
            assert description(open_ours(model, settings)) == description(stock)


@needs_shared
def test_a_model_that_crashes_orts_optimiser_opens(tmp_path):
    model = onnx.load(SHARED / "models/silero-vad-6.2/model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(16000), "sr"))
    del model.graph.input[2]
    for value, sizes in zip(model.graph.input, ([1, 576], [2, 1, 128]), strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=True):
            dim.dim_value = size
    code = (
        "import sys, ort_recurrent as r; print(len(r.InferenceSession(sys.argv[1]).get_inputs()))"
    )
    assert output_of(python(code, save(model, tmp_path / "model.onnx"))) == "2"


def test_our_metadata_shows_only_if_the_model_had_it(path):
    session = ort_recurrent.InferenceSession(path)
    assert "ort_recurrent.state" in session._sess.model_meta.custom_metadata_map
    assert session.get_modelmeta().custom_metadata_map == {"labels": "yes,no"}
    stored = ort_recurrent.InferenceSession(ort_recurrent.rewrite(path), weights="int8")
    assert stored.get_modelmeta().custom_metadata_map.keys() == {"labels", "ort_recurrent.state"}


def test_what_the_getters_return_outlives_the_session(path):
    session = patched(path)
    port, metadata = session.get_outputs()[0], session.get_modelmeta()
    del session
    gc.collect()
    assert (port.name, metadata.producer_name) == ("scores", "exporter")


def test_a_rewritten_model_declares_the_sizes_that_are_proved(path):
    scores, _ = ort_recurrent.rewrite(path).graph.output
    assert [dim.dim_value or dim.dim_param for dim in scores.type.tensor_type.shape.dim] == [
        1,
        "b",
        32,
    ]


@both_ways
def test_set_providers_keeps_the_model_and_its_weights(open_ours, path):
    session = open_ours(path, weights="int8")
    before, looks = session.run(None, FEEDS), description(session)
    os.remove(path)
    with ort_recurrent.patch(weights="float16"):
        session.set_providers(CPU)
    assert_identical(session.run(None, FEEDS), before)
    session.set_providers(CPU)
    assert_identical(session.run(None, FEEDS), before)
    assert description(session) == looks and session._model_path == path

    frames = np.stack([FEEDS["frame"]] * 4)
    stream = ort_recurrent.Stream(session)
    steps = np.stack([stream.step({"frame": frame})["scores"] for frame in frames])
    assert_close([ort_recurrent.Stream(session).run({"frame": frames})["scores"]], [steps])


@both_ways
def test_set_providers_reads_the_options_again(open_ours, path):
    settings = options()
    stock, ours = ort.InferenceSession(path, settings), open_ours(path, settings)
    settings.intra_op_num_threads, settings.inter_op_num_threads = 2, 1
    settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL  # which ORT then gives up
    settings.add_session_config_entry("session.intra_op_thread_affinities", "1")
    settings.add_free_dimension_override_by_name("rows", 2)
    assert after_set_providers(ours) == after_set_providers(stock)


def test_a_stock_session_stays_so_under_a_later_patch(path):
    session = ort.InferenceSession(path)
    with ort_recurrent.patch():
        session.set_providers(CPU)
    assert not is_rewritten(session)


@both_ways
def test_orts_default_options_are_the_default(open_ours, path, monkeypatch):
    monkeypatch.setattr(ort.capi._pybind_state, "get_default_session_options", lambda: options(3))
    assert open_ours(path).get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("cause", ["contrib op", "function", "profile"])
def test_the_patch_leaves_the_options_alone(cause, tmp_path):
    model, settings = gru_step(), options()
    last = model.graph.node[-1]
    if cause == "profile":
        settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    else:
        last.domain, last.op_type = "com.microsoft" if cause == "contrib op" else "mine", "Gelu"
        model.opset_import.append(onnx.helper.make_opsetid(last.domain, 1))
    if cause == "function":
        text = '<domain: "mine", opset_import: ["" : 17]> Gelu (x) => (y) { y = Erf(x) }'
        model.functions.append(onnx.parser.parse_function(text))
    before = seen(settings)
    session = patched(model.SerializeToString(), settings)
    assert is_rewritten(session) and seen(settings) == before
    for each in (settings, session.get_session_options()):
        for entry in ("registered", "replace_standard", "only_ops"):
            assert config_entry(each, f"ort_recurrent.{entry}") is None


@both_ways
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [b"recurrence", b"scaled", b"step"])
def test_names_that_are_not_utf8(open_ours, name):
    data = gru_step().SerializeToString().replace(name, b"\xff" + name[1:])
    assert_close(open_ours(data).run(None, FEEDS), ort.InferenceSession(data).run(None, FEEDS))


NAMED_FOLDER = f"""
import sys, numpy as np, onnxruntime as ort, ort_recurrent
def run(kind):
    options = ort.SessionOptions()
    options.add_session_config_entry({DATA_FOLDER!r}, sys.argv[2])
    session = kind(sys.argv[1], options)
    feeds = dict.fromkeys(["frame", "h"], np.ones((1, 2, 32), np.float32))
    return session.run(None, feeds)[0], session
stock, _ = run(ort.InferenceSession)
ort_recurrent.patch()
for kind in (ort.InferenceSession, ort_recurrent.InferenceSession):
    ours, session = run(kind)
    assert session._ort_recurrent.running and np.allclose(ours, stock, atol=1e-5)
"""


@pytest.mark.parametrize("is_old", [False, True])
def test_external_data_comes_from_where_this_ort_reads_it(is_old, tmp_path):
    """ORT 1.25 ignores the options' folder for a model that is given by its path."""
    if is_old and not os.environ.get("OLD_PACKAGES"):
        pytest.skip("needs the oldest ORT in the folder OLD_PACKAGES")
    path = save(gru_step(), tmp_path / "own/model.onnx", is_external=True)
    save(gru_step(seed=1), tmp_path / "named/model.onnx", is_external=True)
    paths = [is_old and os.environ["OLD_PACKAGES"], os.environ.get("PYTHONPATH")]
    paths = os.pathsep.join(filter(None, paths))
    result = python(NAMED_FOLDER, path, tmp_path / "named", PYTHONPATH=paths)
    assert (result.returncode, result.stderr) == (0, "")
