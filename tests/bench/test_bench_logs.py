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
OLD_F32 = "src_f32::blocked:ab:f0 wei_f32::blocked:ab:f0 dst_f32::blocked:ab:f0"
OLD_INT8 = "src_u8::blocked:ab:f0 wei_s8::blocked:ab:f0 dst_s8::blocked:ab:f0"
AB = "--stag=ab --wtag=ab --dtag=ab"
OLD_LINES = {
    # 0.x
    "mkldnn_verbose,exec,reorder,undef,in:f32_nchw out:s8_nChw8c,num:1,2x16x7x7,0.4": (
        "--reorder --ddt=s8 --dtag=aBcd8b 2x16x7x7"
    ),
    "mkldnn_verbose,create,inner_product,gemm:blas,forward_inference,"
    "fsrc:nchw fwei:oihw fbia:x fdst:nc,,mb2ic36oc5,3.7": f"--ip {AB} mb2ic36oc5",
    "mkldnn_verbose,exec,eltwise,jit:avx2,forward_training,fdata:nChw8c fdiff:undef,"
    "alg:eltwise_soft_relu,mb2ic8ih3iw4,0.1": (
        "--eltwise --alg=soft_relu --alpha=1 --tag=aBcd8b 2x8x3x4"
    ),
    # 1.0
    "mkldnn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:abc:f0 "
    "dst_f32::blocked:acb:f0,num:1,2x3x4,0.1": "--reorder --dtag=acb 2x3x4",
    # 1.1 to 2.2
    f"dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,{OLD_F32},post_ops:'sum;eltwise_relu;';,,"
    "m3n5k8,0.1": f"{AB} --attr-post-ops=sum+relu 3x8:8x5",
    f"dnnl_verbose,create,cpu,matmul,ref:any,undef,{OLD_INT8},scratchpad_mode:user;oscale:0:2;"
    "zero_points:'src:0:3_wei:0:*';post_ops:'sum:0.5:u8;eltwise_bounded_relu:6:0:2;';,,"
    "3x8:8x5:3x5,0.1": (
        f"{AB} --dt=u8:s8:s8 --attr-scratchpad=user --attr-scales=wei:0:2 "
        "--attr-zero-points=src:0:3+wei:0 --attr-post-ops=sum:0.5:0:u8+clip:0:6+linear:2 3x8:8x5"
    ),
    "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,src_f32::blocked:abc:f0 wei_f32::blocked:acb:f0 "
    "bia_f32::blocked:abc:f0 dst_f32::blocked:abc:f0,,,b2m3n4k5,0.1": (
        "--stag=abc --wtag=acb --dtag=abc --bia-dt=f32 --bia_mask=4 2x3x5:2x5x4"
    ),
    f"dnnl_verbose,exec,cpu,inner_product,gemm,forward_inference,{OLD_INT8},"
    "oscale:2;post_ops:'eltwise_gelu;binary_add:f32:2;';,,mb2ic8oc3,0.1": (
        f"--ip --dir=FWD_I --dt=u8:s8:s8 {AB} --attr-scales=wei:1 "
        "--attr-post-ops=gelu_tanh+add:f32:2 mb2ic8oc3"
    ),
    "dnnl_verbose,exec,cpu,binary,jit:uni,undef,src_s8::blocked:ab:f0 src_s8::blocked:ab:f0 "
    "dst_f32::blocked:ab:f0,scales:'src:0:2_src:0:0.5';,alg:binary_add,2x3:1x3 2x3,0.1": (
        "--binary --sdt=s8 --dtag=ab --attr-scales=src:0:2+src1:0:0.5 2x3:1x3"
    ),
    # 2.3 to 2.7
    "onednn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:ab:f0 dst_s8::blocked:ba:f0,"
    "attr-oscale:0:2.00e+00 ,,2x3,0.1": "--reorder --ddt=s8 --dtag=ba --attr-scales=src:0:2 2x3",
    f"onednn_verbose,exec,cpu,matmul,brg,undef,{OLD_F32},attr-fpmath_mode:bf16 attr-oscale:2:* "
    "attr-post-ops:eltwise_logsigmoid+eltwise_hardswish ,,3x8:8x5:3x5,0.1": (
        f"{AB} --attr-fpmath=bf16 --attr-scales=wei:2 "
        "--attr-post-ops=soft_relu:-1+hardswish:0.16666667:0.5 3x8:8x5"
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
        "mkldnn_verbose,create,",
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
        f"{EXEC}cpu,shuffle,jit:avx2,forward_inference,src:f32::blocked:ab::f0,,axis:1,2x3,0.1",
    )
    report = bench(capsys, f"--impl=ref {log}")
    assert report.counts == {"tests": 2, "passed": 1, "skipped": 1}
    assert report.lines[-2] == "skipped 1: out of scope: the primitive shuffle"


def test_options_pass_over_a_log(as_batch):
    found = listed(f"--reorder --sdt=s8 {as_batch(EXEC + MATMUL)} 2x3")
    assert found == [MATMUL_CASE, "--reorder --sdt=s8 2x3"]


@pytest.mark.parametrize("whole", [EXEC + MATMUL, "dnnl_verbose,exec," + MATMUL, *OLD_LINES])
def test_a_line_cut_anywhere_is_a_skip_and_never_another_problem(as_batch, whole):
    other = EXEC + MATMUL.replace("3x8", "7x8")
    for end in range(whole.index(",") + 1, whole.rindex(",") + 1):
        for lines in ([other, whole[:end]], [other, whole[:end] + other]):
            first, cut = cases(as_batch(*lines))
            assert first.shapes == ((7, 8), (8, 5))
            assert cut.skip and cut.problem.endswith("log:2: the line is cut short")


def test_lines_that_cannot_be_replayed_are_counted_and_the_rest_run(as_batch, capsys):
    log = as_batch(
        EXEC + MATMUL.replace(",,,", ",attr-post-ops:fake_quantize,,"),
        "mkldnn_verbose,exec,concat,simple:any,undef,in:f32_nc out:f32_nc,num:2,2x6,0.1",
        "dnnl_verbose,exec," + MATMUL.replace("3x8", "*x8"),
        EXEC + MATMUL,
        EXEC + MATMUL[:-8] + "\0" * 9,
    )
    report = bench(capsys, f"--impl=ref {log}")
    assert (report.status, report.counts) == (0, {"tests": 5, "passed": 1, "skipped": 4})
    assert report.lines[-2] == "skipped 4: a line of the log cannot be replayed"
    causes = ("1: 'fake_quantize' is not", "2: .* axis", "3: .* runtime dims", "5: .* cut short")
    for cause in causes:
        assert any(re.search(f"SKIPPED .*log:{cause}", line) for line in report.lines), cause


@pytest.mark.parametrize("line", OLD_LINES, ids=range(len(OLD_LINES)))
def test_a_line_of_an_older_onednn_names_its_problem_and_runs(as_batch, capsys, line):
    assert problems(as_batch(line)) == problems(OLD_LINES[line])
    assert bench(capsys, f"--impl=ref {as_batch(line)}").counts == {"tests": 1, "passed": 1}


@pytest.mark.parametrize("driver", [name for name in options.DRIVERS if name != "sdpa"])
@pytest.mark.sampled(4)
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


@given(st.sampled_from([*(EXEC + line for line in LINES), *OLD_LINES]), st.data())
def test_a_damaged_log_gives_an_error_a_skip_or_a_problem(as_batch, line, data):
    pieces = re.split(r"(\W)", line)
    for _ in range(data.draw(st.integers(1, 3))):
        other = st.sampled_from(pieces) | st.text(max_size=3)
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(other)
    with contextlib.suppress(dnn.Error, Skip):
        assert all(found.tensors for found in problems(as_batch("".join(pieces))))
