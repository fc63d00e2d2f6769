"""Every example in the README, the docs and examples/ runs."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

import ops_table
from helpers import ROOT, SHARED, needs_shared
from ort_recurrent._core import supported_targets
from ort_recurrent.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = "torch|keras|faster_whisper|silero_vad|livekit|pipecat"
BLOCKS = [
    pytest.param(page, index, id=f"{page.name}-{index}")
    for page in PAGES
    for index in range(page.read_text().count("```python"))
]
COMMANDS = [
    line for page in PAGES for line in re.findall(r"^ort-recurrent .*", page.read_text(), re.M)
]


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/tagger.onnx", tmp_path / "model.onnx")
    features = np.random.default_rng(0).normal(size=(20, 1, 16))
    np.savez(tmp_path / "inputs.npz", features=features)
    (tmp_path / "app.py").write_text(
        "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    )
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "torch")


@pytest.mark.usefixtures("beside_a_model")
@pytest.mark.parametrize(("page", "index"), BLOCKS)
def test_python_block(page, index):
    """A block that imports nothing goes on from the one before."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)[: index + 1]
    first = max(i for i, block in enumerate(blocks) if "import " in block)
    code = "".join(blocks[first:])
    for module in re.findall(rf"^(?:import|from) ({OPTIONAL})", code, re.M):
        pytest.importorskip(module, exc_type=ImportError)
    for part in re.findall(r'"(enc|erb_dec|df_dec)\.onnx"', code):  # of DeepFilterNet3
        path = SHARED / "models" / f"dfn3-{part.replace('_', '-')}" / "model.onnx"
        if not path.exists():
            pytest.skip("needs ../shared")
        shutil.copy(path, f"{part}.onnx")
    exec(compile(code, page.name, "exec"), {})


@pytest.mark.usefixtures("beside_a_model")
@pytest.mark.parametrize("command", COMMANDS)
def test_command(command, cache):
    assert main(shlex.split(command)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("`", "") for heading in headings
            ]


def test_the_lines_of_c_are_the_examples():
    blocks = re.findall(r"```c\n(.*?)```", (ROOT / "docs/other-languages.md").read_text(), re.S)
    assert blocks
    assert all(block in (ROOT / "examples/voice_detection.c").read_text() for block in blocks)


def test_the_table_of_ops_is_current():
    assert ops_table.PAGE.read_text() == ops_table.current_page(), (
        "run python tests/support/ops_table.py"
    )


@pytest.mark.skipif("avx2" not in supported_targets(), reason="its plans are for AVX2")
@pytest.mark.usefixtures("beside_a_model")
def test_the_listings_in_the_architecture_are_what_its_command_prints():
    page = (ROOT / "docs/architecture.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    command = re.search(r"```sh\n(.*?)```", page, re.S)[1]
    printed = subprocess.check_output(command, shell=True, text=True)
    listings = re.findall(r"```text\n(.*?)```", page, re.S)
    assert len(listings) == 3
    for listing in listings:
        assert textwrap.indent(listing, "  ") in printed


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_files_that_the_architecture_names_exist(page):
    named = re.findall(r"`([\w/-]+\.(?:py|cc|h))`", (ROOT / "docs" / page).read_text())
    folders = "benchmarks", "csrc", "pyext", "tests"
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")]
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def example(name, *arguments):
    pytest.importorskip("soundfile")
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [(float(line.split()[0]), float(line.split()[2]), line.split()[-1]) for line in lines]


def denoised(model, samples, rate, folder, *options):
    soundfile = pytest.importorskip("soundfile")
    noisy, clean = folder / "noisy.wav", folder / "clean.wav"
    soundfile.write(noisy, samples, rate, "FLOAT")
    clean.unlink(missing_ok=True)
    command = [sys.executable, ROOT / "examples/denoise.py", model, noisy, clean, *options]
    subprocess.run(command, check=True)
    assert subprocess.run(command, capture_output=True).returncode, "it overwrote a file"
    cleaned, its_rate = soundfile.read(clean)
    assert (cleaned.shape, its_rate) == (samples.shape, rate)
    return cleaned


def on_spectra(folder, body="y = Identity(x)", inputs=""):
    text = f"g (float[1, 257, 1, 2] x {inputs}) => (float[1, 257, 1, 2] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    onnx.save(model, path := folder / "model.onnx")
    return path


@pytest.mark.parametrize(("rate", "options"), [(16000, []), (8000, []), (44100, ["--live", "7"])])
def test_denoising_keeps_the_sound_in_its_place(tmp_path, rate, options):
    model = on_spectra(tmp_path)
    seconds = np.arange(rate + 123)[:, None] / rate
    tones = np.sin(seconds * [1500, 4000]) * np.hanning(len(seconds))[:, None] / 2
    np.testing.assert_allclose(denoised(model, tones, rate, tmp_path, *options), tones, atol=1e-3)


def test_denoising_a_telephone_recording_in_which_one_cannot_seek(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    noisy, clean = tmp_path / "noisy.wav", tmp_path / "clean.wav"
    soundfile.write(noisy, np.sin(np.arange(6400) / 5) * np.hanning(6400) / 2, 8000, "GSM610")
    command = [sys.executable, ROOT / "examples/denoise.py", tmp_path / "model.onnx", noisy, clean]

    on_spectra(tmp_path, "y = Mul(x, gain)", ", float[1] gain")
    assert subprocess.run(command, capture_output=True, text=True).stderr.startswith("cannot use")
    assert not clean.exists()
    on_spectra(tmp_path)
    subprocess.run(command, check=True)
    np.testing.assert_allclose(soundfile.read(clean)[0], soundfile.read(noisy)[0], atol=0.02)
    assert len(runpy.run_path(str(ROOT / "examples/audio.py"))["read_audio"](noisy)) == 12800


@needs_shared
def test_denoising_with_gtcrn(tmp_path):
    speech, rate = pytest.importorskip("soundfile").read(SHARED / "cases/speech.wav")
    noise = np.random.default_rng(0).normal(0, speech.std(), len(speech))
    cleaned = denoised(SHARED / "models/gtcrn/model.onnx", speech + noise, rate, tmp_path)
    assert (cleaned - speech).std() < noise.std() / 2


@needs_shared
@pytest.mark.parametrize(("wav", "voices"), [([], 2), ([SHARED / "cases/speech.wav"], 1)])
def test_speaker_segmentation(wav, voices):
    arguments = *wav, "--model", SHARED / "models/pyannote-segmentation/model.onnx"
    turns = example("speaker_segmentation.py", *arguments)
    assert len({speaker for _, _, speaker in turns}) == voices
    assert turns == example("speaker_segmentation.py", *arguments, "--stock")


@pytest.mark.skipif(not importlib.util.find_spec("silero_vad"), reason="needs silero-vad")
def test_voice_detection_in_any_wav(tmp_path):
    soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    samples, _ = soundfile.read(ROOT / "examples/two_voices.wav")
    padded = soxr.resample(np.pad(samples, 32000), 16000, 44100)
    soundfile.write(tmp_path / "stereo.wav", np.stack([padded] * 2, 1), 44100, "PCM_24")
    for wav, silence in (([], 0), ([tmp_path / "stereo.wav"], 2)):
        speech = example("voice_detection.py", *wav)
        assert speech[0][0] - silence == pytest.approx(0.3, abs=0.15)
        assert speech[-1][1] - silence == pytest.approx(7.0, abs=0.3)


@pytest.mark.skipif(not importlib.util.find_spec("silero_vad"), reason="needs silero-vad")
def test_each_client_of_the_server_hears_what_one_stream_does():
    pytest.importorskip("websockets")
    alone, heard = example("voice_detection.py"), example("detection_server.py", "--clients", "3")
    assert heard == [(start, end, f"client-{i}") for i in range(3) for start, end, _ in alone]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("silero_vad"), reason="needs silero-vad")
def test_recordings_on_ray(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on the loopback address
    for name in ("a.wav", "b.wav", "c.WAV"):
        shutil.copy(ROOT / "examples/two_voices.wav", tmp_path / name)
    alone, found = example("voice_detection.py"), example("recordings_on_ray.py", tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert found == [(start, end, name) for name in names for start, end, _ in alone]
