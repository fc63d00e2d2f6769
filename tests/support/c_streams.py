"""The C API of ort_recurrent.h, through ctypes."""

import ctypes
import os
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np
from onnx import helper

import ort_recurrent

# Their places in ORT's table, which never change.
ORT_FUNCTIONS = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSession": 7,
    "CreateSessionOptions": 10,
    "SetIntraOpNumThreads": 24,
    "RegisterCustomOpsLibrary": 29,
}


class Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("data", c_void_p),
    )


class StateOptions(Structure):
    _fields_ = (
        ("pairs", POINTER(c_char_p)),
        ("pair_count", c_size_t),
        ("initial", POINTER(Tensor)),
        ("initial_count", c_size_t),
    )


class Runtime:
    def __init__(self, get_base):
        get_base.restype = c_void_p
        self.table = ctypes.CFUNCTYPE(c_void_p, c_int).from_address(get_base())(25)
        self._environment = self._create("CreateEnv", 4, b"tests")

    def _call(self, name, *arguments):
        address = c_void_p.from_address(self.table + 8 * ORT_FUNCTIONS[name]).value
        return ctypes.CFUNCTYPE(c_void_p)(address)(*arguments)

    def _create(self, name, *arguments):
        result = c_void_p()
        self.check(self._call(name, *arguments, byref(result)))
        return result

    def check(self, status):
        if status:
            raise ValueError(
                ctypes.string_at(self._call("GetErrorMessage", c_void_p(status))).decode()
            )

    def session(self, path, library=None, threads=1):
        options = self._create("CreateSessionOptions")
        self.check(self._call("SetIntraOpNumThreads", options, threads))
        if library:
            self._create("RegisterCustomOpsLibrary", options, os.fsencode(library))
        return Session(
            self, self._create("CreateSession", self._environment, os.fsencode(path), options)
        )


class Session(NamedTuple):
    runtime: Runtime
    handle: c_void_p


def _given(arrays):
    """Return the two arguments for some arrays, which the first keeps alive."""
    arrays = {name: np.array(value, order="C") for name, value in arrays.items()}
    tensors = (Tensor * len(arrays))()
    tensors.kept = arrays
    for tensor, (name, array) in zip(tensors, arrays.items(), strict=True):
        tensor.name, tensor.type = name.encode(), helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.shape, tensor.rank = (c_int64 * array.ndim)(*array.shape), array.ndim
        tensor.data = array.ctypes.data
    return tensors, c_size_t(len(arrays))


def _array_of(tensor):
    dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.type), tensor.shape[: tensor.rank]
    data = ctypes.string_at(tensor.data, int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


class _Handle:
    def __init__(self, session, state=None, initial=None):
        self._library, self._runtime = (
            ctypes.CDLL(ort_recurrent.get_library_path()),
            session.runtime,
        )
        self._handle = c_void_p()
        names = [name.encode() for pair in (state or {}).items() for name in pair]
        first = _given(initial or {})
        options = StateOptions((c_char_p * len(names))(*names), len(names) // 2, *first)
        create = self._library[f"OrtRecurrentCreate{self.KIND}"]
        create.restype = c_void_p
        table = c_void_p(session.runtime.table)
        self._runtime.check(create(table, session.handle, byref(options), byref(self._handle)))

    def __del__(self):
        self._library[f"OrtRecurrentRelease{self.KIND}"](self._handle)

    def _call(self, name, *arguments):
        function = self._library[f"OrtRecurrent{self.KIND}{name}"]
        function.restype = None if name in ("Reset", "Remove", "GetState") else c_void_p
        self._runtime.check(function(self._handle, *arguments))

    def _get(self, name, *arguments):
        tensors, count = POINTER(Tensor)(), c_size_t()
        self._call(name, *arguments, byref(tensors), byref(count))
        return {tensors[i].name.decode(): _array_of(tensors[i]) for i in range(count.value)}


class CStream(_Handle):
    KIND = "Stream"

    def step(self, inputs):
        return self._get("Step", *_given(inputs))

    def prepare(self, inputs, time_axes=None):
        answer, axes = c_int(), time_axes and (c_int * len(time_axes))(*time_axes)
        self._call("Prepare", *_given(inputs), axes, byref(answer))
        return bool(answer.value)

    def reset(self):
        self._call("Reset")

    def undo(self):
        self._call("Undo")

    def get_state(self):
        return self._get("GetState")

    def set_state(self, state):
        self._call("SetState", *_given(state))


class CPool(_Handle):
    KIND = "Pool"

    def step(self, callers, inputs):
        numbers = (c_uint64 * len(callers))(*callers)
        return self._get("Step", numbers, c_size_t(len(callers)), *_given(inputs))

    def remove(self, caller):
        self._call("Remove", c_uint64(caller))

    def get_state(self, caller):
        return self._get("GetState", c_uint64(caller))

    def set_state(self, caller, state):
        self._call("SetState", c_uint64(caller), *_given(state))
