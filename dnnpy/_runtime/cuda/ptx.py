"""Turns the PTX of NVIDIA's OpenCL compiler into PTX that the CUDA driver can launch."""

import re

from ..failures import BuildError

FIRST_SM_WITH_DEPENDENT_LAUNCH = 90

# OpenCL's driver passes a launch's shape in these registers: the offsets of the global ids, those
# of the group ids, and the counts of groups.
_ENVIRONMENT = (*[b"0"] * 6, b"%nctaid.x", b"%nctaid.y", b"%nctaid.z")
_ENVIRONMENT_REGISTER = re.compile(rb"%envreg(\d+)")
_ENTRY = re.compile(rb"(\.entry\s[^)]*?)\s*(\)[^{]*\{)")

# A kernel may start before the one ahead of it ends, and first waits for that. It then lets the
# next one start. In a graph of our own it does so even before it waits, which gains 2%. Elsewhere,
# another library's kernel may count on all but the kernel ahead of it being done.
_DEPENDENT_LAUNCH = rb"""\1,
	.param .u64 is_in_own_graph
\2
	{
	.reg .u64 flag;
	.reg .pred early;
	ld.param.u64 flag, [is_in_own_graph];
	setp.ne.u64 early, flag, 0;
	@early griddepcontrol.launch_dependents;
	griddepcontrol.wait;
	griddepcontrol.launch_dependents;
	}"""


def translate(ptx: bytes, sm: int) -> bytes:
    ptx = _ENVIRONMENT_REGISTER.sub(_replacement, ptx.rstrip(b"\0"))
    if not _ENTRY.search(ptx):
        raise BuildError("the compiler's output is not PTX with a kernel in it")
    if sm >= FIRST_SM_WITH_DEPENDENT_LAUNCH:
        ptx = _ENTRY.sub(_DEPENDENT_LAUNCH, ptx)
    return ptx


def _replacement(register: re.Match[bytes]) -> bytes:
    if int(register[1]) >= len(_ENVIRONMENT):
        raise BuildError(f"the PTX reads {register[0].decode()}, which only OpenCL's driver sets")
    return _ENVIRONMENT[int(register[1])]
