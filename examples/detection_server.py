"""A voice-detection server that steps every caller who has a frame ready, and a client for it.

A client sends 32 ms of 16 kHz float32 audio in each message, and gets the chance of speech back.
With no --serve, this plays a recording from several clients at once, on the loopback address.
"""

import argparse
import asyncio
import contextlib
from pathlib import Path

import numpy as np
from audio import RATE, SAMPLE, read_audio, segments
from voice_detection import CONTEXT, FRAME, packaged_model
from websockets.asyncio.client import connect
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

import ort_recurrent

HOST = "127.0.0.1"
FRAME_BYTES = 4 * FRAME


class Detector:
    def __init__(self, model: Path) -> None:
        self.pool = ort_recurrent.StreamPool(ort_recurrent.InferenceSession(model))
        self.ready: asyncio.Queue[tuple[int, np.ndarray, asyncio.Future[float]]] = asyncio.Queue()

    async def answer(self, connection: ServerConnection) -> None:
        """A caller waits for each answer, so it is never in a step twice, or closed during one."""
        caller, window = self.pool.open(), np.zeros(CONTEXT, np.float32)
        try:
            with contextlib.suppress(ConnectionClosed):
                async for message in connection:
                    if not isinstance(message, bytes) or len(message) != FRAME_BYTES:
                        reason = f"a message must be {FRAME} float32 samples"
                        await connection.close(CloseCode.UNSUPPORTED_DATA, reason)
                        return
                    window = np.concatenate([window[-CONTEXT:], np.frombuffer(message, "<f4")])
                    chance = asyncio.get_running_loop().create_future()
                    self.ready.put_nowait((caller, window, chance))
                    await connection.send(str(await chance))
        finally:
            self.pool.close(caller)

    async def step_forever(self) -> None:
        while True:
            waiting = [await self.ready.get()]
            while not self.ready.empty():
                waiting.append(self.ready.get_nowait())
            callers, windows, chances = zip(*waiting, strict=True)
            inputs = {"input": np.stack(windows)[:, np.newaxis], "sr": np.array(RATE)}
            # A step releases the GIL, so frames for the next one arrive meanwhile.
            outputs = await asyncio.to_thread(self.pool.step, callers, inputs)
            for chance, value in zip(chances, outputs["output"], strict=True):
                chance.set_result(value.item())


async def play(port: int, samples: np.ndarray) -> np.ndarray:
    """Return the chance of speech in each frame."""
    chances = []
    async with connect(f"ws://{HOST}:{port}", proxy=None) as connection:
        for frame in np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME):
            await connection.send(frame.astype("<f4").tobytes())
            chances.append(float(await connection.recv()))
    return np.array(chances)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path, nargs="?", default=SAMPLE)
    parser.add_argument("--model", type=Path, help="by default, the silero-vad package's")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--serve", type=int, metavar="PORT", help="only serve, until interrupted")
    arguments = parser.parse_args()
    detector = Detector(arguments.model or packaged_model())
    async with asyncio.TaskGroup() as tasks:
        stepping = tasks.create_task(detector.step_forever())
        async with serve(detector.answer, HOST, arguments.serve or 0) as server:
            if arguments.serve:
                await server.serve_forever()
            port, samples = server.sockets[0].getsockname()[1], read_audio(arguments.wav)
            heard = await asyncio.gather(*(play(port, samples) for _ in range(arguments.clients)))
        stepping.cancel()
    for client, chances in enumerate(heard):
        for start, end in segments(chances > 0.5, FRAME / RATE):
            print(f"{start:7.2f} - {end:7.2f}  client-{client}")


if __name__ == "__main__":
    asyncio.run(main())
