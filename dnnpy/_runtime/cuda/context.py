"""Calls of the CUDA driver, in a GPU's primary context."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

from ..._core.errors import DeviceError
from ..failures import ForkState, driver_error

__all__ = ["Context", "checked", "driver", "failure", "gpu_names", "primary_context"]


def failure(action: str, status: Any) -> DeviceError:
    return driver_error(action, status.name, status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)


def checked(action: str, result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the call's result if it has one."""
    if result[0]:
        raise failure(action, result[0])
    return result[-1]


def gpu_names() -> list[str]:
    """In CUDA's order, which CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER set."""
    ForkState.check()
    ForkState.driver_started = True
    action = "starting CUDA"
    try:
        checked(action, driver.cuInit(0))
    except (DeviceError, RuntimeError, OSError) as error:
        raise DeviceError(f"runtime 'cuda' needs an NVIDIA GPU and its driver: {error}") from None
    count = checked(action, driver.cuDeviceGetCount())
    names = (checked(action, driver.cuDeviceGetName(256, ordinal)) for ordinal in range(count))
    return [name.partition(b"\0")[0].decode().strip() for name in names]


class Context:
    """The one that torch, CuPy and JAX use too. It is kept until the process ends."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = checked("creating a context", driver.cuDevicePrimaryCtxRetain(ordinal))
        self.id = int(self.handle)

    def attribute(self, name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked("a query", driver.cuDeviceGetAttribute(which, self.ordinal)))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Afterwards the thread has the context that it had before.

        A graph that is being captured meanwhile takes no harm from an allocation or a wait here.
        """
        ForkState.check()
        checked("entering the context", driver.cuCtxPushCurrent(self.handle))
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, before = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(before)
            driver.cuCtxPopCurrent()

    def call(self, action: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.current():
            return checked(action, function(*arguments))

    def destroy_with(self, holder: object, function: Callable[..., Any], handle: Any) -> None:
        """Calls `function(handle)` when `holder` is collected."""
        weakref.finalize(holder, self._destroy, function, handle).atexit = False

    def _destroy(self, function: Callable[..., Any], handle: Any) -> None:
        with contextlib.suppress(DeviceError):  # After a fork or a fault, nothing can be freed.
            self.call("freeing", function, handle)


primary_context = functools.cache(Context)
