"""DNNPY_VERBOSE: which lines are on, and how they are written."""

import logging
import os
import re
import sys
import time

from .._core.errors import InvalidArguments
from .._core.version import __version__

logger = logging.getLogger("dnnpy")

_PROFILE = {"profile_create", "profile_exec"}
_LEVELS: dict[str, set[str]] = {
    **{name: {name} for name in ("check", "dispatch", *_PROFILE)},
    **{name: set() for name in ("", "0", "none", "error", "warn")},
    "1": {"profile_exec"},
    "2": _PROFILE,
    "profile": _PROFILE,
    "all": {"check", "dispatch", *_PROFILE},
}
_TEMPLATE = (
    "operation,engine,primitive,implementation,prop_kind,memory_descriptors,attributes,"
    "auxiliary,problem_desc,exec_time"
)


class _Verbose:
    """Callers test a flag before they build a line, so that being off costs one lookup."""

    def __init__(self) -> None:
        self.check = self.dispatch = self.profile_create = self.profile_exec = False
        self._filter = re.compile("")
        self._environment: str | None = None
        """DNNPY_VERBOSE as it was at the last `configure`."""
        self._announced: set[str] = set()
        self._timestamps = False

    def configure(self, setting: str) -> None:
        enabled: set[str] = set()
        pattern = ""
        for item in setting.split(","):
            name, _, value = item.strip().partition("=")
            if name.lower() == "filter":
                pattern = value
            elif name.lower() in ("none", "0"):
                enabled = set()
            elif name.lower() in _LEVELS:
                enabled |= _LEVELS[name.lower()]
            elif name.lower() != "debuginfo":
                raise InvalidArguments(
                    f"verbose setting {item!r} is not one of "
                    f"{', '.join(filter(None, _LEVELS))}, debuginfo=N, filter=REGEX"
                )
        try:
            self._filter = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidArguments(f"verbose filter={pattern!r}: {error}") from None
        for flag in _LEVELS["all"]:
            setattr(self, flag, flag in enabled)
        self._environment = os.environ.get("DNNPY_VERBOSE", "")
        self._timestamps = os.environ.get("DNNPY_VERBOSE_TIMESTAMP") == "1"
        if enabled:
            logger.setLevel(logging.INFO)
            if not logger.hasHandlers():
                logger.addHandler(logging.StreamHandler(sys.stdout))

    def configure_from_environment(self) -> None:
        setting = os.environ.get("DNNPY_VERBOSE", "")
        if setting != self._environment:
            self.configure(setting)

    def write(self, device: str, component: str, text: str) -> None:
        if not self._filter.search(component):
            return
        if not self._announced:
            logger.info("dnnpy_verbose,v1,info,dnnpy v%s", __version__)
            stamp = "timestamp," if self._timestamps else ""
            logger.info("dnnpy_verbose,v1,primitive,info,template:%s%s", stamp, _TEMPLATE)
        if device not in self._announced:
            self._announced.add(device)
            logger.info("dnnpy_verbose,v1,info,%s", device)
        stamp = f"{time.time() * 1000:.3f}," if self._timestamps else ""
        logger.info("dnnpy_verbose,v1,%sprimitive,%s", stamp, text)


verbose = _Verbose()


def set_verbose(setting: str | int) -> None:
    """Replaces the DNNPY_VERBOSE setting, as in `set_verbose("dispatch,profile")`."""
    verbose.configure(str(setting))


def warn(message: str) -> None:
    """Warnings are always logged: each says that something runs slower than it should."""
    logger.warning("dnnpy_verbose,v1,common,warn,%s", message)
