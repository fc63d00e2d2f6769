"""Programs that use other people's libraries, and know nothing of ort-recurrent.

`library_programs.py NAME [SECONDS]` prints the results as JSON, and the time of a call if it has
SECONDS to measure that in.
"""

import json
import statistics
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

RATE, FRAME = 16000, 512
ARABIC = "ذهب الولد إلى المدرسة في الصباح وقرأ كتابا عن تاريخ المدينة ثم عاد إلى البيت مع أخيه"

# The library's job, and the scores behind its result.
Program = tuple[Callable[[], Any], list[float]]


def speech() -> np.ndarray:
    """Return a minute of two voices, with silences."""
    with wave.open(str(Path(__file__).parents[1] / "examples/two_voices.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return np.resize(np.pad(samples, RATE), 60 * RATE).astype(np.float32) / 32768


def silero_vad() -> Program:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(speech())
    scores = model.audio_forward(audio, RATE).flatten().tolist()
    return lambda: get_speech_timestamps(audio, model), scores


def faster_whisper() -> Program:
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    audio = speech()
    return lambda: get_speech_timestamps(audio), get_vad_model()(speech()).flatten().tolist()


def piper() -> Program:
    from piper.tashkeel import TashkeelDiacritizer

    diacritize = TashkeelDiacritizer()
    return lambda: diacritize(ARABIC), []


def frame_by_frame(score: Callable[[Any], Any], frames: list[Any]) -> Program:
    def scores() -> list[float]:
        return [np.asarray(score(frame)).item() for frame in frames]

    return lambda: [each > 0.5 for each in scores()], scores()


def livekit() -> Program:
    from livekit.plugins.silero.onnx_model import OnnxModel, new_inference_session

    model = OnnxModel(onnx_session=new_inference_session(force_cpu=True), sample_rate=RATE)
    return frame_by_frame(model, list(speech().reshape(-1, FRAME)))


def pipecat() -> Program:
    from pipecat.audio.vad.silero import SileroVADAnalyzer

    analyzer = SileroVADAnalyzer()
    analyzer.set_sample_rate(RATE)
    frames = (speech() * 32768).astype(np.int16).reshape(-1, FRAME)
    return frame_by_frame(analyzer.voice_confidence, [frame.tobytes() for frame in frames])


def main(name: str, seconds: str = "0") -> None:
    programs = silero_vad, faster_whisper, piper, livekit, pipecat
    job, scores = {program.__name__: program for program in programs}[name]()
    result, times = job(), []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    print(json.dumps({"result": result, "scores": scores, "time": statistics.median(times or [0])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
