"""Runs a concat whose sources have junk in their padding, and judges it by numpy.concatenate."""

import attrs
import numpy as np
from harness import Guarded, assert_within, random_arguments
from ocloc import pretend

import dnnpy as dnn
from dnnpy._core.memory_desc import layout_of, with_axes


def sources(extents, dtype="f32", tag=None, dims=(2, None, 3, 4)):
    return [dnn.MemoryDesc([e if d is None else d for d in dims], dtype, tag) for e in extents]


def as_gpu(engine):
    """The same device with a GPU's kernels."""
    return pretend(engine, attrs.evolve(engine._backend.facts, kind="gpu"))


def write_with_junk_padding(memory, stream, values):
    desc = memory.desc
    whole = with_axes(desc, [axis._replace(extent=axis.padded) for axis in layout_of(desc).axes])
    padded = np.full(desc.padded_dims, 3.0)
    padded[tuple(map(slice, desc.dims))] = values
    memory.view(whole).write(stream, padded)


def check_concat(pd, stream, rng, misalign=0):
    """Also checks every byte round the result: padding is zero, gaps and guards are untouched."""
    values = random_arguments(rng, {f"src_{i}": src for i, src in enumerate(pd.srcs)} | {**pd.args})
    guarded = {name: Guarded(pd.engine, desc, None, misalign) for name, desc in pd.args.items()}
    args = {name: each.memory for name, each in guarded.items()}
    for name in args.keys() - {"dst"}:
        write_with_junk_padding(args[name], stream, values[name])
    for index in pd.in_place:
        write_with_junk_padding(
            args["dst"].view(pd.src_views[index]), stream, values[f"src_{index}"]
        )
    pd.create().execute(stream, **args)

    result = args["dst"].numpy()
    scaled = [values[f"src_{i}"] * values.get(f"src_{i}_scales", 1) for i in range(len(pd.srcs))]
    expected = np.concatenate(scaled, pd.axis)
    if pd.attr == dnn.Attr() and {src.dtype for src in pd.srcs} == {pd.args["dst"].dtype}:
        np.testing.assert_array_equal(result.astype(np.float64), expected)
    else:
        assert_within(result.astype(float), expected, 0, values, pd.attr, pd.args["dst"].dtype)
    guarded["dst"].check_surroundings(result)


def check_every_concat_kernel(engine, stream, rng, *problem, misalign=0, **options):
    """Returns the short names of the kernels that it checked."""
    impls = dnn.ConcatDesc(engine, *problem, **options).impls
    for impl in impls:
        try:
            pd = dnn.ConcatDesc(engine, *problem, **options, impl=impl)
            if misalign and impl != impls[-1]:  # The call dispatches afresh, and may be declined.
                try:
                    check_concat(pd, stream, rng, misalign)
                except dnn.Unimplemented:
                    check_concat(pd, stream, rng)
            else:
                check_concat(pd, stream, rng, misalign)
        except AssertionError as error:
            error.add_note(f"kernel: {impl}")
            raise
    return [impl.split(":")[-1] for impl in impls]
