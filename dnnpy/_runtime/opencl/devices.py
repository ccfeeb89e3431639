"""Finds the OpenCL devices and picks one by name."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path

import attrs
import pyopencl as cl

from ..._core.device_facts import DeviceFacts
from ..._core.errors import DeviceError, InvalidArguments
from .. import tuning
from ..failures import ForkState, driver_error
from . import cpu

_HOW_TO_GET_A_DEVICE = (
    "no OpenCL device was found. Install your GPU's driver, or a CPU runtime from dnnpy's "
    "checkout: `pip install '.[cpu]'` (Intel's, for any x86-64 CPU) or `pip install '.[pocl]'`"
)
NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_NVIDIA_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")
_SUB_GROUP_SIZES_INTEL = 0x4108


@contextlib.contextmanager
def device_errors(action: str) -> Iterator[None]:
    ForkState.check()
    try:
        yield
    except cl.Error as error:
        raise driver_error(action, error, isinstance(error, cl.MemoryError)) from error


def new_context(device: cl.Device, action: str) -> cl.Context:
    with device_errors(action):
        try:
            return cl.Context([device])
        except cl.Error as error:
            # NVIDIA's driver blames the host's memory when it is the GPU's that is short.
            if "OUT_OF_HOST_MEMORY" in str(error) and "NVIDIA" in device.vendor:
                need = f"NVIDIA's OpenCL needs about 0.5 GB of the GPU to start; {error}"
                raise driver_error(action, need, is_memory=True) from error
            raise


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


def parse_selector(selector: str) -> tuple[str, int]:
    """`selector` is a kind or a part of a device's or platform's name, then maybe `:index`."""
    word, _, index = selector.strip().lower().partition(":")
    if index and not index.isdecimal():
        raise InvalidArguments(f"device={selector!r}: the part after ':' must be an index")
    return word, int(index or 0)


def find_device(selector: str) -> cl.Device:
    found = devices()
    if not found:
        raise DeviceError(_HOW_TO_GET_A_DEVICE)
    word, index = parse_selector(selector)
    if word in ("gpu", "cpu", "other"):
        found = [device for device in found if _kind(device) == word]
    else:
        word = word.replace("pocl", "portable computing language")
        found = [d for d in found if word in f"{d.platform.name} {d.name}".lower()]
    if index >= len(found):
        known = ", ".join(f"{n} ({d.name}, {d.platform.name})" for n, d in selectors().items())
        raise DeviceError(f"device={selector!r} matches no OpenCL device. There are: {known}")
    return found[index]


def nvidia_device(name: str, pci_bus: int) -> cl.Device:
    """What compiles for a GPU that CUDA has found. Asking for it makes no context."""
    alike = [d for d in devices() if has_nvidia_driver(d) and d.name.strip() == name]
    if not alike:
        raise DeviceError(
            f"NVIDIA's OpenCL compiler, which builds dnnpy's kernels, was not found for {name}. "
            f"Install the part of the driver that has {NVIDIA_LIBRARY} (Debian: nvidia-opencl-icd; "
            "Ubuntu: libnvidia-compute-*), or start the container with "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        )
    return next((device for device in alike if device.pci_bus_id_nv == pci_bus), alike[0])


def facts_of(device: cl.Device) -> DeviceFacts:
    extensions = frozenset(device.extensions.split())
    is_nvidia = has_nvidia_driver(device)
    version = re.search(r"CUDA (\d+)\.(\d+)", device.platform.version) if is_nvidia else None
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
        vector_width=cpu.vector_width(device),
        cpu_features=cpu.features(device),
        exact_division=bool(
            device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        ),
        nvidia_sm=10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        if is_nvidia
        else 0,
        cuda_version=(int(version[1]), int(version[2])) if version else (0, 0),
        least_subgroup=_least_subgroup(device)
        if "cl_intel_required_subgroup_size" in extensions
        else 0,
    )
    return attrs.evolve(facts, tuning=tuning.load(facts))


def has_nvidia_driver(device: cl.Device) -> bool:
    """PoCL's CUDA device answers NVIDIA's queries too, but has another compiler and binaries."""
    return device.platform.name == "NVIDIA CUDA"


def _least_subgroup(device: cl.Device) -> int:
    """pyopencl does not know this query, so it goes to the loader that pyopencl is linked to."""
    loader = ctypes.CDLL("OpenCL" if os.name == "nt" else cl._cl.__file__)
    sizes = (ctypes.c_size_t * 16)()
    handle, room = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(ctypes.sizeof(sizes))
    loader.clGetDeviceInfo(handle, _SUB_GROUP_SIZES_INTEL, room, sizes, None)
    return min(filter(None, sizes), default=0)


def _kind(device: cl.Device) -> str:
    is_gpu, is_cpu = (device.type & kind for kind in (cl.device_type.GPU, cl.device_type.CPU))
    return "gpu" if is_gpu else "cpu" if is_cpu else "other"


@functools.cache
def _discover() -> tuple[cl.Device, ...]:
    ForkState.driver_started = True
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    # One driver is often registered twice, by the system and by a wheel. But Intel's gives each
    # family of GPUs a platform of the same name, so the devices must be the same too.
    distinct: dict[tuple[str, ...], list[cl.Device]] = {}
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # One broken driver must not hide the others.
            own = platform.get_devices()
            distinct[(platform.name, platform.version, *(device.name for device in own))] = own
    found = [device for own in distinct.values() for device in own]

    def preference(device: cl.Device) -> tuple[bool, bool]:
        if _kind(device) == "gpu":
            return False, not has_nvidia_driver(device)
        return True, "Intel" not in device.platform.name or _kind(device) != "cpu"

    return tuple(sorted(found, key=preference))


def _intel_libraries() -> list[str]:
    """Intel's wheel registers no driver."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    names = ("libintelocl.so", "intelocl64.dll")
    return [os.path.normpath(str(file.locate())) for file in files if file.name in names]


def _nvidia_libraries() -> list[str]:
    """Containers often get NVIDIA's library without the file that registers it."""
    if not any(map(os.path.exists, _NVIDIA_DEVICE_FILES)):
        return []
    chosen = os.environ.get("OCL_ICD_VENDORS")
    if chosen:  # Whoever names drivers wants only those.
        is_settled = not os.path.isdir(chosen) or any(Path(chosen).glob("*.icd"))
    else:
        is_settled = any(Path("/etc/OpenCL/vendors").glob("*nvidia*.icd"))
    return [] if is_settled else [NVIDIA_LIBRARY]


def _announce_unregistered_drivers() -> None:
    if libraries := [*_intel_libraries(), *_nvidia_libraries()]:
        known = filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep))
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys([*known, *libraries]))


# The loader reads its settings once, and the caller may well use pyopencl before any Engine.
_announce_unregistered_drivers()
