"""The translation of NVIDIA's OpenCL PTX for the CUDA driver, checked by ptxas."""

import re

import ptxas
import pytest
from runtime_harness import DATA

import dnnpy as dnn
from dnnpy._runtime.cuda.ptx import translate

# Two of dnnpy's programs as driver 580 compiled them, which clang's PTX does not resemble enough.
SAMPLES = sorted(DATA.glob("*.ptx"))


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_the_drivers_ptx_assembles_once_translated(path, sm, tmp_path):
    given = path.read_bytes().replace(b".target sm_90", b".target sm_%d" % sm)
    ptx = translate(given + b"\0", sm)
    assert b"%envreg" in given and b"%envreg" not in ptx
    assert ptx.count(b"griddepcontrol.wait") == (sm == 90) * given.count(b".entry")
    assert "registers" in ptxas.assemble_ptx(ptx, sm, tmp_path)


def test_offsets_become_zero_and_counts_the_grids():
    body = b"".join(b"mov.b32 %%r1, %%envreg%d;" % number for number in range(9))
    sources = re.findall(rb"%r1, (\S+?);", translate(b".entry k() {" + body + b"}", 80))
    assert sources == [*[b"0"] * 6, b"%nctaid.x", b"%nctaid.y", b"%nctaid.z"]


def test_every_kernel_waits_before_its_first_instruction():
    one = b".entry k(.param .u64 p)\n.reqntid 32, 1, 1\n{\nld.global.u32 %r1, [%rd1];\n}\n"
    firsts = re.findall(rb"\{\s*(\S+);", translate(b".func f()\n{\nret;\n}\n" + 2 * one, 90))
    assert firsts == [b"ret", b"griddepcontrol.wait", b"griddepcontrol.wait"]


def test_a_kernel_with_marks_waits_at_each_and_nowhere_else():
    marked = b".entry k()\n{\nfirst;\n" + 2 * b"//await the last kernel\nlater;\n" + b"}"
    waits = [b"griddepcontrol.wait", b"griddepcontrol.launch_dependents", b"later"]
    assert re.findall(rb"(\S+);", translate(marked, 90)) == [b"first", *waits, *waits]
    assert translate(marked, 89) == marked


@pytest.mark.parametrize(
    ("ptx", "message"),
    [(b".entry k() { mov.b32 %r1, %envreg12; }", "%envreg12"), (b"\x7fELF", "not PTX")],
)
def test_what_it_does_not_know_is_an_error(ptx, message):
    with pytest.raises(dnn.DeviceError, match=message):
        translate(ptx, 90)
