"""Finds the OpenCL devices and picks one by name."""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Iterator

import attrs
import pyopencl as cl

from ..._core.device_facts import DeviceFacts
from ..._core.errors import DeviceError, InvalidArguments
from .. import tuning

_HOW_TO_GET_A_DEVICE = (
    "no OpenCL device was found. Install your GPU's driver, or a CPU runtime from dnnpy's "
    "checkout: `pip install '.[cpu]'` (Intel's, for any x86-64 CPU) or `pip install '.[pocl]'`"
)
_TARGETS_BELOW_AVX512 = ("core-avx2", "corei7-avx", "corei7")
_FIRST_WITH_BF16 = "2026.22"
"""The oldest release of Intel's CPU runtime that is known to compile bf16 dot products."""


class ForkState:
    """Drivers do not survive a fork, so a child of a process that started OpenCL must stay out."""

    opencl_started = False
    unusable = False

    @classmethod
    def check(cls) -> None:
        if cls.unusable:
            raise DeviceError(
                "this process was forked after OpenCL started, and drivers hang there. Use "
                "multiprocessing's 'spawn' start method, or create the first Engine after the fork"
            )

    @classmethod
    def _after_fork(cls) -> None:
        cls.unusable = cls.opencl_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ForkState._after_fork)


@contextlib.contextmanager
def device_errors(action: str) -> Iterator[None]:
    ForkState.check()
    try:
        yield
    except cl.Error as error:
        raise driver_error(action, error, isinstance(error, cl.MemoryError)) from error


def driver_error(action: str, detail: object, is_memory: bool) -> DeviceError:
    cause = "the device is out of memory" if is_memory else "driver error"
    return DeviceError(f"{action} failed: {cause} ({detail})")


def devices() -> list[cl.Device]:
    """Every device, best first: GPUs, then Intel's CPU runtime, then the rest."""
    ForkState.check()
    return list(_discover())


def selectors() -> dict[str, cl.Device]:
    """Every device under the name that `Engine` takes for it, such as `gpu:0`."""
    named: dict[str, cl.Device] = {}
    for device in devices():
        kind = _kind(device)
        named[f"{kind}:{sum(name.startswith(kind) for name in named)}"] = device
    return named


def find_device(selector: str) -> cl.Device:
    """`selector` is a kind or a part of a device's or platform's name, then maybe `:index`."""
    found = devices()
    if not found:
        raise DeviceError(_HOW_TO_GET_A_DEVICE)
    word, _, index = selector.strip().lower().partition(":")
    if index and not index.isdecimal():
        raise InvalidArguments(f"device={selector!r}: the part after ':' must be an index")
    if word in ("gpu", "cpu", "other"):
        found = [device for device in found if _kind(device) == word]
    else:
        word = word.replace("pocl", "portable computing language")
        found = [d for d in found if word in f"{d.platform.name} {d.name}".lower()]
    if int(index or 0) >= len(found):
        known = ", ".join(f"{n} ({d.name}, {d.platform.name})" for n, d in selectors().items())
        raise DeviceError(f"device={selector!r} matches no OpenCL device. There are: {known}")
    return found[int(index or 0)]


def facts_of(device: cl.Device) -> DeviceFacts:
    extensions = frozenset(device.extensions.split())
    is_nvidia = "cl_nv_device_attribute_query" in extensions
    facts = DeviceFacts(
        name=device.name.strip(),
        kind=_kind(device),
        platform=device.platform.name,
        driver=device.driver_version,
        compute_units=device.max_compute_units,
        max_work_group=device.max_work_group_size,
        local_memory=device.local_mem_size,
        max_parameter_bytes=device.max_parameter_size,
        extensions=extensions,
        vector_width=_vector_width(device),
        zen4=_kind(device) == "cpu" and _compiles_for_zen4(device),
        exact_division=bool(
            device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        ),
        nvidia_sm=10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        if is_nvidia
        else 0,
    )
    return attrs.evolve(facts, tuning=tuning.load(facts))


def _vector_width(device: cl.Device) -> int:
    """Told to compile for a CPU without AVX-512, Intel's runtime still reports the host's width."""
    is_intel_cpu = _kind(device) == "cpu" and "Intel" in device.platform.name
    if is_intel_cpu and os.environ.get("CL_CONFIG_CPU_TARGET_ARCH") in _TARGETS_BELOW_AVX512:
        return min(device.native_vector_width_float, 8)
    return device.native_vector_width_float


def _compiles_for_zen4(device: cl.Device) -> bool:
    """OpenCL has no query for this, and a compiler aborts on an instruction that it lacks."""
    if "Intel" in device.platform.name and (
        "CL_CONFIG_CPU_TARGET_ARCH" in os.environ or device.driver_version < _FIRST_WITH_BF16
    ):
        return False
    try:
        with open("/proc/cpuinfo") as file:
            first_core = set(file.read(8192).split())
    except OSError:
        return False
    return {"AuthenticAMD", "avx512_bf16"} <= first_core


def _kind(device: cl.Device) -> str:
    is_gpu, is_cpu = (device.type & kind for kind in (cl.device_type.GPU, cl.device_type.CPU))
    return "gpu" if is_gpu else "cpu" if is_cpu else "other"


@functools.cache
def _discover() -> tuple[cl.Device, ...]:
    ForkState.opencl_started = True
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    # One driver is often registered twice, by the system and by a wheel.
    distinct = {(platform.name, platform.version): platform for platform in platforms}
    found: list[cl.Device] = []
    for platform in distinct.values():
        with contextlib.suppress(cl.Error):  # One broken driver must not hide the others.
            found += platform.get_devices()

    def preference(device: cl.Device) -> tuple[bool, bool]:
        if _kind(device) == "gpu":
            return False, "cl_nv_device_attribute_query" not in device.extensions
        return True, "Intel" not in device.platform.name or _kind(device) != "cpu"

    return tuple(sorted(found, key=preference))


def _announce_intel_runtime() -> None:
    """Intel's wheel registers no driver, so the loader has to be told where it lies."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    for file in files:
        if file.name in ("libintelocl.so", "intelocl64.dll"):
            known.append(os.path.normpath(str(file.locate())))
    os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys(known))


# The loader reads its settings once, and the caller may well use pyopencl before any Engine.
_announce_intel_runtime()
