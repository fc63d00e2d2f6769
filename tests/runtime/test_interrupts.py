"""An exception from a signal handler gets through every clause that catches errors."""

import functools
import signal

import pytest

from ort_recurrent.base.interrupts import ignoring


def plain(number, frame):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


def one_shot(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Limit:
    def __call__(self, number, frame):
        del frame
        self.expire()

    def expire(self, *_):
        raise TimeoutError


HANDLERS = [plain, forgetful, one_shot, Limit(), Limit().expire, functools.partial(forgetful)]


@pytest.fixture
def install():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", HANDLERS)
def test_any_kind_of_handler_gets_through(install, handler):
    install(handler)
    with pytest.raises(TimeoutError), ignoring(OSError):
        signal.raise_signal(signal.SIGUSR1)


def test_it_gets_through_though_a_library_wraps_it(install):
    install(plain)
    with pytest.raises(TimeoutError), ignoring(RuntimeError):
        try:
            signal.raise_signal(signal.SIGUSR1)
        except Exception as error:
            raise RuntimeError("could not read it") from error


def test_an_ordinary_error_is_ignored_even_inside_a_handler(install, tmp_path):
    finished = []

    def reload_model(number, frame):
        with ignoring(OSError):
            (tmp_path / "absent").read_bytes()
        finished.append(number)

    install(reload_model)
    signal.raise_signal(signal.SIGUSR1)
    assert finished == [signal.SIGUSR1]
