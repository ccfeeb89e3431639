"""`dnnpy bench` on a device: its report, its modes, and the faults that it must catch."""

import contextlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from bench_harness import bench, problem
from random_cases import Cases

import dnnpy as dnn
from dnnpy.bench import drivers, fill, jobs, layouts, library, options, reference, runner, script
from dnnpy.bench.problem import Skip, Tensor
from dnnpy.primitives.base.primitive import Primitive

SMALL = "--impl=ref 3x8:8x5"


def after_execute(monkeypatch, damage):
    """Plants a fault: `damage` edits dst's bytes after each execution."""
    execute = Primitive.execute

    def faulty(self, stream, **args):
        execute(self, stream, **args)
        size = args["dst"]._placement.buffer.size
        whole = args["dst"].view(dnn.MemoryDesc((size,), "u8"))
        damage(raw := whole.numpy())
        whole.write(stream, raw)

    monkeypatch.setattr(Primitive, "execute", faulty)


def flip(byte):
    def damage(raw):
        raw[byte] ^= 1

    return damage


def test_the_report_of_the_real_command():
    command = f"-m dnnpy bench --matmul --max-ops=1e3 {SMALL} 2x3:4x5 99x99:99x99"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[1:] == [
        "1/2 PASSED (generic:gemm:ref) --matmul --impl=ref 3x8:8x5",
        "2/2 SKIPPED (invalid: K differs between src and weights) --matmul --impl=ref 2x3:4x5",
        "left out by --max-ops: 1",
        "skipped 1: invalid: K differs between src and weights",
        "tests:2 passed:1 skipped:1 unimplemented:0 failed:0",
    ]


@pytest.mark.parametrize("driver", options.DRIVERS)
@pytest.mark.sampled(4)
def test_random_cases_pass(capsys, driver):
    count = 16 if driver == "matmul" else 8
    report = bench(capsys, " ".join(shlex.join(Cases(seed).of(driver)) for seed in range(count)))
    assert report.status == 0, "\n".join(report.lines)
    assert report.counts["passed"] >= count / 2


@pytest.mark.parametrize("driver", options.DRIVERS)
def test_the_library_takes_every_case_that_the_driver_calls_valid(engine, driver):
    described = []
    for seed in range(100):
        (case,), _, _ = script.parse(Cases(seed).of(driver)).select()
        with contextlib.suppress(Skip):
            described.append(library.describe(engine, drivers.problem_of(case)))
    assert len(described) > 50


@pytest.mark.parametrize(
    ("command", "byte", "message"),
    [
        (SMALL, 4 * 7, "1 of 15 values of dst are wrong: [1, 2] is"),
        (SMALL, 4 * 15, "dst: written past its end"),
        (f"--strides=::6x1 {SMALL}", 4 * 5, "dst: a gap between strides was written"),
        ("--reorder --dtag=aB4b 2x3", 4 * 3, "dst: padding is not zero"),
        ("--ip --dt=bf16 --impl=ref ic8oc5", 0, "1 of 10 values"),
        ("--concat --sdt=s8 2x3:2x4", 13, "[1, 6] is"),
        ("--binary --sdt=s8 --ddt=s8 2x3:2x1", 0, "[0, 0] is"),
        ("--eltwise --alg=tanh 2x3", 1, "[0, 0] is"),
        ("--sdpa --impl=ref 1x1x2x4:1x1x4x3:1x1x3x4", 4 * 5 + 2, "[0, 0, 1, 1] is"),
    ],
)
def test_one_wrong_bit_fails_and_the_reproducer_repeats_it(
    capsys, monkeypatch, command, byte, message
):
    assert bench(capsys, f"--seed=5 {command}").counts == {"tests": 1, "passed": 1}
    after_execute(monkeypatch, flip(byte))
    report = bench(capsys, f"--seed=5 {command}")
    assert (report.status, report.counts) == (1, {"tests": 1, "failed": 1})
    assert message in report.lines[1]
    assert bench(capsys, report.lines[1].partition(") python -m dnnpy bench ")[2]) == report


def test_a_kernel_that_writes_nothing_fails(capsys, monkeypatch):
    monkeypatch.setattr(Primitive, "execute", lambda *args, **kwargs: None)
    assert "15 of 15 values of dst are wrong" in bench(capsys, SMALL).lines[1]


@pytest.mark.parametrize(
    "name", ["bias", "src_scales", "weights_scales", "weights_zero_points", "post_op_0"]
)
def test_the_data_show_a_side_tensor_read_in_the_wrong_order(stream, rng, name):
    case = problem(
        "--dt=u8:s4:s8 --bia-dt=f32 --attr-scales=src:3:f16:1x32+wei:3:f16:32x1 "
        "--attr-zero-points=wei:3:s4:32x1 --attr-post-ops=add:s8:2 4x256:256x16"
    )
    data = fill.fill(case, rng)
    descriptor = library.describe(stream.engine, case, "ref")
    primitive, arguments = descriptor.create(), library.Arguments(stream, case, descriptor)
    assert not reference.mismatches(case, data, arguments.outputs_for(primitive, data))
    shifted = data | {name: np.roll(data[name], 1)}
    assert reference.mismatches(case, data, arguments.outputs_for(primitive, shifted))


@pytest.mark.parametrize(
    ("error", "status"),
    [(dnn.Unimplemented, "unimplemented"), (dnn.InvalidArguments, "failed"), (KeyError, "failed")],
)
def test_a_refusal_of_a_valid_case_is_no_skip_and_the_run_goes_on(
    capsys, monkeypatch, error, status
):
    def refuse(*args, **kwargs):
        raise error("no")

    monkeypatch.setattr(dnn, "ReorderDesc", refuse)
    report = bench(capsys, f"--reorder 2x3 --matmul {SMALL}")
    assert (report.status, report.counts) == (1, {"tests": 2, "passed": 1, status: 1})


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("--impl=absent 3x8:8x5", "no kernel that --impl names"),
        ("--reorder 1000000x1000000x1000000", "larger than the device's memory"),
        ("--reorder --sdt=s4 --ddt=s4 16384x16384", "too large for the reference"),
    ],
)
def test_what_cannot_run_is_skipped(capsys, command, reason):
    report = bench(capsys, command)
    assert (report.status, report.counts) == (0, {"tests": 1, "skipped": 1})
    assert reason in report.lines[1]


def test_skip_impl_takes_the_next_kernel_but_drops_no_case(capsys, engine):
    first, second = library.describe(engine, problem("3x8:8x5")).impls[:2]
    assert f"PASSED ({second})" in bench(capsys, f"--skip-impl={first} 3x8:8x5").lines[1]
    report = bench(capsys, f"--skip-impl=ref {SMALL}")
    assert report.counts["passed"] == 1 and "run despite --skip-impl" in report.lines[-2]


def test_the_kernel_named_is_the_one_that_was_built(capsys, monkeypatch):
    monkeypatch.setattr(Primitive, "impl", "the next best")
    assert "PASSED (the next best)" in bench(capsys, SMALL).lines[1]


def test_timing_figures_follow_from_the_clock(capsys, monkeypatch):
    ticks = iter([10.0, 10.008])
    monkeypatch.setattr(runner, "perf_counter", lambda: next(ticks))
    line = bench(capsys, f"--mode=P --fix-times-per-prb=4 {SMALL}").lines[1]
    flops, nbytes = 2 * 3 * 8 * 5, 4 * (24 + 40 + 15)
    assert f" min_ms:2 median_ms:2 GFLOP/s:{flops / 2e6:.4g} GB/s:{nbytes / 2e6:.4g} " in line


@pytest.mark.parametrize(
    ("mode", "checks", "times"),
    [("C", 1, 0), ("P", 0, 1), ("CP", 1, 1), ("F", 0, 1), ("B", 0, 0), ("R", 0, 0), ("I", 0, 0)],
)
def test_modes(capsys, monkeypatch, mode, checks, times):
    command = f"--mode={mode} --max-ms-per-prb=5 {SMALL}"
    report = bench(capsys, command)
    assert report.counts["passed"] == 1
    assert len(re.findall(r"min_ms:\S+ median_ms:\S+ GFLOP/s:", report.lines[1])) == times
    after_execute(monkeypatch, flip(0))
    assert bench(capsys, command).status == checks


def test_mode_b_finds_runs_that_differ(capsys, monkeypatch):
    places = iter([0, 4])
    after_execute(monkeypatch, lambda raw: flip(next(places))(raw))
    assert "two runs on the same data differ in dst" in bench(capsys, f"--mode=B {SMALL}").lines[1]


def test_an_interrupted_run_says_how_to_go_on(capsys, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(dnn, "ReorderDesc", interrupt)
    report = bench(capsys, f"--start=1 2x3:4x5 {SMALL} --reorder 2x3")
    assert (report.status, report.counts) == (130, {"tests": 1, "passed": 1})
    assert report.lines[1].startswith("2/3 PASSED") and report.lines[2].endswith("--start=2")


def test_jobs_change_nothing_in_the_report(capsys):
    command = f"--dt=f32,bf16 --attr-deterministic=0,1,0 {SMALL} 2x3:4x5"
    report = bench(capsys, f"--jobs=2 {command}")
    assert report == bench(capsys, command) and report.counts["passed"] == 6
    assert "timings need the device" in bench(capsys, f"--jobs=2 --mode=P {SMALL}").errors


def test_a_process_that_dies_fails_the_run(capsys, monkeypatch):
    monkeypatch.setattr(jobs, "_start", sys.exit)
    report = bench(capsys, f"--jobs=2 {SMALL}")
    assert report.status == 1 and "a process died" in report.lines[1]


def test_an_unknown_device_is_bad_input(capsys):
    report = bench(capsys, f"--engine=abacus {SMALL}")
    assert report.status == 2 and "abacus" in report.errors


def test_help_names_the_run_options(capsys):
    text = "\n".join(bench(capsys, "--help").lines)
    assert [name for name in options.RUN if name not in text] == []


@pytest.mark.parametrize(
    ("dims", "tag", "offsets"),
    [
        ((2, 3), "ba", [0, 2, 4, 1, 3, 5]),
        ((2, 3), "Ba2b", [0, 1, 4, 2, 3, 6]),
        ((2, 4), "AB2b2a2b", [0, 1, 4, 5, 2, 3, 6, 7]),
        ((1, 2, 1, 2), "nhwc", [0, 2, 1, 3]),
    ],
)
def test_the_reference_layouts(dims, tag, offsets):
    tensor = Tensor(dims, "f32", layouts.spell(tag, len(dims)))
    assert layouts.offsets(tensor).ravel().tolist() == offsets


def test_the_reference_philox_gives_the_published_answer():
    assert reference.philox(0, 0, 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
