"""Verbose logs, dnnpy's and oneDNN's, read as batch files."""

import contextlib
import re
import shlex

import pytest
from bench_harness import bench, cases, listed
from hypothesis import given
from hypothesis import strategies as st
from random_cases import Cases

import dnnpy as dnn
from dnnpy.bench import drivers, options
from dnnpy.bench.problem import Skip

EXEC = "onednn_verbose,v1,primitive,exec,"
DENSE = "src:f32::blocked:ab::f0 wei:f32::blocked:ab::f0 dst:f32::blocked:ab::f0"
MATMUL = f"cpu,matmul,gemm:jit,undef,{DENSE},,,3x8:8x5,0.01"
MATMUL_CASE = "--matmul --dt=f32:f32:f32 --stag=ab --wtag=ab --dtag=ab --strides=:: 3x8:8x5"
LINES = {
    "gpu:0,matmul,jit:gemm:any,undef,src:f16::blocked:ab:80x1:f0 wei:s4:a:blocked:ba::f0 "
    "bia:f16::blocked:ab::f0_mask2 dst:f16::blocked:ab::f0,attr-scratchpad:user "
    "attr-fpmath:f16:true attr-scales:wei:3:f16:32x1 attr-zero-points:wei:0:s8 "
    "attr-post-ops:sum:2+eltwise_swish:1+binary_mul:f16:3:ab,,4x64:64x8,0.7": (
        "--dt=f16:s4:f16 --strides=80x1:: --dtag=ab --bia-dt=f16 --attr-scratchpad=user "
        "--attr-fpmath=f16 --attr-scales=wei:3:f16:32x1 --attr-zero-points=wei:0:s8 "
        "--attr-post-ops=sum:2+swish:1+mul:f16:3:ab 4x64:64x8"
    ),
    "cpu,inner_product,x,backward_weights,src_bf16::blocked:acb:f0 diff_wei_bf16:a:blocked:acb:f0 "
    "diff_bia_undef::undef::f0 diff_dst_bf16::blocked:ab:f0,,,mb2ic3iw4oc5,0.1": (
        "--ip --dir=BWD_W --dt=bf16 --stag=acb --dtag=ab mb2ic3iw4oc5"
    ),
    "cpu,reorder,jit:uni,undef,src_f32::blocked:abcd::f0 dst_f8_e4m3:p:blocked:aBcd8b::f0,"
    "attr-scales:dst:2:f32 ,,2x3x4x5,0.1": (
        "--reorder --ddt=f8_e4m3 --dtag=aBcd8b --attr-scales=dst:2 2x3x4x5"
    ),
    "cpu,concat,simple:any,undef,src:s8::blocked:ab::f0 src:s8::blocked:ba::f0 "
    "dst:u8::blocked:ab::f0,,axis:0,2x3:4x3,0.1": (
        "--concat --sdt=s8 --ddt=u8 --stag=ab:ba --dtag=ab --axis=0 2x3:4x3"
    ),
    "cpu,binary,jit:uni,undef,src:f32::blocked:ab::f0 src:s8::blocked:ab::f0 "
    "dst:f32:a:blocked:ab::f0,,alg:binary_max,2x3:1x3,0.1": (
        "--binary --alg=max --sdt=f32:s8 2x3:1x3"
    ),
    "cpu,eltwise,jit:avx2,backward_data,data:f32::blocked:ba::f0 diff:f32::blocked:ba::f0,,"
    "alg:eltwise_elu alpha:0.5 beta:0,2x3,0.1": (
        "--eltwise --dir=BWD_D --alg=elu --alpha=0.5 --tag=ba 2x3"
    ),
}


@pytest.fixture(scope="module")
def as_batch(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log"

    def as_batch(*lines):
        path.write_bytes("\r\n".join(lines).encode())
        return shlex.quote(f"--batch={path}")

    return as_batch


def problems(command):
    return list(map(drivers.problem_of, cases(command)))


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split(",")[1])
def test_a_line_of_onednn_names_its_problem(as_batch, line):
    assert problems(as_batch(EXEC + line)) == problems(LINES[line])


@pytest.mark.parametrize(
    "prefix",
    [
        "\ufeffonednn_verbose,v1,primitive,create:cache_miss,",
        "onednn_verbose,v1,1693533460193.346924,primitive,exec,",
        "dnnl_verbose,exec,",
        "[rank 0] INFO:dnnpy:dnnpy_verbose,v1,primitive,exec,",
    ],
)
def test_prefixes(as_batch, prefix):
    assert listed(as_batch(prefix + MATMUL)) == [MATMUL_CASE]


def test_a_log_runs_each_problem_once_and_skips_other_primitives(as_batch, capsys):
    log = as_batch(
        "onednn_verbose,v1,info,oneDNN v3.9.0",
        "epoch 1, loss 0.25",
        "onednn_verbose,v1,primitive,create:dispatch,matmul,cpu,matmul,brg,undef,,,,,no isa,a.c:1",
        f"onednn_verbose,v1,primitive,create:cache_miss,{MATMUL}",
        f"{EXEC}{MATMUL}5",
        f"{EXEC}cpu,softmax,jit:avx2,forward_inference,src:f32::blocked:ab::f0,,axis:1,2x3,0.1",
    )
    report = bench(capsys, f"--impl=ref {log}")
    assert report.counts == {"tests": 2, "passed": 1, "skipped": 1}
    assert report.lines[-2] == "skipped 1: out of scope: the primitive softmax"


def test_options_pass_over_a_log(as_batch):
    found = listed(f"--reorder --sdt=s8 {as_batch(EXEC + MATMUL)} 2x3")
    assert found == [MATMUL_CASE, "--reorder --sdt=s8 2x3"]


def test_a_cut_line_is_reported_with_its_number(as_batch):
    with pytest.raises(dnn.InvalidArguments, match=r"log:2: .* needs 9 fields"):
        cases(as_batch(EXEC + MATMUL, EXEC + MATMUL[:-8]))


@pytest.mark.parametrize("driver", options.DRIVERS)
def test_replaying_dnnpys_log_writes_the_same_log(as_batch, capsys, caplog, request, driver):
    def log_of(command):
        caplog.clear()
        report = bench(capsys, f"--mode=R {command}")
        assert report.status == 0, report
        lines = (record.getMessage() for record in caplog.records)
        return [re.sub(r",[^,]*$", ",0", line) for line in lines if ",exec," in line]

    request.addfinalizer(lambda: dnn.set_verbose("none"))
    dnn.set_verbose("profile_exec")
    log = log_of(" ".join(shlex.join(Cases(seed).of(driver)) for seed in range(8)))
    assert len(log) >= 4
    assert log_of(as_batch(*log)) == log


@given(st.sampled_from(list(LINES)), st.data())
def test_a_damaged_log_gives_an_error_a_skip_or_a_problem(as_batch, line, data):
    pieces = re.split(r"(\W)", EXEC + line)
    for _ in range(data.draw(st.integers(1, 3))):
        other = st.sampled_from(pieces) | st.text(max_size=3)
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(other)
    with contextlib.suppress(dnn.Error, Skip):
        assert all(found.tensors for found in problems(as_batch("".join(pieces))))
