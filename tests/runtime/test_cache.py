"""The cache: it is never stale, and whatever befalls it costs only time."""

import gc
import json
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_recurrent
from graphs import ops_in
from helpers import assert_close, assert_identical, options
from ort_recurrent import InferenceSession
from ort_recurrent.cli import main
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.runtime import library
from ort_recurrent.runtime.cache import entries as cache_entries
from ort_recurrent.runtime.cache import folder as cache_folder
from ort_recurrent.runtime.cache import keys as cache_keys
from ort_recurrent.runtime.cache import rewrites
from ort_recurrent.runtime.sessions.derived import derived_session
from starts import Lstm, is_rewritten, negation, output_of, python

pytestmark = pytest.mark.usefixtures("cache")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

LSTM, OTHER = Lstm(), Lstm(seed=1)
START = """
import sys, numpy as np, onnxruntime as ort, ort_recurrent
ort_recurrent.patch()
session = ort.InferenceSession(sys.argv[1], ort.SessionOptions())
assert session._ort_recurrent.running
print(session.run(None, {"X": np.ones((3, 2, 32), np.float32)})[0].sum())
"""


@pytest.fixture
def path(tmp_path):
    return LSTM.save(tmp_path / "model.onnx")


def check(model, lstm=LSTM, *arguments):
    session = InferenceSession(model, *arguments)
    assert is_rewritten(session)
    assert_close(session.run(None, lstm.feeds), lstm.expected)
    return session


def check_start(result):
    assert float(output_of(result)) == pytest.approx(LSTM.expected[0].sum(), abs=1e-3)


def overwrite_unnoticed(path, data):
    before = path.stat()
    assert len(data) == before.st_size and data != path.read_bytes()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_imports_neither_onnx_nor_the_pass(path, tmp_path):
    onnx.save(negation(), plain := tmp_path / "plain.onnx")
    models = path, OTHER.save(tmp_path / "other/model.onnx", is_external=True), plain
    for model in models:
        InferenceSession(model)
    code = """
import sys, onnxruntime as ort, ort_recurrent
for model in sys.argv[1:]:
    ort_recurrent.InferenceSession(model, ort.SessionOptions())
    with ort_recurrent.patch():
        ort.InferenceSession(model, ort.SessionOptions())
print(*sys.modules)
"""
    modules = output_of(python(code, *models)).split()
    assert not {"onnx", "onnx_ir", "google.protobuf", "ml_dtypes", "rich"} & set(modules)
    ours = {name.split(".")[1] for name in modules if name.startswith("ort_recurrent.")}
    assert ours == {"base", "runtime"}


def test_a_copy_of_the_file_is_a_hit(path, tmp_path, passes):
    check(path)
    check(shutil.copy(path, tmp_path / "copy.onnx"))
    assert len(passes) == 1


def test_a_model_changed_in_place(path):
    check(path)
    overwrite_unnoticed(path, OTHER.model.SerializeToString())
    check(path, OTHER)


def test_external_data_changed_in_place(tmp_path, passes):
    path = LSTM.save(tmp_path / "one/model.onnx", is_external=True)
    other = OTHER.save(tmp_path / "other/model.onnx", is_external=True)
    first = check(path)
    overwrite_unnoticed(path.with_name("data"), other.with_name("data").read_bytes())
    check(path, OTHER)
    check(other, OTHER)
    assert_close(first.run(None, LSTM.feeds), LSTM.expected)
    assert len(passes) == 2


@pytest.mark.parametrize("is_external", [False, True])
def test_a_change_during_the_pass_poisons_nothing(tmp_path, monkeypatch, is_external):
    path = LSTM.save(tmp_path / "one/model.onnx", is_external)
    other = OTHER.save(tmp_path / "other/model.onnx", is_external)
    name = "data" if is_external else "model.onnx"
    old, new = (each.with_name(name).read_bytes() for each in (path, other))
    put = cache_entries.Cache.put

    def put_after_a_change(*arguments):
        overwrite_unnoticed(path.with_name(name), new)
        return put(*arguments)

    with monkeypatch.context() as changed:
        changed.setattr(cache_entries.Cache, "put", put_after_a_change)
        InferenceSession(path)
    check(path, OTHER)
    overwrite_unnoticed(path.with_name(name), old)
    check(path)


def test_settings_and_our_version_are_in_the_key(path, passes, monkeypatch):
    for _ in range(2):
        check(path)
        small = InferenceSession(path, weights="int8").run(None, LSTM.feeds)
        kept = InferenceSession(path, weights="int8", keep_float=["cell"]).run(None, LSTM.feeds)
        assert_close(kept, LSTM.expected)
        assert not np.allclose(small[0], kept[0], atol=1e-5)
    assert len(passes) == 3
    monkeypatch.setattr(cache_keys, "_installation", lambda: "the next release")
    check(path)
    assert len(passes) == 4


def test_a_model_with_nothing_to_gain_is_not_even_read_again(tmp_path, passes, monkeypatch):
    onnx.save(negation(), path := tmp_path / "model.onnx")
    InferenceSession(path)
    InferenceSession(shutil.copy(path, tmp_path / "copy.onnx"))
    with monkeypatch.context() as changed:
        changed.setattr(rewrites, "digest_of_file", None)
        InferenceSession(path)
    assert len(passes) == 1
    check(LSTM.save(path))


def test_a_bug_is_not_remembered(path, monkeypatch):
    with monkeypatch.context() as changed, pytest.warns(RuntimeWarning, match="a bug"):
        changed.setattr("ort_recurrent.compiler.pipeline.restructure", None)
        InferenceSession(path)
    check(path)


def test_bytes_stay_off_the_disk(cache, passes):
    session = check(LSTM.model.SerializeToString())
    check(LSTM.model.SerializeToString())
    check(OTHER.model.SerializeToString(), OTHER)
    assert len(passes) == 2 and session._model_bytes is None
    check(LSTM.model)
    InferenceSession(negation().SerializeToString())
    assert derived_session(session, "same", lambda model: model)
    assert not cache.exists()


def test_it_can_be_off(path, passes, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_RECURRENT_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    check(path)
    check(path)
    assert len(passes) == 2 and os.listdir() == ["model.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="the folder is Linux's")
def test_by_default_it_is_the_users_and_private(path, monkeypatch, tmp_path):
    monkeypatch.delenv("ORT_RECURRENT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    check(path)
    folder = tmp_path / "home/ort-recurrent"
    assert list(folder.rglob("*.onnx"))
    assert not any(
        stat.S_IMODE(each.stat().st_mode) & 0o77 for each in [folder, *folder.rglob("*")]
    )


@posix
def test_an_entry_that_others_can_write_is_not_used(path, cache, passes):
    check(path)
    next(cache.rglob("*.onnx")).parent.chmod(0o777)
    check(path)
    assert len(passes) == 2


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*.onnx", "*.data", "record"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda file: os.truncate(file, 0)])
def test_a_damaged_entry_is_rebuilt(path, cache, passes, pattern, damage):
    check(path)
    for file in list(cache.rglob(pattern)):
        damage(file)
    check(path)
    check(path)
    assert len(passes) == 2 and list(cache.rglob("*.onnx"))


def test_a_folder_that_cannot_be_made(path, cache, passes):
    cache.write_text("a file")
    check(path)
    check(path)
    assert len(passes) == 1 and cache.read_text() == "a file"


@posix
def test_a_full_disk(path, cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    check_start(python(limit + START, path, PYTHONDONTWRITEBYTECODE="1"))
    assert cache.exists() and not [*cache.rglob("*.data"), *cache.glob("*.partial")]
    check(path)


@posix
def test_a_writer_that_is_killed(path, cache):
    kill = "import os; os.rename = lambda *_: os.kill(os.getpid(), 9)"
    assert python(kill + START, path).returncode == -signal.SIGKILL
    assert list(cache.glob("*.partial/*.data"))
    check(path)
    assert main(["cache", "clear"]) == 0
    assert not os.listdir(cache)


def test_eight_processes_at_once(path, cache, passes):
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: python(START, path), range(8)):
            check_start(result)
    assert len(list(cache.rglob("*.onnx"))) == 1
    check(path)
    assert not passes


def test_the_size_is_bounded_and_the_last_used_stay(tmp_path, cache, passes, monkeypatch):
    monkeypatch.setattr(cache_folder, "MAX_BYTES", 200_000)
    kept = LSTM.save(tmp_path / "kept.onnx")
    for seed in range(1, 7):
        check(kept)
        InferenceSession(Lstm(seed).save(tmp_path / "model.onnx"))
    assert len(passes) == 7
    assert sum(file.stat().st_size for file in cache.rglob("*")) <= 200_000
    large = Lstm(size=128)
    check(large.save(tmp_path / "large.onnx"), large)
    assert sum(file.stat().st_size for file in cache.rglob("*")) <= 200_000


def test_temporary_copies_neither_fill_the_cache_nor_have_it_listed(tmp_path, cache, monkeypatch):
    listings, real = [], cache_folder.list_entries
    monkeypatch.setattr(cache_folder, "list_entries", lambda at: listings.append(at) or real(at))
    monkeypatch.setattr(rewrites, "_STAMP_ENTRIES", 8)
    for number in range(60):
        onnx.save(negation(), path := tmp_path / f"{number}.onnx")
        InferenceSession(path, options())
    assert len(os.listdir(cache)) <= 9 and len(listings) < 30


def test_the_number_of_entries_is_bounded(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(cache_folder, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(cache_folder, "MAX_ENTRIES", 4)
    for seed in range(3):
        InferenceSession(Lstm(seed).save(tmp_path / "model.onnx"))
    assert len(os.listdir(cache)) == 4


@posix
@pytest.mark.parametrize("named", ["", "~/cache"])
def test_a_user_with_no_home(path, tmp_path, monkeypatch, named):
    monkeypatch.setenv("ORT_RECURRENT_CACHE", named)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    check(path)
    assert os.listdir() == ["model.onnx"]


@posix
def test_external_data_with_nowhere_to_write(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    path = LSTM.save(tmp_path / "model.onnx", is_external=True)
    check_start(python(limit + START, path, PYTHONDONTWRITEBYTECODE="1"))


@linux
def test_a_session_holds_no_descriptor_and_unmaps_its_files(path, cache):
    before = os.listdir("/proc/self/fd")
    session = check(path)
    assert os.listdir("/proc/self/fd") == before
    assert str(cache) in Path("/proc/self/maps").read_text()
    del session
    gc.collect()
    assert str(cache) not in Path("/proc/self/maps").read_text()


@linux
@pytest.mark.parametrize("place", ["memfd", "unnamed", "/dev/shm"])
def test_a_file_that_is_kept_off_the_disk_stays_off_it(place, tmp_path, cache, passes):
    if place == "/dev/shm" and rewrites.is_in_memory(tmp_path):
        pytest.skip("the cache is in memory too")
    ways = {
        "memfd": lambda: os.fdopen(os.memfd_create("model"), "wb"),
        "unnamed": lambda: tempfile.TemporaryFile(dir=tmp_path),  # noqa: SIM115
        "/dev/shm": lambda: tempfile.NamedTemporaryFile(dir=place),  # noqa: SIM115
    }
    with ways[place]() as file:
        file.write(LSTM.model.SerializeToString())
        file.flush()
        for _ in range(2):
            check(f"/proc/self/fd/{file.fileno()}")
    assert len(passes) == 1 and not cache.exists()


def test_an_installation_may_move(path, tmp_path, cache):
    for place in ("here", "there"):
        shutil.copytree(Path(ort_recurrent.__file__).parent, tmp_path / place / "ort_recurrent")
        check_start(python(START, path, PYTHONPATH=str(tmp_path / place)))
    assert len(list(cache.rglob("*.onnx"))) == 1


@posix
def test_another_users_entries_are_left_alone(path, cache, passes, monkeypatch):
    check(path)
    theirs, other_user = set(cache.iterdir()), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert not any(map(cache_entries._read_entry, theirs))
    check(path)
    assert main(["cache", "clear"]) == 0
    assert len(passes) == 2 and theirs <= set(cache.iterdir())


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_is_not_locked_out_by_its_parents_threads(path):
    session = check(path, LSTM, options())
    holds, may_end = threading.Event(), threading.Event()

    def hold():
        with library._enabling, cache_entries._memory_lock, session._ort_recurrent.running.deriving:
            holds.set()
            may_end.wait()

    (thread := threading.Thread(target=hold)).start()
    holds.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        derived = None
        try:
            check(LSTM.model.SerializeToString(), LSTM, options())
            derived = derived_session(session, "first", first_output_only)
        finally:
            os._exit(derived is None)
    may_end.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_saved_model_does_not_point_into_the_cache(path, cache, tmp_path):
    check(path)
    settings = options()
    settings.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    check(path, LSTM, settings)
    shutil.rmtree(cache)
    check(saved)


def test_the_command_shows_and_clears_only_its_own(path, cache, capsys):
    session = check(path)
    (cache / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0
    assert f"{path}" in capsys.readouterr().out
    assert main(["cache", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert (model["model"], model["outcome"]) == (str(path), "rewritten")
    assert main(["cache", "clear"]) == 0
    assert os.listdir(cache) == ["notes.txt"]
    path.unlink()
    session.set_providers(["CPUExecutionProvider"])
    assert_close(session.run(None, LSTM.feeds), LSTM.expected)


def first_output_only(model):
    assert ops_in(model) == ["LSTMSequence"]
    del model.graph.output[1:]
    return model


@pytest.mark.parametrize("is_rewritten_before", [False, True])
def test_a_derived_session_is_of_the_very_model(path, cache, is_rewritten_before):
    if is_rewritten_before:
        onnx.save(ort_recurrent.rewrite(path), path)
    settings = options(threads=2)
    session = check(path, LSTM, settings)
    settings.intra_op_num_threads = 3
    OTHER.save(path)
    shutil.rmtree(cache)
    with ThreadPoolExecutor(4) as pool:
        (derived,) = set(pool.map(derived_session, [session] * 4, "aaaa", [first_output_only] * 4))
    assert_identical(derived.run(None, LSTM.feeds), session.run(None, LSTM.feeds)[:1])
    assert derived.get_session_options().intra_op_num_threads == 2
    alive = weakref.ref(derived)
    del session, derived
    gc.collect()
    assert alive() is None


def test_a_derived_model_is_cached_by_its_key(path):
    def decline(_):
        raise Declined("no")

    derived_session(check(path), "first", first_output_only)
    assert len(derived_session(check(path), "first", decline).get_outputs()) == 1
    with pytest.raises(Declined):
        derived_session(check(path), "second", decline)
    assert derived_session(InferenceSession(negation()), "first", decline) is None


def test_a_derived_session_writes_none_of_the_callers_files(path, tmp_path, capfd):
    settings = options()
    settings.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = check(path, LSTM, settings)
    derived_session(session, "first", first_output_only)
    assert len(onnx.load(saved).graph.output) == 3
    assert [session.end_profiling()] == list(map(str, tmp_path.glob("profile*")))
    assert "overwritten" not in capfd.readouterr().err


@posix
def test_a_folder_with_an_odd_name_behind_a_link(path, tmp_path, cache):
    (real := tmp_path / "кэш folder").mkdir()
    cache.symlink_to(real)
    assert isinstance(check(path)._ort_recurrent.running.model, cache_entries.ModelOnDisk)
