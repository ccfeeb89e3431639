"""Applies a case's attributes to its main tensors: masks, side tensors, and what is legal."""

from collections.abc import Sequence
from typing import TypeVar

import attrs

from . import layouts
from .algorithms import TWIN_SUFFIX
from .formats import FORMATS, stored
from .problem import (
    CONVOLUTIONS,
    LAYERS,
    Dims,
    Operand,
    PostOp,
    Problem,
    Quant,
    Tensor,
    out_of_scope,
    require,
)
from .script import Case

T = TypeVar("T")

_MASKS = {"common": 0, "per_oc": 2, "per_ocic": 3, "per_dim_01": 3, "per_tensor": -1}
_MASKS.update({f"per_dim_{axis}": 1 << axis for axis in range(4)})
_DYNAMIC = {"dynamic_mx": ("e8m0", (1, 32)), "dynamic_fp": ("f8_e4m3", (1, 16))}
_MAX_POST_OPS = 32


def make_tensor(dims: Dims, dtype: str, tag: str, strides: Dims | None = None) -> Tensor:
    if dtype not in FORMATS:
        raise out_of_scope(f"the type {dtype}")
    if strides:
        layouts.check_strides(dims, strides)
        return Tensor(dims, dtype, None, strides)
    require(tag != "undef", "a tensor with the tag undef")
    return Tensor(dims, dtype, layouts.spell(tag, len(dims)))


def each(values: Sequence[T], count: int) -> Sequence[T]:
    require(len(values) in (1, count), "the types or tags are neither one nor one per tensor")
    return list(values) * (count // len(values))


def laid_out(
    case: Case, option: str, dims: Dims, dtype: str, strides: Dims | None, runtime_mask: int = 0
) -> Tensor:
    require(not (strides and case.choices[option].text), "a tensor has both a tag and strides")
    tensor = make_tensor(dims, dtype, case[option], strides)
    runtime_mask &= (1 << len(dims)) - 1
    if runtime_mask:
        require(tensor.tag != "any", "runtime dims with the tag any")
    return attrs.evolve(tensor, runtime_mask=runtime_mask)


def with_batch(case: Case, dims: Dims) -> Dims:
    batch = case["--mb"] if "--mb" in case.choices else 0
    return (batch or dims[0], *dims[1:])


def masked(dims: Dims, mask: int) -> Dims:
    return tuple(dim if mask >> axis & 1 else 1 for axis, dim in enumerate(dims))


def check_eltwise(alg: str, alpha: float, beta: float) -> None:
    require(not alg.startswith("clip") or alpha <= beta, "clip needs alpha <= beta")
    require(alg != "soft_relu" or alpha, "soft_relu divides by alpha")
    needs_sign = alg in ("relu" + TWIN_SUFFIX, "elu" + TWIN_SUFFIX)
    require(not needs_sign or alpha >= 0, "relu_dst and elu_dst need alpha >= 0")


def with_attributes(problem: Problem, case: Case) -> Problem:
    tensors = dict(problem.tensors)
    problem = attrs.evolve(
        problem,
        tensors=tensors,
        dropout=case["--attr-dropout"],
        stochastic=case["--attr-rounding-mode"],
        fpmath=case["--attr-fpmath"],
        accumulation=case["--attr-acc-mode"],
        deterministic=case["--attr-deterministic"],
        scratchpad=case["--attr-scratchpad"],
    )
    problem = attrs.evolve(
        problem,
        scales=_quants(problem, "scales", case["--attr-scales"]),
        zero_points=_quants(problem, "zero_points", case["--attr-zero-points"]),
        reductions=_quants(problem, "reductions", case["--attr-precomputed-reductions"]),
        post_ops=tuple(_post_op(problem, *entry) for entry in enumerate(case["--attr-post-ops"])),
    )
    if problem.dropout:
        require(problem.kind in ("matmul", "fc", "eltwise"), "this primitive takes no dropout")
        require(0 <= problem.dropout.probability <= 1, "a probability lies from 0 to 1")
        if problem.dropout.tag != "undef":
            dst = tensors["dst"]
            tag = (
                "abx" if dst.runtime_mask and problem.dropout.tag == "any" else problem.dropout.tag
            )
            mask = make_tensor(dst.dims, "u8", tag)
            tensors["dropout_mask"] = attrs.evolve(mask, runtime_mask=dst.runtime_mask)
    require(set(problem.stochastic) <= {problem.result}, "rounding of a tensor that is no result")
    require(len(problem.post_ops) <= _MAX_POST_OPS, f"over {_MAX_POST_OPS} post-ops")
    require(
        not (problem.dynamic and "dst" in problem.zero_points), "dynamic scales with a zero point"
    )
    _check_reductions(problem)
    _check_grouped(problem)
    _check_layer(problem)
    return problem


def _mask(policy: int | str, rank: int) -> int:
    """As in benchdnn, bits beyond the rank are dropped."""
    return (policy if isinstance(policy, int) else _MASKS[policy]) & (1 << rank) - 1


def _quantized(problem: Problem, kind: str) -> list[str]:
    if problem.groups and not problem.row_groups:
        return []
    if problem.kind in ("matmul", "fc"):
        return ["src"] if kind == "reductions" else ["src", "weights", "dst"]
    if problem.kind in CONVOLUTIONS and kind != "reductions":
        return ["src", "weights", "dst"]
    if problem.kind in ("lnorm", "gnorm", "softmax") and kind == "scales":
        return ["dst"]
    if problem.kind == "reorder" and kind != "reductions":
        return ["src", "dst"]
    return problem.sources if kind == "scales" else []


def _quants(problem: Problem, kind: str, given: tuple[Quant, ...]) -> dict[str, Quant]:
    """Resolves the masks, and adds each parameter's tensor to the problem's."""
    found = {}
    for quant in given:
        arg = "src_0" if quant.arg == "src" and problem.sources else quant.arg
        require(arg in _quantized(problem, kind), f"{kind} for a tensor that takes none")
        dims, policy = problem.tensors[arg].dims, quant.mask
        if problem.kind == "matmul" and policy in ("per_oc", "per_dim_1", "per_ocic"):
            policy = _MASKS[str(policy)] << len(dims) - 2
        elif arg == "weights" and policy == "per_oc":
            policy = _output_channels(problem)
        quant = attrs.evolve(quant, arg=arg, mask=_mask(policy, len(dims)))
        if quant.mode != "static":
            require((kind, arg) == ("scales", "dst"), "only dst scales can be dynamic")
            dtype, groups = _DYNAMIC[quant.mode]
            require(quant.dtype == dtype, "dynamic scales of another type than their mode's")
            quant = attrs.evolve(quant, groups=quant.groups or groups)
        require(not (problem.sources and quant.mask), "this primitive takes one scale per source")
        tensor = make_tensor(_parameter_dims(quant, dims), quant.dtype, "abx")
        _check_values(kind, quant)
        found[arg], problem.tensors[f"{arg}_{kind}"] = quant, tensor
    return found


def _output_channels(problem: Problem) -> int:
    """Their mask in the weights."""
    ranks = [len(problem.tensors[name].dims) for name in ("src", "weights")]
    return 3 if problem.kind in CONVOLUTIONS and ranks[1] > ranks[0] else 1


def _parameter_dims(quant: Quant, dims: Dims) -> Dims:
    mask = int(quant.mask)
    if not quant.groups:
        return masked(dims, mask)
    require(len(quant.groups) == 2 <= len(dims), "groups are for the last two axes")
    require(all(quant.groups), "a group of 0")
    groups = (1,) * (len(dims) - 2) + quant.groups
    require(masked(groups, mask) == groups, "a group on an axis that the mask lacks")
    return masked(tuple(-(-dim // group) for dim, group in zip(dims, groups, strict=True)), mask)


def _check_values(kind: str, quant: Quant) -> None:
    form = FORMATS[quant.dtype]
    legal = {
        "scales": not form.integer and form.bits >= 8,
        "zero_points": quant.dtype != "e8m0",
        "reductions": quant.dtype == "s32",
    }
    require(legal[kind], f"{kind} of a type that they cannot have")
    if quant.value is not None:
        require(form.lowest <= quant.value <= form.highest, "a value that its type cannot hold")
        require(not form.integer or quant.value.is_integer(), "a value that its type cannot hold")
        divides = (kind, quant.arg) == ("scales", "dst")
        require(not divides or float(stored(quant.value, quant.dtype)), "a dst scale of 0")


def _check_reductions(problem: Problem) -> None:
    if quant := problem.reductions.get("src"):
        src = problem.tensors["src"]
        require(src.dtype in ("s8", "u8"), "reductions need an 8-bit integer src")
        require("weights" in problem.zero_points, "reductions need zero points on the weights")
        full = quant.mask == _mask("per_tensor", len(src.dims))
        require(full and quant.groups[:1] == (1,), "reductions need every mask bit and groups 1xG")


def _check_grouped(problem: Problem) -> None:
    if problem.groups:
        is_staged = problem.dynamic or FORMATS[problem.tensors["dst"].dtype].bits == 4
        require(not is_staged, "a grouped matmul takes no 4-bit dst or dynamic scales")
        is_random = problem.dropout or problem.stochastic
        require(not is_random, "a grouped matmul takes no dropout or stochastic rounding")


def _check_layer(problem: Problem) -> None:
    if problem.kind in (*CONVOLUTIONS, *LAYERS) and (problem.stochastic or problem.dynamic):
        raise out_of_scope("stochastic rounding or dynamic scales in this primitive")
    if problem.kind in CONVOLUTIONS:
        for quants, of_src in ((problem.scales, 0), (problem.zero_points, 2)):
            masks = {"src": of_src, "weights": _output_channels(problem), "dst": 2}
            for arg, quant in quants.items():
                fits = not (int(quant.mask) & ~masks[arg] or quant.groups)
                require(fits, "a convolution takes no such mask, and no groups of scales")


def _post_op(problem: Problem, index: int, op: PostOp) -> PostOp:
    """Checks one entry, and adds the tensors that it reads to the problem's."""
    if op.kind not in ("sum", "eltwise", "binary", "select", "prelu"):
        raise out_of_scope(f"the {op.kind} post-op")
    require(problem.result == "dst", "a backward primitive takes no post-ops")
    require(problem.kind != "concat" or op.kind == "eltwise", "concat takes only eltwise post-ops")
    dst = problem.tensors["dst"]
    if op.kind == "eltwise":
        check_eltwise(op.alg, op.alpha, op.beta)
    elif op.kind == "sum":
        read_as = make_tensor((1,), op.dtype or dst.dtype, "a").dtype
        require(FORMATS[read_as].bits == FORMATS[dst.dtype].bits, "sum's type has another size")
        require(read_as != "e8m0", "e8m0 is for scales")
    for name, operand in (
        (f"post_op_{index}", op.operand),
        (f"post_op_{index}_cond", op.condition),
    ):
        if operand:
            problem.tensors[name] = _operand_tensor(operand, dst)
    if problem.row_groups and op.kind == "binary" and op.operand and not _mask(op.operand.mask, 2):
        dims = (len(problem.row_groups.sizes), 1, 1)  # oneDNN's [G, 1] could be [M, 1].
        problem.tensors[f"post_op_{index}"] = make_tensor(dims, op.operand.dtype, "abc")
    if op.kind == "prelu" and op.operand:
        resolved = attrs.evolve(op.operand, mask=_mask(op.operand.mask, len(dst.dims)))
        return attrs.evolve(op, operand=resolved)
    return op


def _operand_tensor(operand: Operand, dst: Tensor) -> Tensor:
    dims = masked(dst.dims, _mask(operand.mask, len(dst.dims)))
    return make_tensor(dims, operand.dtype, operand.tag, operand.strides)
