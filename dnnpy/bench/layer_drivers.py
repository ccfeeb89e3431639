"""The drivers of convolution, pooling, resampling, reduction, the norms and softmax."""

from typing import Any

import attrs

from . import keyed
from .attributes import each, laid_out, make_tensor, with_batch
from .problem import Operand, PostOp, Problem, Tensor, out_of_scope, require
from .script import Case, Choice

_MADE_UP_SCALE = 0.5


def in_dnnpys_terms(case: Case) -> Case:
    """oneDNN's norms and softmax apply src's scale to their result, so it becomes a post-op.

    So does the shift of an RMS norm.
    """
    if case.driver not in ("lnorm", "gnorm", "softmax"):
        return case
    scales, first, post_ops = case["--attr-scales"], [], case["--attr-post-ops"]
    if case.driver == "lnorm":
        last_axis = 1 << len(case.shapes[0]) - 1
        post_ops = [_with_channels(op, last_axis) for op in post_ops]
        if _is_rms_norm(case) and "h" in case["--flags"]:
            first.append(PostOp("binary", "add", operand=Operand(case["--ss_dt"], last_axis)))
    for quant in (quant for quant in scales if quant.arg == "src"):
        require(quant.mask in (0, "common"), "this primitive takes one scale for src")
        scale = _MADE_UP_SCALE if quant.value is None else quant.value
        first.append(PostOp("eltwise", "linear", scale))
    changed = {
        "--attr-scales": Choice("", tuple(quant for quant in scales if quant.arg != "src")),
        "--attr-post-ops": Choice("", (*first, *post_ops)),
    }
    return attrs.evolve(case, choices=case.choices | changed)


def _with_channels(op: PostOp, mask: int) -> PostOp:
    if op.kind == "binary" and op.operand and op.operand.mask == "per_oc":
        return attrs.evolve(op, operand=attrs.evolve(op.operand, mask=mask))
    return op


def _is_rms_norm(case: Case) -> bool:
    """With a given variance it is a layer norm whose mean is 0."""
    return "m" in case["--flags"] and "g" not in case["--flags"]


def _require_forward(case: Case) -> None:
    if case["--dir"].startswith("bwd"):
        raise out_of_scope(f"backward {case.driver}")


def _window(case: Case) -> dict[str, Any]:
    strides, before, after, dilation = case.shapes[3:]
    spare = case.driver == "pool"
    is_read = all(pad > -stride - spare for pad, stride in zip(after, strides, strict=True))
    require(min(before) >= 0 and is_read, "the padding is too far below 0")
    padding = tuple(zip(before, after, strict=True))
    return {"strides": strides, "padding": padding, "dilation": dilation}


def _convolution(case: Case) -> Problem:
    _require_forward(case)
    src, dst = (with_batch(case, dims) for dims in case.shapes[:2])
    types = each(case["--dt"], 3)
    options = {"src": "--stag", "weights": "--wtag", "dst": "--dtag"}
    described = zip((src, case.shapes[2], dst), types, case["--strides"], strict=True)
    tensors = {
        name: laid_out(case, option, *details)
        for (name, option), details in zip(options.items(), described, strict=True)
    }
    forced = case["--dir"] == "fwd_b" and ("f64" if types[0] == "f64" else "f32")
    if bias_type := forced or case["--bia-dt"]:
        tensors["bias"] = make_tensor(dst[1:2], bias_type, "a")
    return Problem(case.driver, tensors, settings=_window(case))


def _images(case: Case, types: tuple[str, ...]) -> dict[str, Tensor]:
    _require_forward(case)
    require(case["--tag"] != "any", "a source with the tag any")
    described = zip(("src", "dst"), case.shapes, each(types, 2), strict=False)
    return {
        name: make_tensor(with_batch(case, dims), dtype, case["--tag"])
        for name, dims, dtype in described
    }


def _pooling(case: Case) -> Problem:
    tensors, window = _images(case, case["--dt"]), _window(case)
    src, _, kernel = case.shapes[:3]
    axes = zip(src[2:], kernel, window["padding"], window["dilation"], strict=True)
    for size, taps, sides, apart in axes if case["--alg"] == "avg_exclude_padding" else ():
        sees_src = max(sides) <= (taps - 1) * apart and apart <= size
        require(sees_src, "an average over a window that lies wholly in the padding")
    return Problem("pool", tensors, alg=case["--alg"], settings={"kernel": kernel, **window})


def _resampling(case: Case) -> Problem:
    tensors = _images(case, (case["--sdt"], case["--ddt"]))
    require(tensors["src"].size or not tensors["dst"].size, "an empty src for a dst that is not")
    return Problem("resampling", tensors, alg=case["--alg"])


def _reduction(case: Case) -> Problem:
    src, dst = case.shapes
    require(len(src) == len(dst) and src != dst, "src and dst need one rank, and must differ")
    require(all(b in (1, a) for a, b in zip(src, dst, strict=True)), "dst's dims are src's or 1")
    require(case["--p"] >= 1 or not case["--alg"].startswith("norm"), "a norm with p below 1")
    tensors = {
        "src": make_tensor(src, case["--sdt"], case["--stag"]),
        "dst": make_tensor(dst, case["--ddt"], case["--dtag"]),
    }
    settings = {"p": case["--p"], "epsilon": case["--eps"]}
    return Problem("reduction", tensors, alg=case["--alg"], settings=settings)


def _one_shape(case: Case, types: tuple[str, ...], tags: tuple[str, ...]) -> Problem:
    _require_forward(case)
    dims = with_batch(case, case.shapes[0])
    src, dst = map(make_tensor, (dims, dims), each(types, 2), (*tags, "any"))
    require(src.tag != "any", "a source with the tag any")
    if not case["--inplace"]:
        return Problem(case.driver, {"src": src, "dst": dst})
    require(dst in (src, attrs.evolve(src, tag="any")), "in place, but dst differs from src")
    return Problem(case.driver, {"src": src, "dst": src}, in_place="src")


def _layer_norm(case: Case) -> Problem:
    problem = _one_shape(case, case["--dt"], case["--tag"])
    *rows, columns = problem.tensors["src"].dims
    require(rows, "a layer norm needs two axes")
    for flag, name in {"c": "weights", "h": "bias"}.items():
        if flag in case["--flags"] and not (flag == "h" and _is_rms_norm(case)):
            problem.tensors[name] = make_tensor((columns,), case["--ss_dt"], "a")
    if "g" in case["--flags"]:
        tag = "abx" if case["--stat_tag"] in ("any", "undef") else case["--stat_tag"]
        problem.tensors.update(
            dict.fromkeys(("mean", "variance"), make_tensor((*rows,), "f32", tag))
        )
    alg = "rms" * ("m" in case["--flags"])
    return attrs.evolve(problem, alg=alg, settings={"epsilon": keyed.DEFAULT_EPSILON})


def _group_norm(case: Case) -> Problem:
    problem = _one_shape(case, case["--dt"], case["--tag"])
    channels, statistics = case.shapes[0][1], with_batch(case, case.shapes[1])
    require(statistics[1] and channels % statistics[1] == 0, "g does not divide ic")
    flagged = {"weights": "c", "bias": "h", "mean": "g", "variance": "g"}
    for name, flag in flagged.items():
        if flag in case["--flags"]:
            problem.tensors[name] = make_tensor(
                statistics if flag == "g" else (channels,), "f32", "abx"
            )
    settings = {"groups": statistics[1], "epsilon": keyed.epsilon(case.problem)}
    return attrs.evolve(problem, settings=settings)


def _softmax(case: Case) -> Problem:
    problem = _one_shape(case, (case["--sdt"], case["--ddt"]), (case["--stag"], case["--dtag"]))
    require(case["--axis"] < len(case.shapes[0]), "the axis is beyond the rank")
    flags = {name: name in case["--alg"] for name in ("log", "inf_as_zero")}
    return attrs.evolve(problem, settings={"axis": case["--axis"], **flags})


DRIVERS = {
    "conv": _convolution,
    "deconv": _convolution,
    "pool": _pooling,
    "resampling": _resampling,
    "reduction": _reduction,
    "lnorm": _layer_norm,
    "gnorm": _group_norm,
    "softmax": _softmax,
}
