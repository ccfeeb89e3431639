"""`dnnpy bench --matmul --grouped`, and logs of mixtures of experts."""

import re

import numpy as np
import pytest
from bench_harness import bench, cases, problem

import dnnpy as dnn
from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.bench import drivers, runner, tune
from dnnpy.bench.problem import Skip
from dnnpy.post_ops import Binary, Glu
from dnnpy.primitives.base.primitive import Primitive

ROWS, DEPTH = "--grouped=0:3:4+0+3 7x64:3x64x8", "--grouped=1:3:4+0+3 5x7:7x8"
CASES = {
    "rows": f"--dt=bf16 --wtag=acb --bia-dt=f32 {ROWS}",
    "quantized": (
        "--dt=u8:s4:f32 --attr-scales=src:1+wei:7:f16:32x1 "
        f"--attr-zero-points=src:3:u8:1x32+wei:5:s8 {ROWS}"
    ),
    "post-ops": f"--attr-post-ops=linear:1e+06+mul:f32:1+mul:f32:0+mul:f16:3:grouped {ROWS}",
    "as many rows as groups": "--attr-post-ops=mul:f32:0+add:f32:1 --grouped=0:3:2+0+1 3x8:3x8x8",
    "runtime": f"--runtime_dims_masks=1:4 --wtag=abc --bia-dt=f32 {ROWS}",
    "along K": f"--dtag=acb --attr-post-ops=add:f32:1 {DEPTH}",
    "along a runtime K": f"--runtime_dims_masks=2:1 {DEPTH}",
}


@pytest.fixture
def logged(caplog):
    def logged(event):
        lines = [record.getMessage() for record in caplog.records]
        caplog.clear()
        return [re.sub(r",[^,]*$", ",0", line) for line in lines if f",{event}" in line]

    dnn.set_verbose("profile")
    yield logged
    dnn.set_verbose("none")


@pytest.fixture
def as_batch(tmp_path):
    def as_batch(lines):
        (tmp_path / "log").write_text("\n".join(lines))
        return f"--batch={tmp_path / 'log'}"

    return as_batch


@pytest.mark.parametrize("name", CASES)
def test_a_case_passes_and_its_log_replays(capsys, logged, as_batch, name):
    assert bench(capsys, CASES[name]).counts == {"tests": 1, "passed": 1}
    log = logged("exec,")
    assert len(log) == 1
    assert bench(capsys, as_batch(log)).counts == {"tests": 1, "passed": 1}
    assert logged("exec,") == log
    (replayed,) = cases(as_batch(log))
    assert replayed["--grouped"].sizes in ((3, 2, 2), (1, 1, 1))


@pytest.mark.parametrize("command", [ROWS, DEPTH])
def test_a_boundary_that_is_off_by_one_fails(capsys, monkeypatch, command):
    execute = Primitive.execute

    def faulty(self, stream, **args):
        args["offsets"].write(stream, np.array([4, 5, 7], np.int32))
        execute(self, stream, **args)

    monkeypatch.setattr(Primitive, "execute", faulty)
    assert bench(capsys, f"--impl=ref {command}").counts == {"tests": 1, "failed": 1}


@pytest.mark.parametrize(("command", "products"), [(ROWS, 7 * 64 * 8), (DEPTH, 5 * 7 * 8)])
def test_a_timing_has_the_real_offsets_and_operations(capsys, monkeypatch, command, products):
    bind, seen, ticks = Primitive.bind, [], iter([0.0, 0.001])

    def watched(self, **args):
        seen.append(args["offsets"].numpy().tolist())
        return bind(self, **args)

    monkeypatch.setattr(Primitive, "bind", watched)
    monkeypatch.setattr(runner, "perf_counter", lambda: next(ticks))
    line = bench(capsys, f"--impl=ref --mode=P --fix-times-per-prb=1 {command}").lines[1]
    assert f" GFLOP/s:{2 * products / 1e6:.4g} " in line and seen == [[4, 4, 7]]


def test_alternatives_hints_and_sizes():
    found = cases("--max-ops=16 --grouped=0:4:1+0+0+0:1,0:4:0+0+0+1, 1x4:4x4x4")
    assert [case["--grouped"] and case["--grouped"].ends for case in found] == [
        [1, 1, 1, 1],
        [0, 0, 0, 1],
        None,
    ]
    tensors = problem(f"--attr-post-ops=mul:f32:0+mul:f32:1+mul:f32:3:grouped {ROWS}").tensors
    assert [tensors[f"post_op_{i}"].dims for i in range(3)] == [(3, 1, 1), (7, 1), (7, 8)]
    assert [problem(DEPTH).tensors[name].tag for name in ("src", "weights")] == ["ba", "ab"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("2:2:1+1", "DIM is 0 for M, or 1 for K"),
        ("0:2", "write DIM:COUNT:SIZES"),
        ("0:3:1+1", "2 sizes are listed for 3 groups"),
        ("0:2:3+-1", "'-1' is negative"),
        ("0:2:1+5:4", "the hint, 4, is below the largest size, 5"),
    ],
)
def test_a_bad_value_is_an_error(capsys, value, message):
    report = bench(capsys, f"--grouped={value} 2x4:2x4x4")
    assert report.status == 2 and message in report.errors


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("--grouped=0:2:1+2 4x4:2x4x4", "sizes do not add up to M"),
        ("--grouped=1:2:1+2 3x4:4x4", "sizes do not add up to K"),
        ("--grouped=0:2:1+3 4x4:3x4x4", "G differs"),
        ("--grouped=0:2:1+3 4x4:4x4", "need MxK:GxKxN"),
        ("--grouped=1:2:1+3 4x4:2x4x4", "need MxK:KxN"),
        (f"--bia-dt=f32 --bia_mask=3 {ROWS}", "has the mask 2"),
        (f"--bia-dt=f32 {DEPTH}", "take no bias"),
        (f"--attr-scales=wei:0 {DEPTH}", "scales for a tensor that takes none"),
        (f"--attr-dropout=0.5 {ROWS}", "no dropout"),
        (f"--dt=f32:f32:u4 {ROWS}", "no 4-bit dst"),
        (f"--wtag=abc --runtime_dims_masks=0:1 {ROWS}", "a runtime number of groups"),
        (f"--runtime_dims_masks=2:0 {ROWS}", "masks of src and weights disagree"),
    ],
)
def test_an_invalid_case_names_its_rule(command, reason):
    with pytest.raises(Skip, match=f"invalid: .*{reason}"):
        problem(command)


def test_the_tuner_passes_over_a_grouped_matmul(capsys):
    tune.main(ROWS.split())
    assert "skipped (the tuner has no offsets" in capsys.readouterr().out


def test_a_grouped_line_of_onednn(as_batch):
    def line(src, weights, dst, attributes, shape):
        descs = f"src:f32::{src}::f0 wei:f32::{weights}::f0 dst:f32::{dst}::f0"
        return (
            f"onednn_verbose,v1,primitive,exec,cpu,matmul,ref,undef,{descs},{attributes},,{shape},1"
        )

    rows, columns = "sparse:grouped:0:3", "sparse:grouped:1:3"
    lines = [
        line(rows, "blocked:acb", rows, "", "7x64:3x64x8"),
        line(columns, rows, "blocked:abc", "", "5x7:7x8"),
        line(rows, "blocked:acb", rows, "attr-post-ops:binary_mul:f32:1", "7x64:3x64x8"),
    ]
    by_rows, along_k, ambiguous = cases(as_batch(lines))
    assert drivers.problem_of(by_rows) == problem("--wtag=acb --grouped=0:3:3+2+2 7x64:3x64x8")
    assert drivers.problem_of(along_k) == problem("--dtag=abc --grouped=1:3:3+2+2 5x7:7x8")
    assert ambiguous.skip and "by the row or the group" in ambiguous.problem


def grouped_desc(engine, columns=8, **attr):
    descs = Desc((7, 64), "f32"), Desc((3, 64, 8), "u4"), Desc((7, columns), "f32")
    return dnn.GroupedMatmulDesc(engine, *descs, attr=Attr(**attr), impl="ref")


WEIGHTS = {"weights": Quant(0b111, (32, 1))}
ROUTES = Desc((4, 2), "s32")
UNREPLAYABLE = {
    "fpmath:s8": lambda e: grouped_desc(e, fpmath="s8"),
    "attribute super-scales": lambda e: grouped_desc(e, scales=WEIGHTS, super_scales=WEIGHTS),
    "attribute mins": lambda e: grouped_desc(e, mins=WEIGHTS),
    "attribute codebooks": lambda e: grouped_desc(e, codebooks={"weights": np.arange(16.0)}),
    "attribute glu_swish": lambda e: grouped_desc(e, 4, post_ops=[Glu("swish", 1)]),
    "operand of post-op 0": lambda e: grouped_desc(
        e, post_ops=[Binary("add", Desc((3, 1, 8), "f32"))]
    ),
    "operand of post-op 1": lambda e: grouped_desc(
        e, post_ops=[Binary("add", Desc(dims, "f32")) for dims in ((3, 1), (1, 1))]
    ),
    "attribute dynamic": lambda e: dnn.ReorderDesc(
        e, Desc((4, 8), "f32"), Desc((4, 8), "s8"), Attr({"dst": Quant(1, mode="dynamic")})
    ),
    "the primitive sort_by_expert": lambda e: dnn.SortByExpertDesc(
        e, Desc((4, 8), "f32"), ROUTES, Desc((8, 8), "f32"), Desc((3,), "s32")
    ),
    "the primitive combine_experts": lambda e: dnn.CombineExpertsDesc(
        e, Desc((8, 8), "f32"), ROUTES, Desc((4, 2), "f32"), Desc((4, 8), "f32")
    ),
}


@pytest.mark.parametrize("reason", UNREPLAYABLE)
def test_what_bench_lacks_is_passed_over_by_name(engine, capsys, logged, as_batch, reason):
    UNREPLAYABLE[reason](engine).create()
    report = bench(capsys, as_batch(logged("create:")))
    assert (report.status, report.counts) == (0, {"tests": 1, "skipped": 1})
    assert reason in report.lines[1]
