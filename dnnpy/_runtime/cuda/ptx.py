"""Turns the PTX of NVIDIA's OpenCL compiler into PTX that the CUDA driver can launch."""

import re

from ..failures import BuildError

FIRST_SM_WITH_DEPENDENT_LAUNCH = 90

# OpenCL's driver passes a launch's shape in these registers: the offsets of the global ids, those
# of the group ids, and the counts of groups.
_ENVIRONMENT = (*[b"0"] * 6, b"%nctaid.x", b"%nctaid.y", b"%nctaid.z")
_ENVIRONMENT_REGISTER = re.compile(rb"%envreg(\d+)")
_ENTRY = re.compile(rb"\.entry\s[^{]*\{")

# The next kernel may start once this one's inputs are complete, and then waits at the same place.
# Other libraries' kernels count on this order.
_DEPENDENT_LAUNCH = b"\n\tgriddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;"
# A kernel may mark later places for that; see gpu/nvidia/hopper.h.
_MARKED_WAIT = re.compile(rb"//await the last kernel")

# OpenCL has no dynamic shared memory, so SHARED_ARRAY (gpu/nvidia/ptx.h) declares a stand-in.
_STAND_IN = re.compile(rb"\.shared \.align 16 \.b8 dynamic_shared\[16\]; /\* (\d+) bytes \*/")
_DYNAMIC_SHARED = rb"\g<0>\n.extern .shared .align 1024 .b8 dynamic_shared[];"


def dynamic_shared_bytes(ptx: bytes, entry: str) -> int:
    """What each launch of that kernel must ask for."""
    body = re.split(rb"\.entry\s+%b\b" % entry.encode(), ptx)[-1].partition(b".entry")[0]
    return int(found[1]) if (found := _STAND_IN.search(body)) else 0


def translate(ptx: bytes, sm: int) -> bytes:
    ptx = _ENVIRONMENT_REGISTER.sub(_replacement, ptx.rstrip(b"\0"))
    if not _ENTRY.search(ptx):
        raise BuildError("the compiler's output is not PTX with a kernel in it")
    if _STAND_IN.search(ptx):
        ptx = re.sub(rb"\.address_size \d+", _DYNAMIC_SHARED, _STAND_IN.sub(b"", ptx), count=1)
    if sm >= FIRST_SM_WITH_DEPENDENT_LAUNCH:
        places = _MARKED_WAIT if _MARKED_WAIT.search(ptx) else _ENTRY
        ptx = places.sub(lambda place: place[0] + _DEPENDENT_LAUNCH, ptx)
    return ptx


def _replacement(register: re.Match[bytes]) -> bytes:
    if int(register[1]) >= len(_ENVIRONMENT):
        raise BuildError(f"the PTX reads {register[0].decode()}, which only OpenCL's driver sets")
    return _ENVIRONMENT[int(register[1])]
