"""The engine: a device under a runtime."""

import functools
import os
import weakref
from collections.abc import MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.errors import DeviceError, InvalidArguments
from .interface import Backend
from .opencl.backend import OpenClBackend
from .opencl.devices import parse_selector
from .tuning import tuning_path

if TYPE_CHECKING:
    from .cuda.backend import CudaBackend

_RUNTIMES = ("opencl", "cuda")

_by_context: MutableMapping[tuple[Any, Any], "Engine"] = weakref.WeakValueDictionary()


class Engine:
    """A device with its context and compiled programs.

    `device` is "gpu", "cpu", "gpu:1", "pocl", a part of a device's name, or a pyopencl device.
    The default is DNNPY_DEVICE, else a GPU, else Intel's CPU runtime, else any.
    `runtime` is "opencl" or "cuda". The default is DNNPY_RUNTIME, else "opencl".
    """

    def __init__(self, device: Any = None, *, runtime: str | None = None) -> None:
        device, runtime = _resolved(device, runtime)
        self._adopt(
            _new_cuda_backend(device) if runtime == "cuda" else OpenClBackend.on_new_context(device)
        )

    @classmethod
    def default(cls, device: Any = None, *, runtime: str | None = None) -> "Engine":
        """Like `Engine(...)`, but made once and shared, with its programs, by all who ask."""
        device, runtime = _resolved(device, runtime)
        if isinstance(device, str):
            device = "{}:{}".format(*parse_selector(device))
        else:
            OpenClBackend.check_device(device)
        return _default_engine(device, runtime)

    @classmethod
    def from_context(cls, context: Any, device: Any = None) -> "Engine":
        """Adopts the caller's pyopencl context. `device` defaults to its first one."""
        engine = cls.__new__(cls)
        engine._adopt(OpenClBackend(context, device))
        return engine

    def _adopt(self, backend: Backend) -> None:
        self._backend = backend
        if isinstance(backend, OpenClBackend):
            _by_context.setdefault((backend.context, backend.device), self)

    @property
    def runtime(self) -> str:
        """ "opencl" or "cuda"."""
        return self._backend.runtime.lower()

    @property
    def kind(self) -> str:
        """ "gpu", "cpu" or "other"."""
        return self._backend.facts.kind

    @property
    def device(self) -> Any:
        """pyopencl's device, under either runtime."""
        return self._backend.device

    @property
    def context(self) -> Any:
        """pyopencl's context."""
        return opencl_backend(self, "engine.context").context

    @property
    def programs_built(self) -> int:
        """How many programs this engine has built, from source or from a stored binary."""
        return self._backend.programs.compiled + self._backend.programs.restored

    @property
    def programs_compiled(self) -> int:
        """How many of them it had to compile from source."""
        return self._backend.programs.compiled

    @property
    def buffers_allocated(self) -> int:
        """How many device buffers this engine has made, for memories and scratchpads."""
        return self._backend.buffers_allocated

    @property
    def tuning_file(self) -> Path:
        """Where `tune` keeps its results for this kind of device. It may not exist yet."""
        return tuning_path(self._backend.facts)

    def __repr__(self) -> str:
        facts = self._backend.facts
        runtime = ", CUDA runtime" if self.runtime == "cuda" else ""
        return f"<Engine {facts.kind}: {facts.name}, {facts.platform}{runtime}>"


def backend_of(engine: Engine) -> Backend:
    return engine._backend


def opencl_backend(engine: Engine, wanted: str) -> OpenClBackend:
    if not isinstance(backend := engine._backend, OpenClBackend):
        raise InvalidArguments(
            f"{wanted} is OpenCL's, but this engine runs on CUDA: share tensors through DLPack and "
            "streams through Stream.from_cuda, or make the engine with runtime='opencl'"
        )
    return backend


def cuda_backend(engine: Engine, wanted: str) -> "CudaBackend":
    if engine.runtime != "cuda":
        raise InvalidArguments(f"{wanted} needs an Engine(runtime='cuda'), not {engine}")
    backend: Any = engine._backend
    return backend  # type: ignore[no-any-return]


def engine_on(context: Any, device: Any) -> Engine:
    """The first engine on a pyopencl context, so that its programs are built only once."""
    key = context, device or context.devices[0]
    return _by_context.get(key) or _kept_engine(*key)


@functools.lru_cache(maxsize=8)
def _kept_engine(context: Any, device: Any) -> Engine:
    return Engine.from_context(context, device)


@functools.cache
def _default_engine(device: Any, runtime: str) -> Engine:
    return Engine(device, runtime=runtime)


def _resolved(device: Any, runtime: object) -> tuple[Any, str]:
    if device is None:
        device = os.environ.get("DNNPY_DEVICE", "")
    name, setting = "runtime", runtime
    if runtime is None:
        name, setting = "DNNPY_RUNTIME", os.environ.get("DNNPY_RUNTIME", "").strip() or "opencl"
    if not isinstance(setting, str) or setting.lower() not in _RUNTIMES:
        raise InvalidArguments(f"{name}={setting!r} is not one of {', '.join(_RUNTIMES)}")
    may_be_cuda = isinstance(device, str) and parse_selector(device)[0] not in ("cpu", "pocl")
    if setting.lower() == "cuda" and not may_be_cuda:
        if runtime is not None:
            raise InvalidArguments(f"runtime='cuda' takes a GPU such as 'gpu:0', not {device!r}")
        return device, "opencl"  # The variable is a default, for the devices that have a choice.
    return device, setting.lower()


def _new_cuda_backend(selector: str) -> Backend:
    try:
        from .cuda.backend import CudaBackend
    except ImportError as error:
        raise DeviceError(
            f"runtime 'cuda' needs NVIDIA's cuda-bindings ({error}): from dnnpy's checkout, "
            "`pip install '.[cuda]'`"
        ) from None
    return CudaBackend(selector)
