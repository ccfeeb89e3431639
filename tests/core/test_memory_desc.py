"""Memory descriptors: where tags and strides put each element, and numpy's view of their parts."""

import math
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from matmul_harness import offsets
from random_matmuls import PLAIN, random_desc, random_tag

import dnnpy as dnn
from dnnpy import RUNTIME
from dnnpy import MemoryDesc as Desc
from dnnpy._core.memory_desc import layout_of

RANDOMS = st.randoms(use_true_random=True)
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=5).map(tuple)


def tag_offsets(dims, tag):
    """By the definition: an array whose axes are the tag's letters, and then its blocks."""
    outer = [ord(letter) - ord("a") for letter in re.match("[a-zA-Z]+", tag)[0].lower()]
    blocks = [(int(size), ord(letter) - ord("a")) for size, letter in re.findall(r"(\d+)(.)", tag)]
    index, digits, sizes = list(np.indices(dims)), [], []
    for size, axis in reversed(blocks):
        index[axis], digit = np.divmod(index[axis], size)
        digits, sizes = [digit, *digits], [size, *sizes]
    shape = [*(index[axis].max() + 1 for axis in outer), *sizes]
    return np.ravel_multi_index([*(index[axis] for axis in outer), *digits], shape), math.prod(
        shape
    )


@given(SHAPES, RANDOMS, st.integers(0, 3))
def test_a_tag_places_each_element_by_its_definition(dims, random, blocks):
    tag = random_tag(random, len(dims), blocks)
    note(tag)
    desc = Desc(dims, "f16", tag)
    expected, count = tag_offsets(dims, tag)
    np.testing.assert_array_equal(offsets(desc), expected)
    assert desc.nbytes == 2 * count == 2 * math.prod(desc.padded_dims)
    assert Desc(dims, "f16", desc.tag) == desc


@given(SHAPES, RANDOMS)
def test_permute_is_the_inverse_of_numpys_transpose(dims, random):
    desc, order = random_desc(random, dims, "f32"), random.sample(range(len(dims)), len(dims))
    note(f"{desc} {order}")
    np.testing.assert_array_equal(offsets(desc.permute(order)).transpose(order), offsets(desc))


@given(SHAPES, RANDOMS)
def test_submemory_is_numpys_slice(dims, random):
    desc = random_desc(random, dims, "f32")
    for _ in range(2):
        starts = [random.choice((0, random.randrange(extent))) for extent in desc.dims]
        extents = [random.randint(1, d - start) for d, start in zip(desc.dims, starts, strict=True)]
        note(f"{desc} {extents} {starts}")
        blocks = [math.prod(block.size for block in axis.blocks) for axis in layout_of(desc).axes]
        if any(
            start % block or (extent % block and extent > block and start + extent < dim)
            for start, extent, dim, block in zip(starts, extents, desc.dims, blocks, strict=True)
        ):
            with pytest.raises(dnn.Unimplemented, match="cuts through a block"):
                desc.submemory(extents, starts)
            return
        part = desc.submemory(extents, starts)
        window = tuple(slice(s, s + extent) for s, extent in zip(starts, extents, strict=True))
        np.testing.assert_array_equal(offsets(part), offsets(desc)[window])
        desc = part


def regrouped(random, dims):
    """Other dims with the same product, which mostly keep the order of its factors."""
    factors = [f for extent in dims for f in {4: (2, 2), 6: (2, 3)}.get(extent, (extent,))]
    if random.random() < 0.2:
        random.shuffle(factors)
    new = [1]
    for factor in factors:
        new += [1] * random.choice((0, 0, 1, 1, 2))
        new[-1] *= factor
    return [*new[:11], math.prod(new[11:])] if len(new) > 11 else new


def is_strided(table):
    strides = [
        np.moveaxis(table, axis, 0)[-1].flat[0] - table.flat[0] for axis in range(table.ndim)
    ]
    steps = [stride // max(n - 1, 1) for stride, n in zip(strides, table.shape, strict=True)]
    return (table == table.flat[0] + np.tensordot(steps, np.indices(table.shape), 1)).all()


@given(SHAPES, RANDOMS)
def test_reshape_is_numpys_and_fails_only_where_data_would_move(dims, random):
    desc = random_desc(random, dims, "f32", PLAIN, may_repeat=True)
    new = regrouped(random, dims)
    note(f"{desc} {new}")
    expected = offsets(desc).reshape(new)
    if is_strided(expected):
        np.testing.assert_array_equal(offsets(desc.reshape(new)), expected)
    else:
        with pytest.raises(dnn.InvalidArguments, match="cannot reshape"):
            desc.reshape(new)


@pytest.mark.parametrize(
    ("dims", "tag", "new", "new_tag"),
    [
        ((2, 20, 3, 4), "aBcd16b", (2, 20, 12), "aBc16b"),
        ((2, 20, 12), "aBc16b", (1, 2, 20, 3, 1, 4), "abCdef16c"),
        ((2, 1, 3), "aBc8b", (2, 1, 3, 1), "aBcd8b"),
        ((2, 1, 3, 8), "acbd", (6, 8), "ab"),
        ((2, 0, 1), "abc", (1, 2, 0), "abc"),
        ((2, 3, 4), "any", (4, 6), "any"),
        ((2, 32, 3), "aBc16b", (64, 3), None),
        ((2, 32, 3), "aBc16b", (2, 2, 16, 3), None),
        ((2, 1, 3), "aBc8b", (2, 3), None),
        ((2, 0), "ab", (0,), None),
    ],
)
def test_reshape_of_blocked_padded_and_empty_axes(dims, tag, new, new_tag):
    if new_tag:
        assert Desc(dims, "f32", tag).reshape(new) == Desc(new, "f32", new_tag)
    else:
        with pytest.raises(dnn.InvalidArguments, match="cannot reshape"):
            Desc(dims, "f32", tag).reshape(new)


ALIASES = (
    "x=a nc=ab oi=ab cn=ba io=ba ncw=abc oiw=abc nwc=acb nchw=abcd oihw=abcd nhwc=acdb ohwi=acdb "
    "chwn=bcda hwio=cdba ndhwc=acdeb nChw16c=aBcd16b OIhw16i16o=ABcd16b16a hwigo=decab ntc=bac "
    "abx=abcd axb=acdb xba=cdba aBx16b=aBcde16b abx=a axb=ab"
)


@pytest.mark.parametrize("pair", ALIASES.split())
def test_named_tags(pair):
    alias, tag = pair.split("=")
    dims = (20, 21, 2, 3, 4)[: len(re.match("[a-zA-Z]+", tag)[0])]
    assert Desc(dims, "f32", alias).tag == tag


@pytest.mark.parametrize(
    ("desc", "nbytes"),
    [
        (Desc((2, 3), "f32", strides=(6, 1)), 48),
        (Desc((1, 3), "f32", strides=(100, 1)), 12),
        (Desc((4, 3), "f32", strides=(0, 1)), 12),
        (Desc((4, 6), "f32").submemory((2, 3), (1, 1)), 48),
        (Desc((3, 3), "s4"), 5),
        (Desc((2, 0), "f64"), 0),
        (Desc((2, 3), "f32", "any"), 0),
        (Desc((2, RUNTIME), "f32"), RUNTIME),
    ],
    ids=repr,
)
def test_sizes(desc, nbytes):
    assert desc.nbytes == nbytes


@pytest.mark.parametrize(
    ("given_type", "name"),
    [(np.float16, "f16"), (np.dtype("u1"), "u8"), (ml_dtypes.bfloat16, "bf16"), ("float32", "f32"),
     (ml_dtypes.int4, "s4"), (ml_dtypes.float8_e4m3fn, "f8_e4m3"), (float, "f64")],
)  # fmt: skip
def test_numpy_types_are_dtypes(given_type, name):
    assert Desc((2,), given_type).dtype == name


def test_descriptors_are_frozen_values():
    desc = Desc([2, np.int64(3)], np.float32)
    same = {desc, Desc((2, 3), "f32", "nc"), Desc((2, 3), "f32", strides=(3, 1))}
    assert same == {pickle.loads(pickle.dumps(desc))}
    tall = Desc((3, 3), "f32")
    others = [Desc((2, 3), "f32", tag) for tag in ("ba", "any", "aB4b")]
    assert desc not in (*others, Desc((2, 3), "s32"), tall.submemory((2, 3), (1, 0)))
    with pytest.raises(AttributeError):
        desc.dims = (3, 2)


PLAIN_2X3 = Desc((2, 3), "f32")
FAULTS = {
    r"dims=\(2, -3\).*at least 0": lambda: Desc((2, -3), "f32"),
    r"dims=\(2.0, 3\).*integers": lambda: Desc((2.0, 3), "f32"),
    r"dims=5.*sequence": lambda: Desc(5, "f32"),
    r"rank 13; the limit is 12": lambda: Desc((1,) * 13, "f32"),
    r"over 2\^59": lambda: Desc((2**40, 2**40), "f32"),
    r"dtype='f24' is not one of f64": lambda: Desc((2,), "f24"),
    r"dtype=.*complex64": lambda: Desc((2,), np.complex64),
    r"tag='abc' has 3 axes, but the tensor has 2": lambda: Desc((2, 3), "f32", "abc"),
    r"tag='aa' must name each axis once": lambda: Desc((2, 3), "f32", "aa"),
    r"tag='ab4b'.*capitals": lambda: Desc((2, 3), "f32", "ab4b"),
    r"tag='aB'.*capitals": lambda: Desc((2, 3), "f32", "aB"),
    r"tag='aB0b' is not a layout": lambda: Desc((2, 3), "f32", "aB0b"),
    r"tag=\(3, 1\).*strides=": lambda: Desc((2, 3), "f32", (3, 1)),
    r"tag='ab' and strides=\(3, 1\)": lambda: Desc((2, 3), "f32", "ab", strides=(3, 1)),
    r"strides=\(1,\) must have one entry": lambda: Desc((2, 3), "f32", strides=(1,)),
    r"strides=\(-3, 1\).*at least 0": lambda: Desc((2, 3), "f32", strides=(-3, 1)),
    r"to \(5,\): the counts differ": lambda: PLAIN_2X3.reshape((5,)),
    r"permutation=\(0, 0\)": lambda: PLAIN_2X3.permute((0, 0)),
    r"offsets=\(0, 2\).*axis 1 is out of bounds": lambda: PLAIN_2X3.submemory((2, 2), (0, 2)),
    r"one extent and one offset per axis": lambda: PLAIN_2X3.submemory((2,), (0,)),
    r"reshape.*RUNTIME": lambda: Desc((RUNTIME, 3), "f32").reshape((3,)),
    "counts differ$": lambda: Desc((RUNTIME, 384), "f32").reshape((RUNTIME, 12, 31)),
    "not known to be consecutive": lambda: Desc((RUNTIME, 4, 8), "f32", "acb").reshape(
        (RUNTIME, 32)
    ),
    r"submemory.*not any": lambda: Desc((2, 3), "f32", "any").submemory((1, 1), (0, 0)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_error_names_the_argument_its_value_and_the_rule(message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        FAULTS[message]()
