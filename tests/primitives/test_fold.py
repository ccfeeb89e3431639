"""The reshape: it changes no result, and it is refused only where none exists."""

import itertools
import logging
import math

import numpy as np
import pytest
from harness import check_matmul
from hypothesis import given, note
from hypothesis import strategies as st
from matmul_harness import dims_of, matmul, offsets, run
from random_matmuls import ALL_LAYOUTS, PLAIN, random_matmul, random_reorder

import dnnpy as dnn
from dnnpy import MemoryDesc as Desc
from dnnpy import Quant
from dnnpy._codegen.problem import ReorderProblem
from dnnpy._codegen.view import View
from dnnpy._core.axes import LayoutError
from dnnpy._core.frozen_map import FrozenMap
from dnnpy._core.memory_desc import layout_of
from dnnpy.attrs.quant import parameter_desc
from dnnpy.gpu.generic.gemm.ref import GemmRef
from dnnpy.post_ops import Binary, Prelu, Select, Sum
from dnnpy.primitives import gemm
from dnnpy.primitives.base.fold import apply_fold, choose_fold, merge_view
from dnnpy.primitives.base.side_views import side_views
from dnnpy.primitives.matmul import matmul_views


def scaled(shapes, argument, mask, groups=None):
    return matmul(shapes, scales={argument: Quant(mask, groups)})


def shifted(shapes, argument, mask):
    return matmul(shapes, "u8:s8:f32", zero_points={argument: Quant(mask)})


def f32(dims):
    return Desc(dims_of(dims), "f32")


def selecting(operand, cond):
    return matmul(ROWS, post_ops=[Select(f32(operand), Desc(dims_of(cond), "s8"))])


ROWS, BATCHES = "2x3x8:1x8x5", "2x3x4x8:2x3x8x5"

# Each case is a problem, the shapes of its nested gemm, and the tensor that stops a further fold.
# The W cases are those where a shift of the masks, as in oneDNN, reads the wrong values. The C
# cases are legal folds that oneDNN gives up on.
CASES = {
    "W1 a leading batch bit": (scaled(BATCHES, "weights", 9), "6x4x8:6x8x5", "weights"),
    "W1 beside an extent of 1": (scaled("2x1x4x8:2x1x8x5", "weights", 9), "2x4x8:2x8x5", "weights"),
    "W1 with groups": (
        scaled("2x3x4x64:2x3x64x5", "weights", 13, (32, 1)), "6x4x64:6x64x5", "weights"
    ),
    "W1 zero points": (shifted(BATCHES, "weights", 9), "6x4x8:6x8x5", "weights"),
    "W2 a trailing batch bit": (scaled(BATCHES, "weights", 10), BATCHES, "weights_scales"),
    "W2 zero points": (shifted(BATCHES, "weights", 10), BATCHES, "weights_zero_points"),
    "W3 mask 2 is M": (scaled(ROWS, "src", 2), ROWS, "src_scales"),
    "W4 mask 2 at M=1": (scaled("2x1x8:1x8x5", "src", 2), "2x8:8x5", None),
    "W4 mask 6 at M=1": (scaled("2x1x8:1x8x5", "src", 6), "2x8:8x5", None),
    "W4 with groups": (scaled("2x1x64:1x64x5", "src", 6, (1, 32)), "2x64:64x5", None),
    "W5 groups on K alone": (scaled("2x1x64:1x64x5", "src", 4, (1, 32)), "2x64:64x5", None),
    "W6 dst scales": (scaled(ROWS, "dst", 6), ROWS, "dst_scales"),
    "W8 a full condition": (selecting("1x1x5", "2x3x5"), "6x8:8x5", None),
    "W8 a partial condition": (selecting("2x3x5", "2x1x5"), ROWS, "post_op_0_cond"),
    "C1 prelu mask 0": (matmul(ROWS, post_ops=[Prelu(0)]), "6x8:8x5", None),
    "C1 prelu mask 4": (matmul(ROWS, post_ops=[Prelu(4)]), "6x8:8x5", None),
    "C1 prelu mask 3": (matmul(ROWS, post_ops=[Prelu(3)]), "6x8:8x5", None),
    "C1 prelu mask 8": (matmul(BATCHES, post_ops=[Prelu(8)]), "6x4x8:6x8x5", "weights"),
    "C1 prelu stays transposed": (matmul("1x3x8:1x8x5", post_ops=[Prelu(6)]), "3x8:8x5", None),
    "C1 prelu has axis 1 innermost": (
        matmul("2x3x4x8:1x1x8x5", post_ops=[Prelu(7)]), "2x3x4x8:1x1x8x5", "post_op_0"
    ),
    "C2 K alone": (scaled("2x3x64:1x64x5", "src", 4, (1, 32)), "6x64:64x5", None),
    "C2 M and K repeat": (
        scaled("2x3x64:1x64x5", "src", 6, (1, 32)), "2x3x64:1x64x5", "src_scales"
    ),
    "C3 the second choice": (matmul("2x3x4x8:1x1x8x5", bias=f32("1x1x4x5")), "6x4x8:1x8x5", "bias"),
    "C4 a partial fold": (matmul("2x3x4x8:2x1x8x5"), "2x12x8:2x8x5", "weights"),
    "C5 the stride of an extent of 1": (matmul("2x1x3x8:1x1x8x5", tags="acbd::"), "6x8:8x5", None),
    "a scale for each batch": (scaled(ROWS, "src", 1), "6x8:8x5", None),
    "groups of rows": (scaled("2x4x8:1x8x5", "src", 3, (2, 1)), "8x8:8x5", None),
    "partial groups of rows": (scaled(ROWS, "src", 3, (2, 1)), ROWS, "src_scales"),
    "bias that repeats": (matmul(ROWS, bias=f32("1x3x5")), ROWS, "bias"),
    "bias for each batch": (matmul(ROWS, bias=f32("2x1x5")), ROWS, "bias"),
    "an operand that repeats": (
        matmul(ROWS, post_ops=[Binary("add", f32("1x3x5"))]), ROWS, "post_op_0"
    ),
    "an operand for each batch": (
        matmul(ROWS, post_ops=[Binary("add", f32("2x1x5"))]), ROWS, "post_op_0"
    ),
    "transposed src": (matmul(ROWS, tags="acb::"), ROWS, "src"),
    "src with gaps": (
        matmul(ROWS) | {"src": Desc((2, 3, 8), "f32", strides=(32, 8, 1))}, ROWS, "src"
    ),
    "two-way broadcast": (matmul("2x1x4x8:1x2x8x5"), "2x1x4x8:1x2x8x5", "src"),
}  # fmt: skip


def nested_shapes(pd):
    return ":".join("x".join(map(str, pd.nested.args[name].dims)) for name in ("src", "weights"))


@pytest.mark.parametrize("name", CASES)
def test_case(stream, rng, name):
    problem, shapes, culprit = CASES[name]
    pd = dnn.MatmulDesc(stream.engine, **problem)
    assert nested_shapes(pd) == shapes
    if culprit:
        dims = "x".join(map(str, pd.args[culprit].dims))
        assert f" {culprit} ({dims}): " in pd.explain()
    else:
        assert "stay apart" not in pd.explain()
    check_matmul(pd, stream, rng)


def test_w7_a_group_without_its_bit_is_refused_before_any_fold(engine):
    with pytest.raises(dnn.InvalidArguments, match=r"weights_scales.*\(32, 1\).*mask=0b100"):
        dnn.MatmulDesc(engine, **scaled("2x3x64:1x64x5", "weights", 4, (32, 1)))


@pytest.mark.parametrize(("tag", "shapes"), [("abc", "6x8:8x5"), ("bac", ROWS)])
def test_w8_the_dropout_mask_folds_too(stream, monkeypatch, tag, shapes):
    problem = matmul(ROWS, dropout=dnn.Dropout(Desc((2, 3, 5), "u8", tag)))
    values = {"src": 1, "weights": 1, "dropout_probability": 0.5, "dropout_seed": 3}
    pd = dnn.MatmulDesc(stream.engine, **problem)
    assert nested_shapes(pd) == shapes
    folded = run(pd, stream, **values)
    monkeypatch.setenv("DNNPY_RESHAPE", "0")
    unfolded = run(dnn.MatmulDesc(stream.engine, **problem), stream, **values)
    assert 5 < folded["dropout_mask"].sum() < 25
    np.testing.assert_array_equal(folded["dst"], folded["dropout_mask"] * 16)
    np.testing.assert_array_equal(folded["dst"], unfolded["dst"])


class BlocksRows(GemmRef):
    name = "test:gemm:blocks_rows"

    def layouts(self, problem, facts):
        dims = problem.src.desc.dims
        return {"src": Desc(dims, "f32", {2: "Ab4a", 3: "aBc4b"}[len(dims)])}


def test_w9_a_layout_that_cannot_be_unfolded_undoes_the_fold(stream, rng, monkeypatch):
    monkeypatch.setattr(gemm, "GEMM", (BlocksRows(),))
    pd = dnn.MatmulDesc(stream.engine, **matmul(ROWS, tags="any::"), impl="blocks_rows")
    assert nested_shapes(pd) == ROWS and pd.args["src"].tag == "aBc4b"
    assert "undone: src was given layout Ab4a" in pd.explain()
    check_matmul(pd, stream, rng)


@pytest.mark.parametrize(("mask", "scales"), [(4, (1, 32)), (6, (1, 32)), (7, (4, 32))])
def test_grouped_src_scales_fold_with_the_tokens(stream, rng, mask, scales):
    quants = {"src": Quant(mask, (1, 128), "f16"), "weights": Quant(6, (128, 1), "f16")}
    problem = matmul("4x1x4096:1x4096x16", "s8:u4:f32", scales=quants)
    pd = dnn.MatmulDesc(stream.engine, **problem)
    assert nested_shapes(pd) == "4x4096:4096x16"
    assert pd.nested.args["src_scales"].dims == scales
    check_matmul(pd, stream, rng)


def test_folding_can_be_turned_off(stream, rng, monkeypatch):
    problem = scaled("2x3x4x8:1x1x8x5", "src", 1)
    assert nested_shapes(dnn.MatmulDesc(stream.engine, **problem)) == "24x8:8x5"
    monkeypatch.setenv("DNNPY_RESHAPE", "0")
    pd = dnn.MatmulDesc(stream.engine, **problem)
    assert nested_shapes(pd) == "2x3x4x8:1x1x8x5" and "DNNPY_RESHAPE=0" in pd.explain()
    check_matmul(pd, stream, rng)


def test_every_tensor_that_blocks_a_fold_is_named_once_with_the_callers_dims(engine):
    problem = matmul("2x3x4x8:1x1x8x5", tags="::bcad", bias=f32("1x3x4x5"), post_ops=[Sum()])
    (line,) = (line for line in dnn.MatmulDesc(engine, **problem).explain().splitlines()
               if "axes 0 and 1 stay apart" in line)  # fmt: skip
    assert "bias (1x3x4x5)" in line and line.count("dst (2x3x4x5)") == 1 and "src" not in line


def test_verbose_names_the_tensor_that_blocks_a_fold(engine, caplog):
    dnn.set_verbose("dispatch")
    try:
        with caplog.at_level(logging.INFO, "dnnpy"):
            dnn.MatmulDesc(engine, **scaled(ROWS, "src", 2))
    finally:
        dnn.set_verbose("none")
    assert "stay apart: src_scales (1x3x1)" in caplog.text


def small_gemm(random, layouts):
    problem = random_matmul(random, (1, 2, 3, 4, 6), (1, 4, 6), (1, 5), (1, 2, 4), layouts)
    note(repr(problem))
    attr = problem.pop("attr")
    return gemm.gemm_work(matmul_views(problem, attr), attr)[0][1]


def small_reorder(random):
    problem = random_reorder(random)
    note(repr(problem))
    views = {name: View.of(name, problem[name], written=name == "dst") for name in ("src", "dst")}
    views |= side_views(problem["attr"], views, {}, ("src", "dst"))
    return ReorderProblem(views=FrozenMap(views))


def reads(view):
    """The offset that `view` reads at each index of its extents."""
    along = [
        np.arange(extent) // group * (dim > 1)
        for extent, group, dim in zip(view.extents, view.groups, view.desc.dims, strict=True)
    ]
    return offsets(view.desc)[np.ix_(*along)]


def reads_by_result(problem, name):
    """For each element of dst, in row-major order, the offsets that it reads in view `name`."""
    table, dst = reads(problem.views[name]), problem.dst.extents
    if problem.kind == "reorder" or not name.startswith(("src", "weights")):
        return table.ravel()
    table = (
        table[..., None, :] if name.startswith("src") else table.swapaxes(-1, -2)[..., None, :, :]
    )
    return np.broadcast_to(table, (*dst, problem.k)).reshape(-1, problem.k)


@given(st.randoms(use_true_random=True), st.booleans())
def test_folded_and_unfolded_problems_read_the_same_offsets(random, is_gemm):
    problem = small_gemm(random, ALL_LAYOUTS) if is_gemm else small_reorder(random)
    folded = apply_fold(problem, choose_fold(problem).fold)
    for name, view in problem.views.items():
        np.testing.assert_array_equal(
            reads_by_result(folded, name), reads_by_result(problem, name), name
        )
        if view.written:  # Its padding has to be zeroed.
            assert layout_of(folded.views[name].desc).span == layout_of(view.desc).span


@pytest.mark.parametrize("mask", range(4))
def test_every_small_grouping_merges_exactly_when_one_group_size_reads_the_same(mask):
    for outer, inner, *groups in itertools.product(range(1, 5), repeat=4):
        if any(size > 1 and not mask >> axis & 1 for axis, size in enumerate(groups)):
            continue
        desc = parameter_desc(Quant(mask, groups, "f32"), "scales", (outer, inner))
        view = View.of("scales", desc, (outer, inner), tuple(groups), is_parameter=True)
        line, index = reads(view).ravel(), np.arange(outer * inner)
        if any((index // size == line).all() for size in index + 1):
            np.testing.assert_array_equal(reads(merge_view(view, 0)), line)
        else:
            with pytest.raises(LayoutError):
                merge_view(view, 0)


def can_be_one_axis(problem, first, last):
    """Tries every stride and group for every view. Only parameters can have groups."""
    for name, view in problem.views.items():
        table = reads(view)
        lacks_m = name.startswith("weights") and last == len(view.extents) - 2
        line = table[(0,) * first + (slice(None),) * (last + 1 - lacks_m - first)]
        line = line.reshape(math.prod(view.extents[first : last + 1 - lacks_m]), -1)[:, 0]
        line, index = line - line[0], np.arange(len(line))
        groups = range(1, len(line) + 1) if view.is_parameter else [1]
        strides = [0] if lacks_m else np.unique(line)[:2]
        if not any((index // g * s == line).all() for g, s in itertools.product(groups, strides)):
            return False
    return True


@given(st.randoms(use_true_random=True))
def test_a_fold_reaches_the_least_rank_that_brute_force_finds(random):
    problem = small_gemm(random, PLAIN)
    rows = len(problem.dst.extents) - 1
    fewest = [0]  # fewest[i]: the least number of axes that the first i can become
    for last in range(rows):
        starts = (first for first in range(last) if can_be_one_axis(problem, first, last))
        fewest.append(1 + min(fewest[first] for first in (last, *starts)))
    assert rows - len(choose_fold(problem).fold) == fewest[-1]
