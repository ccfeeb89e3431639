"""The check of a kernel's first use, on a CPU that counts as a device where it has never run."""

import contextlib
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import ptxas
import pytest
from attention_harness import ALL_OPTIONS, cache_scales, with_runtime_extents
from attention_harness import problem as attention_problem
from harness import check_matmul
from nvidia_cases import CASES, quantized
from oclgrind_cases import concat, grouped, matmul
from random_matmuls import random_matmul, with_runtime_values
from runtime_harness import arguments, matmul_desc

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._codegen import kernel as kernel_module
from dnnpy._codegen.view import View
from dnnpy._core import errors
from dnnpy._core.device_facts import DeviceFacts
from dnnpy._core.host_layout import element_offsets
from dnnpy._runtime.engine import backend_of
from dnnpy.gpu.generic.gemm.ref import GemmRef
from dnnpy.post_ops import Binary, Eltwise, Glu, Sum
from dnnpy.primitives import gemm
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts
from dnnpy.primitives.base.first_use import checker
from dnnpy.primitives.base.first_use.shrink import shrunk
from dnnpy.primitives.base.plan import main_part, plan

pytestmark = pytest.mark.filterwarnings("error::dnnpy.KernelCheckWarning")

STORE = "store_result(sum, b, m, n);"


class Novel(GemmRef):
    """The reference with another last line, in a family that has been run nowhere."""

    name = "novel:gemm:test"

    def __init__(self, store=STORE):
        self.store = store

    def layouts(self, problem, facts):
        return {"weights": Desc(problem.weights.desc.dims, problem.weights.dtype, "BA2b2a")}

    def launches(self, problem, facts):
        [launch] = super().launches(problem, facts)
        text = launch.text.source.replace(STORE, self.store + " // novel")
        return [attrs.evolve(launch, text=attrs.evolve(launch.text, source=text))]


def restart():
    """Forgets all that a new process would not know."""
    checker._checker.cache_clear()
    errors._warned.clear()


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """The kernels that checks have run, but for the reference."""
    monkeypatch.delenv("DNNPY_CHECK_KERNELS")
    monkeypatch.delenv("DNNPY_DISK_CACHE", raising=False)
    monkeypatch.setenv("DNNPY_CACHE_DIR", str(tmp_path))
    for family in list(kernel_module.RUN_ON):
        monkeypatch.setitem(kernel_module.RUN_ON, family, lambda facts: True)
    names, results = [], checker.results

    def noting(engine, name, steps, problem):
        names.extend([name] * (":" in name))
        return results(engine, name, steps, problem)

    monkeypatch.setattr(checker, "results", noting)
    restart()
    return names


@pytest.fixture
def offer(monkeypatch):
    """Puts kernels at the head of the gemm's list, in a process that has just started."""
    usual = gemm.GEMM

    def offer(*kernels):
        monkeypatch.setattr(gemm, "GEMM", (*kernels, *usual))
        restart()

    return offer


def layer(engine, m=4, **options):
    descs = Desc((m, 24), "f32"), Desc((24, 40), "f32", "any"), Desc((m, 40), "f32")
    return dnn.MatmulDesc(engine, *descs, **options)


def cpu(platform, *features):
    return DeviceFacts(name="", kind="cpu", platform=platform, cpu_features=frozenset(features))


@pytest.mark.parametrize(
    ("facts", "families"),
    [
        (ptxas.nvidia_facts(90, runtime="cuda"), {"nvidia", "generic"}),
        (ptxas.nvidia_facts(90), {"nvidia", "generic"}),
        (ptxas.nvidia_facts(90, (12, 8), "cuda"), {"generic"}),
        (ptxas.nvidia_facts(80), set()),
        (DeviceFacts(name="Arc", kind="gpu", platform="Intel(R) OpenCL Graphics"), set()),
        (cpu("Intel(R) OpenCL", "GenuineIntel"), {"cpu", "intel", "generic"}),
        (cpu("Intel(R) OpenCL", "GenuineIntel", "amx_int8"), {"cpu", "intel", "generic"}),
        (cpu("Portable Computing Language", "AuthenticAMD"), {"cpu", "generic"}),
        (cpu("Portable Computing Language"), set()),
    ],
)
def test_where_each_family_has_been_run(monkeypatch, facts, families):
    monkeypatch.undo()
    assert {family for family, rule in kernel_module.RUN_ON.items() if rule(facts)} == families


def test_a_right_kernel_is_checked_once_and_runs(stream, rng, offer, trials):
    offer(Novel())
    engine = dnn.Engine()
    pd = layer(engine, m=1)
    assert (pd.impl, pd.args["weights"].tag) == (Novel.name, "BA2b2a")
    assert trials == [Novel.name] and engine.programs_built == 0
    check_matmul(layer(stream.engine, m=1), stream, rng)
    assert trials == [Novel.name]


@pytest.mark.parametrize(
    ("store", "reason"),
    [
        ("store_result(sum * 1.002f, b, m, n);", "values differ from the reference's"),
        (f"if (n != N - 1) {STORE}", r"in dst, 1 of 40 values differ .* at \(0, 39\)"),
        ("store_result(NAN, b, m, n);", "such as nan for"),
        (f"{STORE} if (n == 0) dst_put(M * N, 0);", "it wrote outside dst"),
        ("store_result(sum + 0 * src_load(b, m, K), b, m, n);", "such as nan for"),
        ("no_such_name;", "the driver cannot build it: .*no_such_name"),
    ],
)
def test_a_wrong_kernel_neither_runs_nor_picks_layouts(stream, rng, offer, store, reason):
    usual = layer(stream.engine)
    offer(Novel(store))
    with pytest.warns(dnn.KernelCheckWarning, match=reason) as caught:
        pd, other = layer(stream.engine), layer(stream.engine, m=3)
    assert [warning.filename for warning in caught] == [__file__]
    assert pd.args["weights"] == other.args["weights"] == usual.args["weights"]
    assert pd.impls == usual.impls
    assert f"passed over {Novel.name}: it failed its first-use check" in pd.explain()
    check_matmul(pd, stream, rng)
    with pytest.raises(dnn.Unimplemented, match=reason):
        layer(stream.engine, impl=Novel.name)


def test_a_fault_at_some_m_leaves_one_layout_for_all(stream, rng, offer):
    offer(Novel("store_result(sum + (m == 20), b, m, n);"))
    few = layer(stream.engine, m=2)
    with pytest.warns(dnn.KernelCheckWarning, match=r"at \(20, 0\)"):
        many = layer(stream.engine, m=1000)
    assert few.impl == Novel.name != many.impl
    assert few.args["weights"] == many.args["weights"]
    late = layer(stream.engine, m=RUNTIME)
    descs = {**many.args, "src": Desc((30, 24), "f32"), "dst": Desc((30, 40), "f32")}
    assert late.impl == Novel.name and "as M nears 32" in late.explain()
    late.create = late.create_lazily
    check_matmul(late, stream, rng, descs)


def test_the_check_has_the_types_and_quantization_of_the_problem(engine, offer):
    offer(Novel("store_result(HAS_weights_zero_points ? -sum : sum, b, m, n);"))
    scaled = grouped(32, "u4")
    with pytest.warns(dnn.KernelCheckWarning):
        pd = matmul(1, 4096, 4096, "f16:u4:f16", attr=Attr(**scaled))(engine)
    assert pd.impl != Novel.name
    symmetric = matmul(1, 4096, 4096, "f16:u4:f16", attr=Attr(scales=scaled["scales"]))
    assert symmetric(engine).impl == Novel.name


def test_the_kernel_that_replaces_an_unbuildable_one_is_checked(stream, rng, offer):
    broken = Novel("no_such_name;")
    broken.name, broken.has_been_run = "novel:gemm:broken", lambda facts: True
    offer(broken, Novel("store_result(-sum, b, m, n);"))
    with pytest.warns(dnn.KernelCheckWarning):
        assert not matmul_desc(stream.engine).create().impl.startswith("novel")


def test_a_verdict_lasts_until_the_source_or_the_driver_changes(offer, trials):
    engine, wrong = dnn.Engine(), "store_result(-sum, b, m, n);"
    for _ in range(2):
        offer(Novel(wrong))
        with pytest.warns(dnn.KernelCheckWarning, match="values differ"):
            assert matmul_desc(engine).impl != Novel.name
    assert len(trials) == 1
    for _ in range(2):
        offer(Novel())
        assert matmul_desc(engine).impl == Novel.name
    assert len(trials) == 2
    backend = backend_of(engine)
    backend.facts = attrs.evolve(backend.facts, driver="next")
    matmul_desc(engine)
    assert len(trials) == 3


@pytest.mark.parametrize("trouble", ["damaged", "emptied", "unwritable", "off"])
def test_a_lost_verdict_only_costs_time(engine, offer, trials, tmp_path, monkeypatch, trouble):
    folder = tmp_path / "verdicts-v1"
    if trouble == "unwritable":
        folder.touch()
    monkeypatch.setenv("DNNPY_DISK_CACHE", str(int(trouble != "off")))
    for _ in range(2):
        offer(Novel("store_result(-sum, b, m, n);"))
        with pytest.warns(dnn.KernelCheckWarning):
            assert matmul_desc(engine).impl != Novel.name
        for entry in folder.glob("*"):
            entry.write_bytes(entry.read_bytes()[: 32 if trouble == "damaged" else 0])
    assert len(trials) == 2
    assert folder.exists() == (trouble != "off")


def test_threads_share_one_check(engine, offer, trials):
    offer(Novel())
    matmul_desc(engine, impl="ref")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: matmul_desc(engine).impl, range(8))) == {Novel.name}
    assert len(trials) == 1


def test_a_recording_holds_no_check_and_calls_run_none(stream, offer, trials):
    offer(Novel())
    with stream.record() as step:
        pd = matmul_desc(stream.engine)
        args = arguments(pd)
        bound = pd.create().bind(**args)
        bound(stream)
    assert len(step._calls) == len(trials) == 1 and not args["dst"].numpy().any()
    step(stream)
    bound(stream)
    assert (args["dst"].numpy() == 5).all() and len(trials) == 1


def test_a_problem_with_a_view_of_unknown_meaning_is_not_guessed_at(engine):
    for pd in (matmul_desc(engine), dnn.SoftmaxDesc(engine, Desc((4, 9), "f32"))):
        problem = lowerings_of(pd)[0].folded
        odd = problem.with_views({**problem.views, "ends": View.of("ends", Desc((7,), "s32"))})
        with pytest.raises(checker.Unchecked, match="no rule for a smaller ends"):
            shrunk(odd)


def test_the_setting(engine, offer, trials, monkeypatch):
    usual = matmul_desc(engine).impl
    assert not trials
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "all")
    matmul_desc(engine)
    assert trials == [usual]
    offer(Novel("no_such_name;"))
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "0")
    assert matmul_desc(engine, m=11).impl == Novel.name
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "yes")
    with pytest.raises(dnn.InvalidArguments, match="DNNPY_CHECK_KERNELS='yes'"):
        matmul_desc(engine)


def test_facts_of_another_device_are_not_checked_on_this_one(engine, trials, monkeypatch):
    pd = dnn.MatmulDesc(engine, **quantized(1, 4096, 4096))
    monkeypatch.setitem(kernel_module.RUN_ON, "nvidia", lambda facts: False)
    assert with_facts(pd, ptxas.nvidia_facts(80)).impl == "nvidia:gemm:mma_decode"
    assert not trials


def test_a_check_keeps_no_engine_alive(offer):
    offer(Novel())
    engine = dnn.Engine()
    matmul_desc(engine)
    alive = weakref.ref(engine)
    del engine
    gc.collect()
    assert alive() is None


def large_problems():
    def made(kind, *positional, **named):
        return lambda engine: kind(engine, *positional, **named)

    rows, table = Desc((RUNTIME, 50021), "bf16"), Desc((4096, 32), "f32")
    fused = [Glu("swish", 1), Sum(), Eltwise("round"), Binary("mul", Desc((900, 1), "f16"))]
    yield matmul(
        900, 4160, 6002, "bf16:u4:bf16", "ab:any:ab", dst=Desc((900, 3001), "bf16"),
        bias=Desc((1, 6002), "f32"), attr=Attr(**grouped(64, "u8"), post_ops=fused),
    )  # fmt: skip
    dynamic = Attr(scales={"dst": Quant(0b111, mode="dynamic_mx")}, dropout=True)
    yield matmul(7, 3001, 2048, "u8:s8:f4_e2m1", "acb:abc:abc", batch=(50,), attr=dynamic)
    levels = {"weights": Quant(0b11, (32, 1), "u8")}, {"weights": Quant(0b11, (256, 1), "f16")}
    blocks = Attr(scales=levels[0], mins=levels[0], super_scales=levels[1], super_mins=levels[1])
    yield matmul(3, 4096, 4096, "f16:u4:f16", "ab:any:ab", attr=blocks)
    paged = attention_problem(
        700, 9000, (8, 2), 32, "f16:s8", page=24, causal=True, mask=("qk", "u8"), **ALL_OPTIONS,
        attr=cache_scales(0b111),
    )  # fmt: skip
    yield made(dnn.AttentionDesc, **paged)
    yield made(dnn.AttentionDesc, **with_runtime_extents(attention_problem(1, 9000, (8, 4), 64)))
    new, pages = Desc((1, 8, 3000, 64), "f16"), Desc((5000, 8, 16, 64), "f16")
    tables = {"query_offsets": Desc((41,), "s32"), "block_table": Desc((40, 512), "s32")}
    yield made(dnn.CacheWriteDesc, new, new, pages, pages, Desc((40,), "s32"), **tables)
    yield concat(1, ((64, 333, 900), "f32", "aBc8b"), ((64, 1300, 900), "f32", "aBc8b"))
    yield made(dnn.ReorderDesc, Desc((4100, 3000), "s4"), Desc((4100, 3000), "s4", "BA4b8a"))
    yield made(dnn.SoftmaxDesc, rows, causal=True)
    yield made(dnn.TopKDesc, Desc((99, 50021), "f32"), Desc((99, 5), "s32"), Desc((99, 5), "f32"))
    yield made(dnn.GatherDesc, Desc((50021, 999), "f16"), Desc((RUNTIME,), "s32"), rows_of(999))
    yield made(dnn.ScatterDesc, rows_of(999), Desc((RUNTIME,), "s32"), Desc((5000, 999), "f16"))
    yield made(dnn.RopeDesc, Desc((9, 32, RUNTIME, 80), "f16"), table, table)
    yield made(dnn.TopKDesc, rows_of(RUNTIME), Desc((RUNTIME, RUNTIME), "s32"))
    heads = Desc((9, 32, 700, 64), "f16")
    for dims in ((700,), (9, 1, 700, 1)):
        yield made(dnn.RopeDesc, heads, table, table, positions=Desc(dims, "s32"))
    for tag, size in (("abcd", 112), ("acdb", RUNTIME)):
        image = Desc((RUNTIME, 320, size, size), "f16", tag)
        half = Desc((RUNTIME, 320, *[RUNTIME if size == RUNTIME else 56] * 2), "f16", tag)
        yield made(dnn.PoolingDesc, "max", image, half, kernel=3, strides=2, padding=1)
        yield made(dnn.GroupNormDesc, image, Desc((320,), "f16"), groups=32)
    yield made(dnn.ResamplingDesc, "linear", half, image)
    yield made(dnn.ReductionDesc, "mean", Desc((64, 9001, 384), "f16"), Desc((64, 1, 384), "f32"))
    padded = (Desc((rows, 3, 2), "f32", "aBC4b2c") for rows in (3, 7))
    yield made(dnn.FullyConnectedBackwardDataDesc, *padded, Desc((3, 7), "f32"))
    found = {"dst": Quant(0b01, mode="dynamic")}
    yield made(dnn.ReorderDesc, rows, Desc(rows.dims, "u8"), Attr(found, found))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_runtime_concat_is_checked(engine, trials, monkeypatch, axis):
    monkeypatch.setattr(kernel_module, "RUN_ON", {})
    srcs = [Desc((RUNTIME, 256), "f16"), Desc((RUNTIME, 256), "f32"), Desc((RUNTIME, 256), "f16")]
    assert [
        dnn.ConcatDesc(engine, srcs, axis, Desc((RUNTIME, 256 * 3**axis), "f16")).impl
    ] == trials


def rows_of(length):
    return Desc((RUNTIME, length), "f16")


@pytest.mark.parametrize("describe", [*large_problems()])
@pytest.mark.sampled(3)
def test_dnnpys_own_kernels_pass(engine, trials, monkeypatch, describe):
    usual = describe(engine)
    monkeypatch.setattr(kernel_module, "RUN_ON", {})
    restart()
    assert describe(engine).impl == usual.impl == trials[-1]
    small = shrunk(lowerings_of(usual)[0].folded).actual
    assert max(view.desc.nbytes for view in small.views.values()) < 2**21


@pytest.mark.parametrize("describe", [*large_problems()])
def test_a_kernel_that_does_nothing_fails(engine, monkeypatch, describe):
    usual = lowerings_of(describe(engine))[0].selection.ranked[0]
    monkeypatch.setattr(type(usual), "has_been_run", lambda kernel, facts: kernel is not usual)
    launches = type(usual).launches

    def idle(kernel, problem, facts):
        return [] if kernel is usual else launches(kernel, problem, facts)

    monkeypatch.setattr(type(usual), "launches", idle)
    restart()
    with pytest.warns(dnn.KernelCheckWarning, match=f"{usual.name} failed .* values differ"):
        assert describe(engine).impl != usual.name


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(4)
def test_a_shrunk_gemm_is_a_sound_problem_of_the_same_form(engine, seed):
    choices = random.Random(seed)
    sizes = (1, 5, 300, 2048), (7, 1024, 4099), (3, 1000, 4096), (1, 3, 32, 128)
    problem = random_matmul(choices, *sizes)
    pd = dnn.MatmulDesc(engine, **problem)
    if seed % 2:
        with contextlib.suppress(dnn.Error):
            pd = dnn.MatmulDesc(engine, **with_runtime_values(choices, pd.args, pd.attr))
    lowering = lowerings_of(pd)[0]
    large, (compiled, actual) = lowering.folded, shrunk(lowering.folded)
    assert compiled.admits(actual)
    assert actual.m < 300 and actual.n < 1000 and actual.k < 2000
    for name, view in actual.views.items():
        model = large.views[name]
        assert (view.dtype, view.groups, view.aligned) == (model.dtype, model.groups, model.aligned)
        for axis in (-2, -1) if name in ("src", "weights", "dst") else ():
            assert compiled.views[name].is_aligned(axis, 8) == model.is_aligned(axis, 8)
        if not any(axis.repeats for axis in view.axes) and view.desc.nbytes < 10**6:
            offsets = element_offsets(view.desc)
            assert np.unique(offsets).size == offsets.size


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", CASES)
def test_a_tensor_core_kernel_is_checked_with_the_tile_that_it_would_use(name, sm):
    lowering = ptxas.lower(sm, **CASES[name])
    kernel, facts = lowering.selection.ranked[0], lowering.policy.facts
    small, tuned = checker._stand_in(kernel, lowering.folded, facts, None)
    tiles = (
        kernel.tile(small.compiled, tuned),
        kernel.tile(main_part(kernel, lowering.folded), facts),
    )
    assert tiles[0] == tiles[1]
    assert plan(kernel, small.compiled, tuned)
