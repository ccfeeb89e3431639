"""Random layouts, attributes and whole problems. Each generator takes a `random.Random`."""

from string import ascii_lowercase as LETTERS

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Prelu, Select, Sum

PLAIN = ("row-major", "permuted", "strided", "part")
ALL_LAYOUTS = (*PLAIN, "blocked")

_HALF, _BYTES, _NIBBLES = ("f16", "bf16"), ("s8", "u8"), ("s4", "u4")
_SMALL_FLOATS = ("f8_e5m2", "f8_e4m3", "f4_e2m1")
_TYPES = ("f64", "f32", "s32", *_HALF, *_BYTES, *_NIBBLES, *_SMALL_FLOATS)
# The pairs of src and weights types that fast kernels take come up more often than by chance.
_FAMILIES = (
    (_HALF, (*_NIBBLES, *_BYTES, "f4_e2m1")),
    (("f32", *_HALF), _NIBBLES),
    (("f32",), ("f32",)),
    (("f16",), ("f16",)),
    (("bf16",), ("bf16",)),
    (_BYTES, (*_BYTES, *_NIBBLES)),
    (_SMALL_FLOATS, _SMALL_FLOATS),
    (_TYPES, _TYPES),
)
# Monotonic, so that the ends of an interval of sums bound the results.
_ELTWISE = (
    Eltwise("relu", 0.25),
    Eltwise("linear", -0.5, 1),
    Eltwise("elu", 1),
    Eltwise("clip", -40, 50),
)


def random_tag(random, rank, blocks=0):
    order = random.sample(LETTERS[:rank], rank)
    inner = [(random.choice((2, 3, 4, 8)), random.choice(order)) for _ in range(blocks)]
    blocked = {letter for _, letter in inner}
    outer = "".join(letter.upper() if letter in blocked else letter for letter in order)
    return outer + "".join(f"{size}{letter}" for size, letter in inner)


def random_desc(random, dims, dtype, layouts=ALL_LAYOUTS, may_repeat=False):
    """Row-major half of the time, since that is what folds and what fast kernels take."""
    rank = len(dims)
    layout = random.choice(layouts) if random.random() < 0.5 else "row-major"
    if layout == "permuted":
        transposed = LETTERS[:rank][:-2] + LETTERS[:rank][-2:][::-1]
        return Desc(dims, dtype, random.choice((transposed, random_tag(random, rank))))
    if layout == "blocked":
        return Desc(dims, dtype, random_tag(random, rank, blocks=random.randint(1, 3)))
    if layout in ("strided", "part"):
        spare = [
            random.choice((0, 0, 1, 8) if rank - axis < 4 else (0, 0, 0, 1)) for axis in range(rank)
        ]
        whole = Desc([d + s for d, s in zip(dims, spare, strict=True)], dtype)
        if layout == "part":
            return whole.submemory(dims, [random.randint(0, s) for s in spare])
        strides = [0 if may_repeat and random.random() < 0.2 else s for s in whole.strides]
        return Desc(dims, dtype, strides=strides)
    return Desc(dims, dtype, "any" if layout == "any" else None)


def random_mask(random, rank):
    last, full = 1 << (rank - 1), (1 << rank) - 1
    return random.choice((0, last, last >> 1, last | last >> 1, full, random.randint(0, full)))


def random_operand(random, dims, dtypes, layouts):
    mask = random_mask(random, len(dims))
    extents = [extent if mask >> axis & 1 else 1 for axis, extent in enumerate(dims)]
    return random_desc(random, extents, random.choice(dtypes), layouts, may_repeat=True)


def random_quant(random, rank, dtypes, sizes):
    """`sizes` holds the group sizes to choose from, for each of the last two axes."""
    mask = random_mask(random, rank)
    groups = [random.choice(sizes[i]) if mask >> (rank - 2 + i) & 1 else 1 for i in range(2)]
    tag = random.choice((None, None, None, "any", random_tag(random, rank)))
    return Quant(mask, groups if mask else None, random.choice(dtypes), tag=tag)


def random_post_ops(random, dims, layouts):
    def operand(*dtypes):
        return random_operand(random, dims, dtypes or ("f32", "f16", "bf16", "s8", "u4"), layouts)

    makers = (
        lambda: random.choice(_ELTWISE),
        lambda: Binary(random.choice(("add", "sub", "mul", "min", "max")), operand()),
        lambda: Select(operand(), operand("s8")),
        lambda: Prelu(random_mask(random, len(dims))),
        lambda: Sum(random.choice((1, -0.5)), random.choice((0, 2))),
    )
    return [random.choice(makers)() for _ in range(random.choice((0, 0, 1, 1, 2, 4)))]


def random_parameters(random, rank, types, sizes):
    """Scales and zero points, as Attr's arguments. `sizes` has group sizes by argument."""
    scale_types = ("f32", "f16", "bf16", "e8m0", "f8_e4m3", "f8_e5m2")
    scales, zero_points = {}, {}
    for name, dtype in types.items():
        is_narrow = dnn.DType(dtype).bits <= 8
        chance = 0.7 if is_narrow and name == "weights" else 0.4 if is_narrow else 0.1
        if random.random() < chance:
            scales[name] = random_quant(random, rank, scale_types, sizes[name])
        if random.random() < chance / 2:
            own = (dtype,) * 4 if dnn.DType(dtype).is_integer else ()
            dtypes = (*own, "s32", "s8", "u4", "f16")
            zero_points[name] = random_quant(random, rank, dtypes, sizes[name])
    return {"scales": scales, "zero_points": zero_points}


def random_matmul(random, ms, ks, ns, groups, layouts=ALL_LAYOUTS):
    """MatmulDesc's arguments, with M, K, N and the groups along K taken from those given."""
    rank = random.choice((2, 2, 3, 3, 3, 4, 4, 5, 12))
    batch = [random.choice((1, 2, 3) if rank < 6 else (1, 1, 2)) for _ in range(rank - 2)]
    m, k, n = (random.choice(extents) for extents in (ms, ks, ns))
    shares_weights = random.random() < 0.4
    src_batch, weights_batch = list(batch), list(batch)
    for axis in range(rank - 2):
        broadcast = weights_batch if shares_weights else random.choice((src_batch, weights_batch))
        if shares_weights or random.random() < 0.4:
            broadcast[axis] = 1
    dims = {"src": (*src_batch, m, k), "weights": (*weights_batch, k, n), "dst": (*batch, m, n)}
    src_type, weights_type = map(random.choice, random.choice(_FAMILIES))
    dst_type = random.choice(("f32", "f32", "bf16", src_type, random.choice(_TYPES)))
    types = {"src": src_type, "weights": weights_type, "dst": dst_type}
    problem = {
        name: random_desc(random, dims[name], types[name], (*layouts, "any"), name != "dst")
        for name in dims
    }
    if random.random() < 0.5:
        problem["weights"] = Desc(dims["weights"], weights_type, "any")
    if random.random() < 0.4:
        problem["bias"] = random_operand(random, dims["dst"], ("f32", "bf16", "s32"), layouts)
    across = (1, 1, 1, 2, 3, 16)
    sizes = {"src": (across, groups), "weights": (groups, across), "dst": (across, across)}
    problem["attr"] = Attr(
        **random_parameters(random, rank, types, sizes),
        post_ops=random_post_ops(random, dims["dst"], (*layouts, "any")),
        scratchpad=random.choice(("library", "user")),
    )
    return problem


def random_reorder(random):
    rank = random.choice((1, 2, 2, 3, 3, 4, 5, 12))
    extents = (1, 2, 3, 8, 17, 32, 70) if rank < 4 else (1, 2, 3, 8) if rank < 6 else (1, 1, 2)
    dims = [random.choice(extents) for _ in range(rank)]
    types = {"src": random.choice(_TYPES)}
    types["dst"] = random.choice((types["src"], random.choice(_TYPES)))
    problem = {
        name: random_desc(random, dims, dtype, (*ALL_LAYOUTS, "permuted", "blocked"), name == "src")
        for name, dtype in types.items()
    }
    if rank == 1 or random.random() < 0.3:
        return problem | {"attr": Attr()}
    sizes = dict.fromkeys(types, ((1, 1, 2, 8), (1, 1, 3, 16)))
    post_ops = [Sum(0.5)] * (random.random() < 0.3)
    return problem | {
        "attr": Attr(**random_parameters(random, rank, types, sizes), post_ops=post_ops)
    }


def with_runtime_values(random, args, attr):
    """MatmulDesc's arguments with some of M, K, N and the batch left to the call.

    `args` are those of the descriptor that knows them all, and are what the call will bring.
    """
    rank = len(args["dst"].dims)
    batch = list(range(rank - 2))
    axes = {"src": [*batch, "m", "k"], "weights": [*batch, "k", "n"], "dst": [*batch, "m", "n"]}
    late = random.sample([*batch, "m", "k", "n"], random.randint(1, 3))
    late = [a for a in late if a not in batch or args["dst"].dims[a] > 1]
    problem = {}
    for name in args.keys() & {"src", "weights", "bias", "dst"}:
        desc = args[name]
        dims = [
            RUNTIME if axis in late and not (extent == 1 and (axis in batch or name == "bias"))
            else extent
            for axis, extent in zip(axes.get(name, axes["dst"]), desc.dims, strict=True)
        ]  # fmt: skip
        strides = [1 if stride == 1 else RUNTIME for stride in desc.strides]
        problem[name] = desc
        if RUNTIME in dims:
            problem[name] = Desc(dims, desc.dtype, strides=strides)
    return problem | {"attr": attr}
