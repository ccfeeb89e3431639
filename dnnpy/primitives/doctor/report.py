"""The whole report: the software, and then each device under each runtime."""

import argparse
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from ..._core.version import __version__
from ..._runtime.opencl.devices import find_device, selectors

_PACKAGES = ("numpy", "pyopencl", "intel-opencl-rt", "pocl-binary-distribution", "cuda-bindings")
_SETTINGS = ("DNNPY_", "OCL_ICD_VENDORS", "CL_CONFIG_", "CUDA_VISIBLE_DEVICES")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "dnnpy doctor",
        description="Checks every kernel on every device, and prints a report for a bug.",
        epilog="It exits with 0 if all is well, 1 if a check failed, and 2 if there is no device.",
    )
    parser.add_argument("devices", nargs="*", help="only these, such as gpu:0 or pocl")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for one device")
    options = parser.parse_args(argv)
    if not 0 < options.timeout <= threading.TIMEOUT_MAX:
        parser.error(f"--timeout={options.timeout} must be a number of seconds above 0")
    _print_software()
    find_device("")  # With none, this says how to get one.
    failed = []
    for selector, runtime in _devices_and_runtimes(options.devices):
        print(f"\n{selector} under {runtime}", flush=True)
        if not _examine_apart(selector, runtime, options.timeout):
            failed.append(f"{selector} under {runtime}")
    print(f"\nFAILED on {', '.join(failed)}." if failed else "\nAll is well.")
    return 1 if failed else 0


def _print_software() -> None:
    print(f"dnnpy {__version__}, Python {platform.python_version()}, {platform.platform()}")
    for name in _PACKAGES:
        print(f"  {name:26} {_version_of(name) or 'not installed'}")
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            print(f"  {name}={value}")
    sys.stdout.flush()


def _version_of(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def _devices_and_runtimes(wanted: Sequence[str]) -> Iterator[tuple[str, str]]:
    """CUDA numbers NVIDIA's GPUs alone."""
    chosen, named = [find_device(selector) for selector in wanted], selectors()
    nvidia = [device for device in named.values() if device.platform.name == "NVIDIA CUDA"]
    for selector, device in named.items():
        if device in chosen or not chosen:
            yield selector, "opencl"
            if device in nvidia and _version_of("cuda-bindings"):
                yield f"gpu:{nvidia.index(device)}", "cuda"
            elif device in nvidia:
                print("\nThe CUDA runtime is not tried: it needs dnnpy's extra `cuda`.")


def _examine_apart(selector: str, runtime: str, timeout: int) -> bool:
    """A driver that crashes or hangs takes only that process with it."""
    command = [sys.executable, "-u", "-m", f"{__package__}.examine", selector, runtime]
    # Dispatch must offer a kernel that failed before, so that it is checked again.
    settings = os.environ | {"DNNPY_CHECK_KERNELS": "0", "DNNPY_VERBOSE": ""}
    with subprocess.Popen(
        command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(timeout, give_up)
        timer.start()
        try:
            for line in process.stdout or ():
                print(line.rstrip(), flush=True)
        finally:
            timer.cancel()
    if is_late.is_set():
        print(f"  FAILED: it had not finished after {timeout} s")
    elif process.returncode < 0:
        cause = signal.strsignal(-process.returncode)
        print(f"  FAILED: the process died ({cause}). DNNPY_SKIP_IMPL can turn that kernel off")
    return process.returncode == 0
