"""What can go wrong in any driver, in the same words for every runtime."""

import os

from .._core.errors import DeviceError


class BuildError(DeviceError):
    """The driver refused a program."""

    @property
    def first_error(self) -> str:
        lines = str(self).splitlines()
        return next((line for line in lines if "error" in line.lower()), lines[0]).strip()


def driver_error(action: str, detail: object, is_memory: bool) -> DeviceError:
    cause = "the device is out of memory" if is_memory else "driver error"
    return DeviceError(f"{action} failed: {cause} ({detail})")


class ForkState:
    """Drivers do not survive a fork, so a child of a process that started one must stay out."""

    driver_started = False
    unusable = False

    @classmethod
    def check(cls) -> None:
        if cls.unusable:
            raise DeviceError(
                "this process was forked after a driver started, and drivers hang there. Use "
                "multiprocessing's 'spawn' start method, or create the first Engine after the fork"
            )

    @classmethod
    def _after_fork(cls) -> None:
        cls.unusable = cls.driver_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ForkState._after_fork)
