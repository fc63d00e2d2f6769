"""Runs checks in other processes, so that a crash or a hang costs only its own graph."""

import multiprocessing
import signal
from multiprocessing.connection import wait

from random_graphs.checking import Result

SECONDS_PER_GRAPH = 120


def _serve(check, connection):
    while task := connection.recv():
        signal.alarm(SECONDS_PER_GRAPH)  # with no handler, this ends even a hang in C++
        result = check(*task)
        signal.alarm(0)
        connection.send(result)


class _Worker:
    def __init__(self, check):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(check, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, task):
        """A task of None ends the process."""
        self.task = task
        self.connection.send(task)

    def death(self):
        self.process.join()
        code = self.process.exitcode
        cause = signal.Signals(-code).name if code < 0 else f"status {code}"
        return Result(*self.task, "failed", detail=f"the process ended with {cause}")


def results_of(check, tasks, jobs):
    """Yield ``check(family, seed)`` for each task, as they finish."""
    waiting, busy, idle = list(tasks)[::-1], {}, []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            worker = idle.pop() if idle else _Worker(check)
            worker.give(waiting.pop())
            busy[worker.connection] = worker
        for connection in wait(list(busy)):
            worker = busy.pop(connection)
            try:
                result = connection.recv()
                idle.append(worker)
            except (EOFError, ConnectionResetError):
                result = worker.death()
            yield result
    for worker in idle:
        worker.give(None)
        worker.process.join()
