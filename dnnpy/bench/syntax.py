"""Readers for the value of one benchdnn option. Each raises ValueError, saying what it expected."""

import re
from collections.abc import Callable, Collection
from typing import TypeVar

import numpy as np

from . import algorithms, layouts
from .formats import FORMATS
from .problem import Dims, Dropout, Groups, Operand, PostOp, Quant

T = TypeVar("T")

FOREIGN_TYPES = ("f4_e3m0", "s2", "u2", "u3", "s64", "boolean")  # oneDNN has them; dnnpy does not
_PER_DIM = ("per_dim_0", "per_dim_1", "per_dim_2", "per_dim_3", "per_dim_01")
_POLICIES = ("common", "per_oc", "per_ocic", "per_tensor", *_PER_DIM)
_DYNAMIC = {"mx": "dynamic_mx", "dynamic_mx": "dynamic_mx", "dynamic_fp": "dynamic_fp"}
_ARGS = {"wei": "weights", "src0": "src", "src1": "src_1", "diff_wei": "diff_weights"}
_DIMS = re.compile(r"[0-9]{1,18}(?:[xX][0-9]{1,18}){0,11}")
_NUMBER = re.compile(r"([-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?)f?\*?", re.IGNORECASE)


def one_of(names: Collection[str], what: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"{text!r} is not {what}; choose from {', '.join(names)}")
        return text.lower()

    return read


def fields(text: str, most: int, separator: str = ":") -> list[str]:
    """Exactly `most` fields, the missing ones empty."""
    found = text.split(separator)
    if len(found) > most:
        raise ValueError(f"{text!r} has {len(found)} fields, and at most {most} are allowed")
    return found + [""] * (most - len(found))


def several(read: Callable[[str], T], *counts: int) -> Callable[[str], tuple[T, ...]]:
    """Values joined by colons: one of `counts` of them, or any number."""

    def read_all(text: str) -> tuple[T, ...]:
        found = text.split(":")
        if counts and len(found) not in counts:
            wanted = " or ".join(map(str, counts))
            raise ValueError(f"{text!r} has {len(found)} fields, not {wanted}")
        return tuple(map(read, found))

    return read_all


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,19}", text) or abs(int(text)) >= 1 << 63:
        raise ValueError(f"{text!r} is not a 64-bit integer")
    return int(text)


def count(text: str) -> int:
    if integer(text) < 0:
        raise ValueError(f"{text!r} is negative")
    return int(text)


def number(text: str) -> float:
    match = _NUMBER.fullmatch(text)
    if not match or abs(float(match[1])) > FORMATS["f32"].highest * (1 + 2.0**-25):
        raise ValueError(f"{text!r} is not a number that f32 can hold")
    return float(match[1])


def f32(text: str) -> float:
    return float(np.float32(number(text)))


def boolean(text: str) -> bool:
    return one_of(("true", "false", "1", "0"), "a truth value")(text) in ("true", "1")


def dims(text: str) -> Dims:
    if not _DIMS.fullmatch(text):
        raise ValueError(f"{text!r} is not 1 to 12 integers joined by x, as in 2x16x8")
    return tuple(map(int, text.lower().split("x")))


def strides(text: str) -> Dims | None:
    return dims(text) if text else None


def dtype(text: str) -> str:
    return text.lower() if text.lower() in FOREIGN_TYPES else one_of(FORMATS, "a data type")(text)


def optional_dtype(text: str) -> str | None:
    return None if text.lower() in ("", "undef") else dtype(text)


def tag(text: str) -> str:
    if text.lower() in ("any", "undef"):
        return text.lower()
    known = set(re.sub("[^a-z]", "", text.lower())) <= set(layouts.LETTERS + "notwxy")
    if not (known and layouts.TAG.fullmatch(text)):
        raise ValueError(f"{text!r} is not a tag such as any, abx, nhwc or aBcd16b")
    return text


def _policy(text: str) -> int | str:
    return count(text) if text[:1].isdigit() else one_of(_POLICIES, "a mask or policy")(text)


def _argument(text: str) -> str:
    if source := re.fullmatch(r"msrc([0-9]{1,6})", text.lower()):
        return f"src_{int(source[1])}"
    names = ("src", "dst", "diff_src", "diff_weights", *_ARGS)
    return _ARGS.get(text.lower()) or one_of(names, "an argument (or msrc0, msrc1...)")(text)


def quants(default_type: str) -> Callable[[str], tuple[Quant, ...]]:
    """ARG:POLICY[:VALUE][:DT[:G0xG1]]+..."""

    def read_one(text: str) -> Quant:
        arg, policy, *rest = fields(text.lower(), 5)
        on_host, mode = policy == "host_scalar", _DYNAMIC.get(policy, "static")
        mask = 0 if on_host else "per_tensor" if policy in _DYNAMIC else _policy(policy)
        value = number(rest.pop(0)) if _NUMBER.fullmatch(rest[0]) else None
        if value is not None and mask not in (0, "common"):
            raise ValueError(f"{text!r} has a value, which only common and host_scalar take")
        kind, sizes = fields(":".join(rest).rstrip(":"), 2)
        groups = strides(sizes) or ()
        return Quant(
            _argument(arg), mask, dtype(kind or default_type), value, groups, mode, on_host
        )

    return lambda text: tuple(map(read_one, _entries(text)))


def _entries(text: str) -> list[str]:
    """Split at each plus that is not a number's sign or exponent."""
    return re.split(r"\+(?![0-9.])", text) if text else []


def eltwise_alg(text: str) -> str:
    name = text.lower().removeprefix("eltwise_")
    base = name.removesuffix(algorithms.TWIN_SUFFIX).removesuffix("_dst")
    if base != name and base in algorithms.TWINS:
        return base + algorithms.TWIN_SUFFIX
    name = "soft_relu" if name == "srelu" else name
    return one_of(algorithms.ELTWISE, "an eltwise algorithm")(name)


def binary_alg(text: str) -> str:
    names = (*algorithms.BINARY, "select")
    return one_of(names, "a binary algorithm")(text.lower().removeprefix("binary_"))


def _operand(kind: str, policy: str, layout: str = "", steps: str = "") -> Operand:
    layout = "abx" if layout.lower() == "grouped" else layout  # Its values lie row by row.
    return Operand(dtype(kind), _policy(policy or "0"), tag(layout or "any"), strides(steps))


def _post_op(text: str) -> PostOp:
    name, _, rest = text.partition(":")
    name = name.lower().removeprefix("binary_")
    if name == "sum":
        scale, zero_point, kind = fields(rest, 3)
        shift = integer(zero_point or "0")
        return PostOp("sum", "", f32(scale or "1"), shift, optional_dtype(kind))
    if name == "prelu":
        return PostOp("prelu", operand=_operand("f32", rest, "axb"))
    if name == "select":
        operand, condition = fields(rest, 2)
        policy, layout = fields(condition, 2, ".")
        cond = _operand("s8", policy or "per_tensor", layout)
        return PostOp("select", operand=_operand(*fields(operand, 3, ".")), condition=cond)
    if name in algorithms.BINARY:
        return PostOp("binary", name, operand=_operand(*fields(rest, 4)))
    if name.removesuffix("_inplace") in algorithms.BINARY:
        return PostOp("in-place binary")
    if name == "dw" or name.startswith("dw_"):
        return PostOp("depthwise convolution")
    alpha, beta, _ = (f32(field or "0") for field in fields(rest, 3))
    try:
        return PostOp("eltwise", eltwise_alg(name), alpha, beta)
    except ValueError:
        names = ", ".join(("sum", "prelu", "select", *algorithms.BINARY, *algorithms.ELTWISE))
        raise ValueError(f"{name!r} is not a post-op; choose from {names}") from None


def post_ops(text: str) -> tuple[PostOp, ...]:
    return tuple(map(_post_op, _entries(text)))


def fpmath(text: str) -> str:
    mode, apply_to_int = fields(text, 2)
    boolean(apply_to_int or "false")  # dnnpy decompresses integer weights unasked
    return one_of(("strict", "bf16", "f16", "tf32", "any"), "an fpmath mode")(mode)


def rounding(text: str) -> dict[str, int]:
    """The seed of each argument that is rounded stochastically."""
    seeds = {}
    for entry in _entries(text):
        arg, mode, seed = fields(entry, 3)
        if one_of(("environment", "stochastic"), "a rounding mode")(mode) == "stochastic":
            seeds[_argument(arg)] = (integer(seed or "0") + 2**31) % 2**32 - 2**31
    return seeds


def dropout(text: str) -> Dropout | None:
    if not text:
        return None
    probability, seed, layout, offset, on_host = fields(text, 5)
    return Dropout(
        f32(probability),
        integer(seed or "0"),
        tag(layout or "any"),
        integer(offset or "0"),
        boolean(on_host or "false"),
    )


def groups(text: str) -> Groups | None:
    """DIM:COUNT:SIZE+SIZE...[:HINT]. The hint bounds the sizes, and dnnpy needs none."""
    if not text:
        return None
    axis, stated, listed, hint = fields(text, 4)
    if axis not in ("0", "1") or not listed:
        raise ValueError("write DIM:COUNT:SIZES, as in 0:3:8+0+4; DIM is 0 for M, or 1 for K")
    sizes = tuple(map(count, listed.split("+")))
    if len(sizes) != count(stated):
        raise ValueError(f"{len(sizes)} sizes are listed for {stated} groups")
    if 0 < count(hint or "0") < max(sizes):
        raise ValueError(f"the hint, {hint}, is below the largest size, {max(sizes)}")
    return Groups(int(axis), sizes)


def fc_shape(text: str) -> tuple[Dims, Dims]:
    """mbNicN[idN][ihN][iwN]ocN as the dims of src and of the weights."""
    entry = r"(mb|ic|id|ih|iw|oc)([0-9]{1,18})_?"
    entries = re.findall(entry, text.lower())
    sizes = {key: int(value) for key, value in entries}
    well_formed = re.fullmatch(f"({entry})+", text.lower()) and len(sizes) == len(entries)
    if not (well_formed and "ic" in sizes and "oc" in sizes):
        raise ValueError(f"{text!r} is not of the form [mbN]icN[idN][ihN][iwN]ocN")
    spatial: list[int] = []
    for key in ("id", "ih", "iw"):
        if key in sizes or spatial:
            spatial.append(sizes[key] if key in sizes else spatial[-1])
    return (sizes.get("mb", 2), sizes["ic"], *spatial), (sizes["oc"], sizes["ic"], *spatial)
