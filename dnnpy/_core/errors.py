"""The exceptions that dnnpy raises, and its warnings."""

import inspect
import warnings
from collections.abc import Hashable

_warned: dict[object, object] = {}


class Error(Exception):
    """The base of every dnnpy error."""


class InvalidArguments(Error, ValueError):
    """The request is malformed."""


class Unimplemented(Error):
    """The request is well formed, but no kernel serves it on this device."""


class DeviceError(Error):
    """The driver is missing, or it failed."""


class PerformanceWarning(UserWarning):
    """A large problem runs on a kernel that is far slower than the device can be."""


class KernelCheckWarning(RuntimeWarning):
    """On a kind of device where it had never been run, a kernel did not pass its check."""


def warn_once(category: type[Warning], cause: Hashable, message: str) -> None:
    """Warns at the first line outside dnnpy, unless this process has warned of the same cause."""
    if _warned.setdefault((category, cause), token := object()) is not token:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("dnnpy."):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, category, stacklevel=level)
    except Warning:  # A filter has made it an error, and an error is raised every time.
        del _warned[category, cause]
        raise


def require_instance(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        package = expected.__module__.partition(".")[0]
        raise InvalidArguments(
            f"{name} must be a {package}.{expected.__name__}, not {type(value).__name__}"
        )
