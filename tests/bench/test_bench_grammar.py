"""benchdnn's grammar and batch files, as `dnnpy bench` reads them. No device is needed."""

import contextlib
import re
import tracemalloc
from pathlib import Path

import pytest
from bench_harness import bench, cases, listed, problem
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import Cases

import dnnpy as dnn
from dnnpy.bench import drivers, options, script, words
from dnnpy.bench.problem import Dropout, Operand, PostOp, Skip, Tensor


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--sdt=s8 2 3 --sdt=u8 4", "--sdt=s8 2|--sdt=s8 3|--sdt=u8 4"),
        ("--sdt=s8 --sdt= 2", "2"),
        ("--sdt=s8 2 --reset 3", "--sdt=s8 2|3"),
        ("--sdt=s8 --reorder 2", "2"),
        ("--sdt=,s8 --ddt=u8,f32 2", "--ddt=u8 2|2|--sdt=s8 --ddt=u8 2|--sdt=s8 2"),
        ("--skip-impl=ref,gather 2", "--skip-impl=ref,gather 2"),
        ("--match=.*fc.* 2_nconv 3_nfc1", "3_nfc1"),
        ("--SDT=s8 --runtime_dim_mask=1 2", "--sdt=s8 --runtime-dim-mask=1 2"),
        ("-v5 --allow-enum-tags-only=0 --check-ref-impl=true 2", "2"),
        ("--start=1 2 3 4", "3|4"),
    ],
)
def test_options_stick_and_multiply(command, expected):
    assert listed(f"--reorder {command}") == [f"--reorder {case}" for case in expected.split("|")]


def test_bias_masks_multiply_only_the_cases_with_a_bias():
    assert len(cases("--bia_dt=undef,f32 --bia_mask=1,2,3 2x3:3x4")) == 4


@pytest.mark.parametrize(
    ("command", "name", "dims"),
    [
        ("5x1x2x3:1x6x3x4", "dst", (5, 6, 2, 4)),
        ("'2x3:3x4_n\"layer:1*2\"'", "dst", (2, 4)),
        ("--bia-dt=f32 2x3:3x4", "bias", (1, 4)),
        ("--bia-dt=f32 5x2x3:5x3x4", "bias", (1, 2, 1)),
        ("--attr-scales=wei:per_oc 5x2x3:5x3x4", "weights_scales", (1, 1, 4)),
        ("--attr-scales=src:per_oc 5x2x3:5x3x4", "src_scales", (1, 1, 3)),
        ("--attr-scales=wei:per_ocic:f16:32x1 5x2x70:5x70x4", "weights_scales", (1, 3, 4)),
        ("--attr-zero-points=src:per_tensor:u8:1x2 5x2x4:5x4x4", "src_zero_points", (5, 2, 2)),
        ("--attr-scales=dst:mx:e8m0 2x3:3x64", "dst_scales", (2, 2)),
        ("--attr-post-ops=add:f32:per_oc 5x2x3:5x3x4", "post_op_0", (1, 2, 1)),
        ("--attr-post-ops=relu+mul:s8:per_tensor 5x2x3:5x3x4", "post_op_1", (5, 2, 4)),
        ("--attr-post-ops=select:f32 2x3:3x4", "post_op_0_cond", (2, 4)),
        ("--ip ic3id4oc5", "src", (2, 3, 4, 4, 4)),
        ("--ip --mb=7 mb1_ic3_ih4iw2_oc5nname", "src", (7, 3, 4, 2)),
        ("--ip --attr-scales=wei:per_oc ic3oc5", "weights_scales", (5, 1)),
        ("--ip --dir=BWD_WB ic3oc5", "diff_bias", (5,)),
        ("--concat 2x3:2x4:2x0", "dst", (2, 7)),
        ("--binary 2x3x4:2x1", "src_1", (2, 1, 1)),
    ],
)
def test_shapes_and_policies(command, name, dims):
    assert problem(command).tensors[name].dims == dims


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("sum", PostOp("sum", alpha=1)),
        ("sum:1e+1:-2:u8", PostOp("sum", "", 10, -2, "u8")),
        ("ELTWISE_LINEAR:+2:.5f:9", PostOp("eltwise", "linear", 2, 0.5)),
        ("srelu:1", PostOp("eltwise", "soft_relu", 1)),
        ("binary_max:s8:3:ba", PostOp("binary", "max", operand=Operand("s8", 3, "ba"))),
        ("prelu:per_oc", PostOp("prelu", operand=Operand("f32", 2, "axb"))),
    ],
)
def test_post_ops(text, op):
    assert problem(f"--dt=s8 --attr-post-ops={text} 2x3:3x4").post_ops == (op,)


def test_layouts_runtime_dims_and_modes():
    found = problem(
        "--dt=u8:s4:bf16 --stag=abx --wtag=xba --strides=::40x5x1 --runtime_dims_masks=2:0 "
        "--attr-fpmath=bf16:true --attr-rounding-mode=dst:stochastic:3 --attr-scratchpad=user "
        "--attr-dropout=0.5:7:undef:9 --attr-scales=src:host_scalar:0.25 6x2x3:6x3x4"
    )
    assert found.tensors["src"] == Tensor((6, 2, 3), "u8", "abc", runtime_mask=2)
    assert found.tensors["weights"] == Tensor((6, 3, 4), "s4", "cba")
    assert found.tensors["dst"] == Tensor((6, 2, 4), "bf16", None, (40, 5, 1), 2)
    assert (found.fpmath, found.stochastic, found.scratchpad) == ("bf16", {"dst": 3}, "user")
    assert found.dropout == Dropout(0.5, 7, "undef", 9)
    assert (found.scales["src"].value, found.scales["src"].on_host) == (0.25, True)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("2x3:4x5", "invalid: K differs"),
        ("2x2x3:3x3x4", "invalid: the dims do not broadcast"),
        ("--stag=abc 2x3:3x4", "invalid: a tag does not fit"),
        ("--strides=2x1:: 2x3:3x4", "invalid: strides overlap"),
        ("--runtime_dims_masks=1:0 2x3:3x4", "invalid: runtime dims with the tag any"),
        ("--stag=ab --runtime_dims_masks=2:0 2x3:3x4", "invalid: the runtime masks"),
        ("--concat 2x3:3x3", "invalid: the sources differ"),
        ("--eltwise --dir=BWD_D --alg=round 4", "invalid: there is no derivative"),
        ("--encoding=csr+0.9:: 2x3:3x4", "out of scope: sparse"),
        ("--dt=f16:u2:f16 2x3:3x4", "out of scope: the type u2"),
        ("--reorder --oflag=s8s8_comp:1 2x3", "out of scope: compensation"),
    ],
)
def test_skips_give_their_reason(command, reason):
    with pytest.raises(Skip, match=reason):
        problem(command)


def test_a_sample_depends_on_the_seed_alone():
    command = "--reorder " + " ".join(map(str, range(1, 101)))
    sample = listed(f"--sample=10 --seed=1 {command}")
    assert sample == [case for case in listed(command) if case in sample] and len(sample) == 10
    assert sample == listed(f"{command} --seed=1 --sample=10") != listed(f"--sample=10 {command}")
    assert listed(f"--sample=10 --seed=1 --start=4 {command}") == sample[4:]
    assert listed(f"--sample=500 {command}") == listed(command)
    assert listed(f"--sample=3 --max-ops=3 {command}") == listed(command)[:3]


@pytest.mark.parametrize(
    ("command", "operations"),
    [
        ("5x1x2x3:1x6x3x4", 720),
        ("--ip --mb=7 ic3iw2oc5", 210),
        ("--reorder 4x5", 20),
        ("--concat 2x3:2x4", 14),
        ("--binary 4x1:1x5", 20),
    ],
)
def test_max_ops(command, operations):
    assert cases(f"--max-ops={operations} {command}")
    assert not cases(f"--max-ops={operations - 1} {command}")


def test_state_flows_into_and_out_of_files_found_beside_their_includer():
    write("suite/test", "--batch=parts/types 3")
    write("suite/parts/types", "--ddt=u8 --batch=shapes")
    write("suite/parts/shapes", "2")
    write("shapes", "99")
    expected = [f"--reorder --sdt=s8 --ddt=u8 {n}" for n in (2, 3, 4)]
    assert listed("--reorder --sdt=s8 --batch=suite/test 4") == expected


def test_the_command_line_outranks_a_file():
    write("test", "--reset --mode=P --seed=4 2x3:3x4")
    parsed = script.parse(["--mode=L", "--impl=ref", "--batch=test"])
    assert (parsed["--mode"], parsed["--seed"]) == ("l", 4)
    assert listed("--impl=ref --batch=test") == ["--matmul --impl=ref 2x3:3x4"]


BATCH = """\
# naïve layers --dt=s8
--reset --dt=f16,\\
        bf16 # two types
--attr-post-ops=relu+\\
# a remark between the halves
                tanh
2x3:3x4_n"a#1"
"""
SAVED_AS = {
    "lf": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "blank lines": lambda text: text.replace("\n", "\n \n\n"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_reads_the_same_however_it_is_saved(how):
    write("test", SAVED_AS[how](BATCH))
    rest = '--attr-post-ops=relu+tanh 2x3:3x4_n"a#1"'
    assert listed("--batch=test") == [f"--matmul --dt={dt} {rest}" for dt in ("f16", "bf16")]


@pytest.mark.parametrize("driver", options.DRIVERS)
def test_capitals_and_listing_change_no_problem(driver):
    def outcome(argv):
        try:
            return drivers.problem_of(next(script.parse(argv).select()[0]))
        except Skip as skip:
            return str(skip)

    for seed in range(30):
        argv = Cases(seed).of(driver)
        capitals = [w if re.search("tag|post-ops|dropout", w) else w.upper() for w in argv]
        listing = next(script.parse(argv).select()[0]).words()
        assert outcome(argv) == outcome(capitals) == outcome(listing)


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        ("--dt=f33", "'f33' is not a data type"),
        ("--dt=f32:f32", "has 2 fields, not 1 or 3"),
        ("--dt", "as --dt=VALUE"),
        ("--batch", "as --batch=FILE"),
        ("--atr-scales=", "did you mean --attr-scales?"),
        ("--axis=1", "name its driver first: --concat"),
        ("--rnn", "the drivers are --matmul"),
        ("--cfg=f32", "use --dt="),
        ("--stag=a-b", "'a-b' is not a tag"),
        ("--attr-post-ops=relu+rleu", "'rleu' is not a post-op"),
        ("--attr-scales=wei:per_oc:0.5", "only common and host_scalar"),
        ("--attr-scales=src:common:1e99", "not a number that f32 can hold"),
        ("--match=(", "not a regular expression"),
        ("--sample=0", "not above 0"),
        ("--mode=Z", "not a mode"),
        ("2x3", "not a --matmul problem such as 4x64:64x16"),
        ("2x-3:3x4", "integers joined by x"),
        ("--batch=absent", "No such file"),
        ("--batch=.", "Is a directory"),
        ("--batch=outer", "includes itself: outer -> inner -> outer"),
    ],
)
def test_a_bad_token_is_reported_with_file_and_line_before_anything_runs(capsys, token, cause):
    write("outer", "2x3:3x4 --batch=inner")
    write("inner", f"# one\r\n\r\n--dt=f32 {token}\r\n")
    report = bench(capsys, "--batch=outer")
    assert (report.status, report.lines) == (2, [])
    assert report.errors.startswith(f"dnnpy bench: inner:3: {token!r}: ") and cause in report.errors


def test_a_file_that_is_not_text_is_refused():
    Path("test").write_text("2x3:3x4", encoding="utf-16")
    with pytest.raises(dnn.InvalidArguments, match="not UTF-8 text"):
        cases("--batch=test")


def test_no_problem_is_an_error_and_an_idle_option_gets_a_note(capsys):
    assert "no problem is given" in bench(capsys, "--matmul --dt=f16").errors
    errors = bench(capsys, "--mode=L --cold-cache=all 2x3:3x4 --dt=f16").errors
    assert "--cold-cache is ignored" in errors and "--dt has no effect" in errors


def test_the_number_of_cases_is_limited():
    hundred = ",".join(map(str, range(100)))
    million = f"--eltwise --alpha={hundred} --beta={hundred} --attr-dropout={hundred}"
    assert len(cases(f"--sample=2 {million}" + " 4" * 10)) == 2
    with pytest.raises(dnn.InvalidArguments, match="11,000,000 cases; the limit is 10,000,000"):
        cases(million + " 4" * 11)


def test_the_depth_of_includes_is_limited():
    for level in range(16):
        write(f"f{level}", f"--batch=f{level + 1}")
    write("f16", "2x3:3x4")
    assert len(cases("--batch=f1")) == 1
    with pytest.raises(dnn.InvalidArguments, match=r"f15:1: .* nest over 16 deep"):
        cases("--batch=f0")


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_INCLUDES", "batch files are read"), ("MAX_WORDS", "words"), ("MAX_CHARACTERS", "MiB")],
)
def test_includes_that_multiply_meet_a_limit(monkeypatch, limit, message):
    monkeypatch.setattr(words, limit, 1000)
    for level in range(12):
        write(f"f{level}", f"--batch=f{level + 1} " * 10)
    write("f12", "")
    with pytest.raises(dnn.InvalidArguments, match=f"{message}.* the limit"):
        cases("--batch=f0")


DESCS = "src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0"
OVERSIZED = {
    "one line": lambda n: "2x3:3x4 " * n,
    "many lines": lambda n: "".join(f"{i}x3:3x4\n" for i in range(n)),
    "one glued word": lambda n: "2\\\n" * n,
    "alternatives": lambda n: "--dt=" + "f16," * n,
    "a log": lambda n: "".join(
        f"dnnl_verbose,exec,cpu,reorder,,undef,{DESCS},,,{i}x2,1\n" for i in range(n // 10)
    ),
}


@pytest.mark.parametrize("form", OVERSIZED)
def test_input_past_the_word_limit_is_refused_unparsed_and_in_little_memory(monkeypatch, form):
    monkeypatch.setattr(words, "MAX_WORDS", 50_000)
    monkeypatch.setattr(script._Reader, "take", lambda *_: pytest.fail("a word was parsed"))
    write("test", text := OVERSIZED[form](51_000))
    tracemalloc.start()
    try:
        with pytest.raises(dnn.InvalidArguments, match="over 50,000 words"):
            cases("--batch=test")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(text) + 2**19


def test_a_problem_costs_little_memory():
    write("test", "".join(f"{i}x3:3x4\n" for i in range(50_000)))
    tracemalloc.start()
    try:
        assert len(cases("--sample=1 --batch=test")) == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300 * 50_000


def test_the_length_of_a_word_is_limited():
    write("test", "--concat " + "1:" * 2**19 + "1")
    with pytest.raises(dnn.InvalidArguments, match="a word has over 1,048,576 characters"):
        cases("--batch=test")


SPLINTERS = [*":,+x.=-_@#*\\ \n\0", "", "0", "9" * 30, "1e999", "nan", "any", "undef", "--", "²"]


@settings(max_examples=max(settings().max_examples, 400))
@given(st.sampled_from(list(options.DRIVERS)), st.integers(0, 10_000), st.data())
def test_damaged_input_gives_an_error_a_skip_or_a_problem(driver, seed, data):
    pieces = re.split(r"(\W|x)", " ".join(Cases(seed).of(driver)))
    for _ in range(data.draw(st.integers(1, 3))):
        other = st.sampled_from(SPLINTERS) | st.sampled_from(pieces) | st.text(max_size=3)
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(other)
    write("test", "".join(pieces))
    for argv in ("".join(pieces).split(" "), ["--batch=test"]):
        with contextlib.suppress(dnn.Error, Skip):
            for case in script.parse(["--max-ops=1e300", *argv]).select()[0]:
                assert drivers.problem_of(case).tensors
