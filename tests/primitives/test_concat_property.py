"""Every concat and reorder kernel against numpy, on drawn layouts."""

import numpy as np
from concat_harness import as_gpu, check_every_concat_kernel, write_with_junk_padding
from harness import Guarded, assert_within, few_examples, random_arguments
from hypothesis import event, given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy._core.memory_desc import layout_of
from dnnpy.post_ops import Eltwise

DTYPES = st.sampled_from("f16 s8 f32 u8 f16 s8 bf16 s32 f64 f8_e4m3 u4".split())
EXTENTS = st.sampled_from([13, 16, 1, 2, 3, 32, 15, 17, 8, 31, 48, 67, 0])
FEATURE_TAGS = ["aBx16b", "axb", "abx", "aBx16b", "aBx32b", "aBx8b", "aBx4b", "ABx4a4b"]


@st.composite
def tags(draw, rank):
    if rank > 1 and draw(st.integers(0, 5)) < 5:
        return draw(st.sampled_from(FEATURE_TAGS))
    return "".join(draw(st.permutations("abcde"[:rank])))


@st.composite
def tensors(draw, dims, dtype, tag):
    """Dense, or part of a larger tensor."""
    desc = dnn.MemoryDesc(dims, dtype, tag)
    if draw(st.integers(0, 3)) < 3:
        return desc
    plain = [not axis.blocks for axis in layout_of(desc).axes]
    before, after = ([draw(st.integers(0, 2)) * p for p in plain] for _ in range(2))
    larger = [sum(each) for each in zip(before, dims, after, strict=True)]
    return dnn.MemoryDesc(larger, dtype, tag).submemory(dims, before)


@st.composite
def shapes(draw):
    rank = draw(st.sampled_from([4, 4, 3, 2, 5, 1]))
    dims = [draw(st.sampled_from([2, 4, 1, 3, 8, 5])) for _ in range(rank)]
    dims[1 % rank] = draw(EXTENTS.filter(bool))
    return dims


@st.composite
def concats(draw):
    dims = draw(shapes())
    axis = draw(st.sampled_from([1, 1, 1, *range(len(dims))])) % len(dims)
    extents = draw(st.lists(EXTENTS, min_size=1, max_size=5))
    common = draw(DTYPES), draw(tags(len(dims)))
    mixes_types, mixes_tags, has_attr = (draw(st.integers(0, 3)) == 3 for _ in range(3))

    def tensor(extent):
        dtype = draw(DTYPES) if mixes_types else common[0]
        tag = draw(tags(len(dims))) if mixes_tags else common[1]
        return draw(tensors([*dims[:axis], extent, *dims[axis + 1 :]], dtype, tag))

    attr = None
    if has_attr:
        scaled = draw(st.sets(st.integers(0, len(extents) - 1)))
        post_ops = draw(st.sampled_from([[Eltwise("linear", 0.5, 2)], [Eltwise("relu")], []]))
        attr = dnn.Attr(scales={f"src_{i}": dnn.Quant() for i in scaled}, post_ops=post_ops)
    return [tensor(extent) for extent in extents], axis, tensor(sum(extents)), attr


@few_examples(35)
@given(concats(), st.data())
def test_every_concat_kernel_equals_numpy(stream, problem, data):
    engine = as_gpu(stream.engine) if data.draw(st.booleans()) else stream.engine
    views = dnn.ConcatDesc(engine, *problem).src_views
    in_place = [i for i, view in enumerate(views) if view and data.draw(st.integers(0, 4)) == 4]
    misalign = data.draw(st.sampled_from([0, 0, 0, 1, 3]))
    for name in check_every_concat_kernel(
        engine, stream, np.random.default_rng(0), *problem, in_place=in_place, misalign=misalign
    ):
        event(name)


@st.composite
def reorders(draw):
    dims, dtype = draw(shapes()), draw(DTYPES)
    src_tag, dst_tag = draw(
        st.permutations([draw(tags(len(dims))), draw(st.just("abx") | tags(len(dims)))])
    )
    src = draw(tensors(dims, dtype, src_tag))
    dst = draw(tensors(dims, draw(st.just(dtype) | DTYPES), dst_tag))
    mask = draw(st.none() | st.integers(0, 2 ** len(dims) - 1))
    scales = {} if mask is None else {"src": dnn.Quant(mask)}
    post_ops = draw(st.sampled_from([[], [], [Eltwise("linear", 0.5, 2)]]))
    return src, dst, dnn.Attr(scales=scales, post_ops=post_ops)


@few_examples(35)
@given(reorders(), st.booleans(), st.sampled_from([0, 0, 0, 1]))
def test_the_chosen_reorder_kernel_equals_numpy(stream, problem, is_gpu, misalign):
    pd = dnn.ReorderDesc(as_gpu(stream.engine) if is_gpu else stream.engine, *problem)
    event(pd.impl)
    values = random_arguments(np.random.default_rng(0), pd.args)
    guarded = {name: Guarded(pd.engine, desc, None, misalign) for name, desc in pd.args.items()}
    for name in guarded.keys() - {"dst"}:
        write_with_junk_padding(guarded[name].memory, stream, values[name])
    pd.create().execute(stream, **{name: each.memory for name, each in guarded.items()})
    result = guarded["dst"].memory.numpy()
    expected = values["src"] * values.get("src_scales", 1)
    assert_within(result.astype(np.float64), expected, 0, values, pd.attr, pd.args["dst"].dtype)
    guarded["dst"].check_surroundings(result)
