"""Programs on sherpa-onnx, which know nothing of ort-recurrent.

Usage: sherpa_programs.py TASK MODEL SOUND SECONDS RESULT. It prints the least time that the task
took for the whole sound, and saves its answer.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx

RATE = 16000
Task = Callable[[np.ndarray], Any]


def detection(model: str) -> Task:
    config = sherpa_onnx.VadModelConfig()
    config.silero_vad.model = model
    detector = sherpa_onnx.VoiceActivityDetector(config, buffer_size_in_seconds=100)

    def segments(sound: np.ndarray) -> list[tuple[int, int]]:
        detector.reset()
        for frame in sound[: len(sound) // 512 * 512].reshape(-1, 512):
            detector.accept_waveform(frame)
        found = []
        while not detector.empty():
            found.append((detector.front.start, len(detector.front.samples)))
            detector.pop()
        return found

    return segments


def denoising(model: str) -> Task:
    config = sherpa_onnx.OfflineSpeechDenoiserConfig()
    config.model.gtcrn.model = model
    denoiser = sherpa_onnx.OfflineSpeechDenoiser(config)
    return lambda sound: denoiser(sound, RATE).samples


def recognition(model: str) -> Task:
    names = "tokens.txt", "model.onnx", "decoder.onnx", "joiner.onnx"
    files = (str(Path(model).with_name(name)) for name in names)
    recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(*files, num_threads=1)

    def text(sound: np.ndarray) -> list[int]:
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, sound)
        stream.input_finished()
        while recognizer.is_ready(stream):
            recognizer.decode_stream(stream)
        return list(recognizer.get_result(stream).encode())

    return text


TASKS = {"detection": detection, "denoising": denoising, "recognition": recognition}

if __name__ == "__main__":
    name, model, sound_file, seconds, result_file = sys.argv[1:]
    task, sound, times = TASKS[name](model), np.load(sound_file), []
    while len(times) < 2 or sum(times) < float(seconds):
        start = time.perf_counter()
        answer = task(sound)
        times.append(time.perf_counter() - start)
    np.save(result_file, answer)
    print(min(times))
