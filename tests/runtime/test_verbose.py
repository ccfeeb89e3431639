"""DNNPY_VERBOSE: its levels, and oneDNN's line format."""

import os
import re
import time

import pytest
from runtime_harness import arguments, filled, matmul_desc, run_python

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.post_ops import Binary, Eltwise, Sum
from dnnpy.primitives.base.descriptor import Descriptor


@pytest.fixture
def lines(caplog):
    """Gives the lines logged since it was last called, without those that are printed once."""

    def take():
        found = [r.getMessage() for r in caplog.records if r.name == "dnnpy"]
        caplog.clear()
        return [line for line in found if ",info," not in line]

    yield take
    dnn.set_verbose("none")


def do_everything(engine, stream):
    with pytest.raises(dnn.InvalidArguments):
        dnn.MatmulDesc(engine, *[MemoryDesc((4, 5), "f32")] * 3)
    pd = matmul_desc(engine)
    pd.create().execute(stream, **arguments(pd))


def operation(line):
    name = line.split(",")[3]
    return name if name in ("create:check", "create:dispatch") else re.split("[:_]", name)[0]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        *((off, "") for off in ("", 0, "none", "error", "warn", "all,none", "debuginfo=2")),
        ("check", "create:check"),
        ("dispatch", "create:dispatch"),
        ("profile_create", "create"),
        ("profile_exec", "exec"),
        (1, "exec"),
        (2, "create exec"),
        ("profile", "create exec"),
        (" Check , profile_exec", "create:check exec"),
        ("all", "create:check create:dispatch create exec"),
        ("all,filter=concat", ""),
        ("profile,filter=^gemm$", "create"),
    ],
)
def test_levels(engine, stream, lines, setting, expected):
    dnn.set_verbose(setting)
    do_everything(engine, stream)
    assert {operation(line) for line in lines()} == set(expected.split())


@pytest.mark.parametrize("setting", ["loud", "3", "filter=(", "filter=a{99999999999999999999}"])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(dnn.InvalidArguments, match=re.escape(setting.removeprefix("filter="))):
        dnn.set_verbose(setting)


def test_no_line_is_built_when_it_is_off(engine, stream, lines, monkeypatch):
    monkeypatch.delattr(Descriptor, "_info")
    do_everything(engine, stream)
    assert lines() == []


def test_creation_lines_show_the_nested_gemm_after_the_fold(lines):
    engine = dnn.Engine()
    dnn.set_verbose("profile_create")
    attr = dnn.Attr(
        scales={"weights": dnn.Quant(0b110, (32, 1), "f16")},
        post_ops=[Sum(2), Eltwise("relu", 0.5), Binary("add", MemoryDesc((1, 1, 8), "f32"))],
        fpmath="f16",
    )
    descs = [MemoryDesc((2, 4, 64), "f16"), MemoryDesc((1, 64, 8), "s4", "any")]
    descs += [MemoryDesc((2, 4, 8), "f16"), MemoryDesc((1, 1, 8), "f32")]
    pd = dnn.MatmulDesc(engine, *descs, attr, impl="ref")
    pd.create(), pd.create()
    nested, first, _, second = (line.split(",") for line in lines())
    assert first[3] in ("create:cache_miss", "create:persistent_cache_hit")
    assert second[:-1] == [
        *(
            "dnnpy_verbose",
            "v1",
            "primitive",
            "create:cache_hit",
            engine._backend.facts.kind,
            "matmul",
        ),
        *("generic:gemm:ref", "undef"),
        "src:f16::blocked:abc::f0 wei:s4:a:blocked:abc::f0 bia:f32::blocked:abc::f0_mask4 "
        "dst:f16::blocked:abc::f0",
        "attr-fpmath:f16 attr-scales:wei:6:f16:32x1 "
        "attr-post-ops:sum:2+eltwise_relu:0.5+binary_add:f32:4",
        *("", "2x4x64:1x64x8"),
    ]
    assert float(second[-1]) > 0
    assert nested[3].startswith("create_nested:")
    assert (nested[5], nested[-2]) == ("gemm", "8x64:64x8")


def test_execution_lines_give_the_shape_and_the_time_of_each_call(engine, lines):
    dnn.set_verbose("profile_exec")
    stream = dnn.Stream(engine)
    pd = matmul_desc(engine, m=dnn.RUNTIME, impl="ref")
    primitive, weights = pd.create(), filled(engine, pd.args["weights"], 1)
    args = [
        {"src": filled(engine, MemoryDesc((m, 5), "f32"), 1), "weights": weights}
        | {"dst": filled(engine, MemoryDesc((m, 3), "f32"), 0)}
        for m in (2, 7)
    ]
    start = time.perf_counter()
    primitive.execute(stream, **args[0])
    primitive.bind(**args[1])(stream)
    milliseconds = (time.perf_counter() - start) * 1000
    fields = [line.split(",") for line in lines()]
    assert [each[-3:-1] for each in fields] == [
        ["runtime_dims_masks:1:0", "2x5:5x3"],
        ["runtime_dims_masks:1:0", "7x5:5x3"],
    ]
    assert all(0 < float(each[-1]) < milliseconds for each in fields)


def test_refusals_give_a_reason_and_a_place(engine, stream, lines):
    dnn.set_verbose("check,dispatch")
    do_everything(engine, stream)
    check, *refusals = lines()
    assert check.startswith("dnnpy_verbose,v1,primitive,create:check,matmul,")
    assert re.search(r"K is 5 in src but 4 in weights,dnnpy/primitives/matmul\.py:\d+$", check)
    assert any(",nvidia:gemm:wgmma,undef," in line for line in refusals)
    assert all(re.search(r",4x5:5x3,.+,dnnpy/[\w/]+\.py:\d+$", line) for line in refusals)


def test_the_variable_prints_to_stdout_after_a_header():
    code = "product_of_ones(matmul_desc(dnn.Engine()))"
    output = run_python(code, DNNPY_VERBOSE=1, DNNPY_VERBOSE_TIMESTAMP=1)
    version, template, device, call = output.splitlines()
    assert version == f"dnnpy_verbose,v1,info,dnnpy v{dnn.__version__}"
    runtime = "CUDA" if os.environ.get("DNNPY_RUNTIME") == "cuda" else "OpenCL"
    assert device.startswith("dnnpy_verbose,v1,info,") and f"runtime:{runtime}" in device
    names = template.partition("template:")[2].split(",")
    _, _, stamp, _, *rest = call.split(",")
    fields = dict(zip(names, [stamp, *rest], strict=True))
    assert abs(float(fields["timestamp"]) / 1000 - time.time()) < 600
    assert (fields["operation"], fields["problem_desc"]) == ("exec", "4x5:5x3")
