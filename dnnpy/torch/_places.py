"""Where primitives run on torch's tensors: on a CUDA device, on the CPU, or through copies."""

import abc
import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import DeviceError, Engine, InvalidArguments, Memory, MemoryDesc, Primitive, Stream

Call = Callable[..., None]
"""It takes the tensor that holds the weights, and then an address for each argument."""

_numbers = itertools.count(1)
_chosen: "weakref.WeakValueDictionary[int, Place]" = weakref.WeakValueDictionary()


class Place(abc.ABC):
    engine: Engine
    number = 0
    """Stands for a caller's stream among an operator's arguments. 0 is the device's default."""

    @abc.abstractmethod
    def bind(self, primitive: Primitive, descs: Mapping[str, MemoryDesc]) -> Call:
        """The outputs come last in `descs`, starting with "dst"."""


class _Cuda(Place):
    """On torch's current stream, so that its ordering, allocator and graphs all hold."""

    def __init__(self, index: int) -> None:
        self.engine, self._index = Engine.default(f"gpu:{index}", runtime="cuda"), index
        self._adopted = functools.lru_cache(64)(functools.partial(Stream.from_cuda, self.engine))

    def bind(self, primitive: Primitive, descs: Mapping[str, MemoryDesc]) -> Call:
        call, adopted, index = primitive.bind_addresses(**descs), self._adopted, self._index
        # torch.cuda.current_stream() takes as long as a launch.
        current = torch._C._cuda_getCurrentRawStream

        def run(holder: torch.Tensor, *addresses: int) -> None:
            call(adopted(current(index)), *addresses)

        return run


class _Host(Place):
    def __init__(self, stream: Stream) -> None:
        self.engine, self._stream = stream.engine, stream


class _Cpu(_Host):
    def bind(self, primitive: Primitive, descs: Mapping[str, MemoryDesc]) -> Call:
        call = primitive.bind_addresses(**descs)

        def run(holder: torch.Tensor, *addresses: int) -> None:
            try:
                call(self._stream, *addresses)
            finally:  # The tensors may be freed as soon as this returns.
                self._stream.wait()

        return run


class _Copying(_Host):
    """Host tensors on a device that cannot see them. It keeps a copy of the weights."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._uploaded = WeakIdKeyDictionary()

    def bind(self, primitive: Primitive, descs: Mapping[str, MemoryDesc]) -> Call:
        outputs = list(descs)[list(descs).index("dst") :]

        def run(holder: torch.Tensor, *addresses: int) -> None:
            kept, args = self._uploaded.setdefault(holder, {}), {}
            for (name, desc), address in zip(descs.items(), addresses, strict=True):
                if name in outputs:
                    args[name] = Memory(self.engine, desc)
                elif name in kept:
                    args[name] = kept[name]
                else:
                    args[name] = Memory.from_numpy(self.engine, _bytes_at(address, desc)).view(desc)
                    if name.startswith("weights"):
                        kept[name] = args[name]
            primitive.execute(self._stream, None, **args)
            for name, address in zip(outputs, addresses[-len(outputs) :], strict=True):
                result = _bytes_at(address, descs[name])
                result[:] = args[name].view(MemoryDesc(result.shape, "u8")).numpy()

        return run


def place_of(device: torch.device, number: int = 0) -> Place:
    """Layouts say all about their bytes, so the default can stand in for a stream that is gone."""
    if device.type == "cuda":
        return _cuda_place(device.index)
    if device.type != "cpu":
        raise InvalidArguments(f"dnnpy's layers run on cuda or the cpu, not on {device}")
    return _chosen.get(number) or _default_host_place()


@functools.lru_cache(16)
def place_on(stream: Stream) -> Place:
    place = _host_place(stream)
    place.number = next(_numbers)
    _chosen[place.number] = place
    return place


_cuda_place = functools.cache(_Cuda)


@functools.cache
def _default_host_place() -> Place:
    try:
        engine = Engine.default(os.environ.get("DNNPY_DEVICE") or "cpu")
    except DeviceError:  # With no OpenCL runtime for the CPU, a GPU serves.
        engine = Engine.default()
    return _host_place(Stream(engine))


def _host_place(stream: Stream) -> Place:
    sees_host = (stream.engine.kind, stream.engine.runtime) == ("cpu", "opencl")
    return _Cpu(stream) if sees_host else _Copying(stream)


def _bytes_at(address: int, desc: MemoryDesc) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * desc.nbytes).from_address(address))
