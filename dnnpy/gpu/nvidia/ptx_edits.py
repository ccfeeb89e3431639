"""Changes to compiled PTX, for what OpenCL C cannot say."""

Edits = tuple[tuple[bytes, bytes], ...]

SM90A = (b".target sm_90", b".target sm_90a")
UNCOMMENT_SM90A = (b"//sm90a ", b"")
"""See hopper.h."""


def resident(groups: int) -> tuple[bytes, bytes]:
    """Gives a kernel the registers with which `groups` work-groups fit a multiprocessor."""
    return b".reqntid", b".minnctapersm %d\n.reqntid" % groups


WGMMA = (SM90A, UNCOMMENT_SM90A, resident(1))
"""setmaxnreg needs to know how many registers the kernel starts with."""
