"""Each driver's reading of a case: its main tensors, or the rule that the case breaks."""

from collections.abc import Sequence

import attrs

from . import algorithms, layer_drivers
from .attributes import (
    check_eltwise,
    each,
    laid_out,
    make_tensor,
    masked,
    with_attributes,
    with_batch,
)
from .formats import FORMATS
from .problem import Dims, Groups, Problem, Skip, Tensor, out_of_scope, require
from .script import Case, Choice


def problem_of(case: Case) -> Problem:
    """Raises Skip for a case that is invalid or out of scope."""
    if case.skip:
        raise Skip(case.skip)
    problem = with_attributes(_DRIVERS[case.driver](case), layer_drivers.in_dnnpys_terms(case))
    for name, tensor in problem.tensors.items():
        if tensor.dtype == "e8m0" and not name.endswith("_scales"):
            require(problem.kind == "reorder" and problem.plain, "e8m0 is for scales")
        if name in problem.outputs and tensor.strides and tensor.size:
            steps = zip(tensor.dims, tensor.strides, strict=True)
            require(all(stride or dim == 1 for dim, stride in steps), "an output has a stride of 0")
    return problem


def _broadcast(left: Dims, right: Dims) -> Dims:
    pairs = list(zip(left, right, strict=True))
    require(all(a == b or 1 in (a, b) for a, b in pairs), "the dims do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def _matmul(case: Case) -> Problem:
    if case["--encoding"].strip(":"):
        raise out_of_scope("sparse memory")
    if case["--grouped"]:
        return _grouped_matmul(case, case["--grouped"])
    src, weights, *stated = case.shapes
    require(len(src) == len(weights) >= 2, "src and weights need one rank, of at least 2")
    require(src[-1] == weights[-2], "K differs between src and weights")
    dst = (*_broadcast(src[:-2], weights[:-2]), src[-2], weights[-1])
    require(stated in ([], [dst]), "the dims given for dst are not the product's")

    rows, columns = 1 << len(src) - 2, 1 << len(src) - 1
    left, right = (*case["--runtime_dims_masks"], 0)[:2]
    agree = bool(left & columns) == bool(right & rows) and not (left ^ right) & rows - 1
    require(agree, "the runtime masks of src and weights disagree")
    masks = (left, right, left & columns - 1 | right & columns)

    tensors = _matrices(case, (src, weights, dst), masks)
    if case["--bia-dt"]:
        bias = make_tensor(masked(dst, case["--bia_mask"]), case["--bia-dt"], "abx")
        tensors["bias"] = attrs.evolve(bias, runtime_mask=masks[2] & case["--bia_mask"])
    return Problem("matmul", tensors)


def _matrices(case: Case, shapes: Sequence[Dims], runtime_masks: Dims) -> dict[str, Tensor]:
    options = {"src": "--stag", "weights": "--wtag", "dst": "--dtag"}
    described = zip(shapes, each(case["--dt"], 3), case["--strides"], runtime_masks, strict=True)
    return {
        name: laid_out(case, option, *details)
        for (name, option), details in zip(options.items(), described, strict=True)
    }


def _grouped_matmul(case: Case, groups: Groups) -> Problem:
    src, weights, *stated = case.shapes
    count, along_k = len(groups.sizes), groups.axis
    form = "groups along K need MxK:KxN" if along_k else "groups of rows need MxK:GxKxN"
    require((len(src), len(weights)) == (2, 3 - along_k), form)
    require(along_k or weights[0] == count, "G differs between --grouped and the weights")
    require(src[-1] == weights[-2], "K differs between src and weights")
    require(groups.ends[-1] == src[along_k], f"the groups' sizes do not add up to {'MK'[along_k]}")
    dst = (*[count] * along_k, src[0], weights[-1])
    require(stated in ([], [dst]), "the dims given for dst are not the product's")

    left, right = (*case["--runtime_dims_masks"], 0)[:2]
    of_matrix, of_count = divmod(right, 2 - along_k)
    require(not of_count, "a runtime number of groups")
    require(left >> 1 & 1 == of_matrix & 1, "the runtime masks of src and weights disagree")
    masks = (left, right, (left & 1 | of_matrix & 2) << along_k)

    # In oneDNN the divided axis is outermost.
    implied = {"--stag": "ba", "--wtag": "ab"} if along_k else {"--stag": "ab", "--dtag": "ab"}
    tags = {option: Choice("", tag) for option, tag in implied.items() if case[option] == "any"}
    tensors = _matrices(attrs.evolve(case, choices=case.choices | tags), (src, weights, dst), masks)
    tensors["offsets"] = make_tensor((count,), "s32", "a")
    if case["--bia-dt"]:
        require(not along_k, "groups along K take no bias")
        require(case["--bia_mask"] == 2, "a grouped matmul's bias has the mask 2")
        bias = make_tensor((count, dst[1]), case["--bia-dt"], "ab")
        tensors["bias"] = attrs.evolve(bias, runtime_mask=masks[2] & 2)
    return Problem("matmul", tensors, groups=groups)


def _ip(case: Case) -> Problem:
    src, weights = case.shapes
    src = with_batch(case, src)
    direction = case["--dir"]
    kind, names = {
        "bwd_d": ("fc_backward_data", ("diff_src", "weights", "diff_dst")),
        "bwd_w": ("fc_backward_weights", ("src", "diff_weights", "diff_dst", "diff_bias")),
    }.get(direction[:5], ("fc", ("src", "weights", "dst", "bias")))
    described = zip(
        (src, weights, (src[0], weights[0])),
        each(case["--dt"], 3),
        (case["--stag"], case["--wtag"], case["--dtag"]),
        strict=True,
    )
    tensors = [make_tensor(*details) for details in described]
    if bias_type := case["--bia-dt"] or ("f32" if direction.endswith("b") else None):
        tensors.append(make_tensor(weights[:1], bias_type, "a"))
    result = next((name for name in names if name.startswith("diff_")), "dst")
    return Problem(kind, dict(zip(names, tensors, strict=False)), result)


def _reorder(case: Case) -> Problem:
    if case["--oflag"]:
        raise out_of_scope("compensation flags")
    if case["--cross-engine"] != "none":
        raise out_of_scope("a reorder between engines")
    types = each(case["--dt"] or (case["--sdt"], case["--ddt"]), 2)
    described = zip(("src", "dst"), ("--stag", "--dtag"), types, case["--strides"], strict=True)
    tensors = {
        name: laid_out(case, option, case.shapes[0], dtype, strides, case["--runtime-dim-mask"])
        for name, option, dtype, strides in described
    }
    require(all(tensor.tag != "any" for tensor in tensors.values()), "a reorder with the tag any")
    return Problem("reorder", tensors)


def _concat(case: Case) -> Problem:
    shapes, axis = case.shapes, case["--axis"]
    require(all(axis < len(dims) for dims in shapes), "the axis is beyond the rank")
    others = {dims[:axis] + dims[axis + 1 :] for dims in shapes}
    require(len(others) == 1, "the sources differ off the axis")
    types, tags = each(case["--sdt"], len(shapes)), each(case["--stag"], len(shapes))
    require("any" not in tags, "a source with the tag any")
    tensors = {
        f"src_{index}": make_tensor(*details)
        for index, details in enumerate(zip(shapes, types, tags, strict=True))
    }
    dims = (*shapes[0][:axis], sum(dims[axis] for dims in shapes), *shapes[0][axis + 1 :])
    implicit = case["--dtag"] == "undef"
    require(not implicit or len(set(types)) == 1, "sources of several types, and no dst")
    dtype, tag = (types[0], "any") if implicit else (case["--ddt"], case["--dtag"])
    tensors["dst"] = make_tensor(dims, dtype, tag)
    return Problem("concat", tensors, axis=axis, implicit_dst=implicit)


def _binary(case: Case) -> Problem:
    rank = max(map(len, case.shapes))
    shapes = [dims + (1,) * (rank - len(dims)) for dims in case.shapes]
    dims = _broadcast(*shapes[:2])
    types, tags = each(case["--sdt"][:2], 2), each(case["--stag"][:2], 2)
    *source_strides, dst_strides = case["--strides"]
    tensors = {
        f"src_{i}": make_tensor(shapes[i], types[i], tags[i], source_strides[i]) for i in range(2)
    }
    require(tensors["src_0"].tag != "any", "a first source with the tag any")
    if case["--alg"] == "select":
        cond = (*shapes, dims)[2]
        require(_broadcast(cond, dims) == dims, "the dims do not broadcast")
        tensors["cond"] = make_tensor(cond, "s8", (*case["--stag"][2:], tags[0])[0])
    tensors["dst"] = laid_out(case, "--dtag", dims, case["--ddt"], dst_strides)
    if case["--inplace"]:
        source, dst = tensors["src_0"], tensors["dst"]
        alike = dst == source or dst == attrs.evolve(source, tag="any", strides=None)
        require(alike, "in place, but dst differs from the first source")
        tensors["dst"] = source
    in_place = "src_0" if case["--inplace"] else None
    return Problem("binary", tensors, alg=case["--alg"], in_place=in_place)


def _eltwise(case: Case) -> Problem:
    alg, alpha, beta = case["--alg"], case["--alpha"], case["--beta"]
    check_eltwise(alg, alpha, beta)
    tensor = make_tensor(with_batch(case, case.shapes[0]), case["--dt"], case["--tag"])
    require(tensor.tag != "any", "a source with the tag any")
    kind, names = "eltwise", ["src", "dst"]
    if case["--dir"] == "bwd_d":
        require(alg != "round" and not FORMATS[tensor.dtype].integer, "there is no derivative")
        data = "dst" if alg.endswith(algorithms.TWIN_SUFFIX) else "src"
        kind, names = "eltwise_backward", [data, "diff_dst", "diff_src"]
    in_place = names[-2] if case["--inplace"] else None
    return Problem(
        kind, dict.fromkeys(names, tensor), names[-1], alg, alpha, beta, in_place=in_place
    )


def _sdpa(case: Case) -> Problem:
    if case["--dir"] == "bwd_d" or case["--attr-dropout"]:
        raise out_of_scope("attention for training")
    require(not case["--attr-post-ops"], "attention takes no post-ops")
    require(all(len(dims) == 4 for dims in case.shapes), "attention needs four axes")
    query, key, value = case.shapes
    require(all((*query[1::2], *value[1::2])), "no heads, or a head size of 0")
    agree = key == (*value[:2], query[3], value[2]) and query[0] == key[0]
    require(agree, "the dims of the key do not match the query's and the value's")
    require(query[1] % key[1] == 0, "the query's heads are not a multiple of the key's")
    described = zip(
        (query, key, value, (*query[:3], value[3])),
        each(case["--dt"], 4),
        (case["--qtag"], case["--ktag"], case["--vtag"], case["--dtag"]),
        strict=True,
    )
    names = ("query", "key", "value", "dst")
    tensors = {name: make_tensor(*details) for name, details in zip(names, described, strict=True)}
    if any(tensor.dtype not in ("f32", "f16", "bf16") for tensor in tensors.values()):
        raise out_of_scope("attention in types other than f32, f16 and bf16")
    # benchdnn's key is [B, H, D, S], and the library's [B, H, S, D].
    tag = str(tensors["key"].tag).translate(str.maketrans("cdCD", "dcDC"))
    tensors["key"] = attrs.evolve(tensors["key"], dims=(*value[:3], query[3]), tag=tag)
    if axes := {"buffer": 0b1111, "buffer_1d": 0b1000, "buffer_2d": 0b1100}.get(case["--mask"]):
        tensors["mask"] = make_tensor(masked((*query[:3], key[3]), axes), case["--mdt"], "abx")
        require(case["--mdt"] in ("f32", tensors["query"].dtype), "a mask is f32, or as the query")
    return Problem("sdpa", tensors, alg=case["--mask"].partition("causal_")[2])


_DRIVERS = {
    "matmul": _matmul,
    "ip": _ip,
    "reorder": _reorder,
    "concat": _concat,
    "binary": _binary,
    "eltwise": _eltwise,
    "sdpa": _sdpa,
    **layer_drivers.DRIVERS,
}
