"""Readers for the problems that are keys and numbers, as in mb2ic8ih14kh3. Each gives dims."""

import re

from .problem import Dims

DEFAULT_EPSILON = 1 / 16
_EPSILON = re.compile(r"eps([0-9]*\.?[0-9]+(?:e[-+]?[0-9]{1,2})?)f?_?", re.IGNORECASE)

_Keys = dict[str, int]


def _read(text: str, required: str, optional: str, per_axis: str) -> tuple[_Keys, list[_Keys]]:
    """The keys without an axis, and those of each spatial axis without its letter."""
    names = [*required.split(), *optional.split(), *(k + a for k in per_axis for a in "dhw")]
    entry = rf"({'|'.join(names)})([0-9]{{1,18}})_?"
    if not re.fullmatch(f"(?:{entry})+", text.lower()):
        raise ValueError(f"{text!r} is not a run of keys and integers; the keys are {names}")
    keys = {key: int(value) for key, value in re.findall(entry, text.lower())}
    if missing := [key for key in required.split() if key not in keys]:
        raise ValueError(f"{text!r} lacks {missing[0]}")
    depth, height, width = ({k: keys[k + a] for k in per_axis if k + a in keys} for a in "dhw")
    if depth and bool(height) != bool(width):
        raise ValueError(f"{text!r} has d, and only one of h and w")
    height = height or depth
    return {"mb": 2} | keys, [axis for axis in (depth, height, width or height) if axis]


def _column(axes: list[_Keys], key: str) -> Dims:
    if not axes or any(key not in axis for axis in axes):
        raise ValueError(f"there must be a spatial axis, and each needs {key}")
    return tuple(axis[key] for axis in axes)


def _window(axes: list[_Keys], transposed: bool) -> tuple[Dims, ...]:
    """Along each axis: the outputs, stride, padding before and after, and dilation from 1."""
    rows = []
    for axis, size, taps in zip(axes, _column(axes, "i"), _column(axes, "k"), strict=True):
        stride, dilation = axis.get("s", 1), axis.get("d", 0) + 1
        extent, made, before = (taps - 1) * dilation + 1, axis.get("o", 0), axis.get("p")
        if not (stride and taps):
            raise ValueError("a stride or a kernel is 0")
        if not made:
            before = before or 0
            made = int((size + 2 * before - extent) / stride) + 1
            if transposed:
                made = (size - 1) * stride + extent - 2 * before
            if made < 1:
                raise ValueError("the kernel leaves no output")
        fewer, more = (size, made) if transposed else (made, size)
        total = (fewer - 1) * stride + extent - more
        before = int(total / 2) if before is None else before
        rows.append((made, stride, before, total - before, dilation))
    return tuple(zip(*rows, strict=True))


def convolution(text: str, transposed: bool = False) -> tuple[Dims, ...]:
    """src, dst, the weights, and then strides, padding before and after, and dilation."""
    keys, axes = _read(text, "ic oc", "g mb", "ioksdp")
    outputs, *window = _window(axes, transposed)
    groups = keys.get("g") or 1
    if keys["ic"] % groups or keys["oc"] % groups:
        raise ValueError("g must divide ic and oc")
    channels = (*[groups] * bool(keys.get("g")), keys["oc"] // groups, keys["ic"] // groups)
    src, dst = (keys["mb"], keys["ic"], *_column(axes, "i")), (keys["mb"], keys["oc"], *outputs)
    return src, dst, (*channels, *_column(axes, "k")), *window


def pooling(text: str) -> tuple[Dims, ...]:
    """As `convolution`, with the kernel for the weights."""
    keys, axes = _read(text, "ic", "mb", "ioksdp")
    outputs, *window = _window(axes, transposed=False)
    lead = keys["mb"], keys["ic"]
    return (*lead, *_column(axes, "i")), (*lead, *outputs), _column(axes, "k"), *window


def resampling(text: str) -> tuple[Dims, ...]:
    """src and dst."""
    keys, axes = _read(text, "ic", "mb", "io")
    return tuple((keys["mb"], keys["ic"], *_column(axes, key)) for key in "io")


def group_norm(text: str) -> tuple[Dims, ...]:
    """src, and the statistics."""
    keys, axes = _read(_EPSILON.sub("", text, count=1), "g ic", "mb", "i")
    return (keys["mb"], keys["ic"], *(axis["i"] for axis in axes)), (keys["mb"], keys["g"])


def epsilon(problem: str) -> float:
    found = _EPSILON.search(problem.lower().partition("n")[0])
    return float(found[1]) if found else DEFAULT_EPSILON
