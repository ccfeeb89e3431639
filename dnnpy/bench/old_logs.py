"""Rewrites the fields of a verbose line from oneDNN 0.x to 2.x as version 3 would print them."""

import re
from collections.abc import Iterator

from . import syntax

_RENAMED = {
    "scratchpad_mode": "scratchpad",
    "fpmath_mode": "fpmath",
    "zero_points": "zero-points",
    "post_ops": "post-ops",
}
_ROLES = {"in": "src", "out": "dst"}


def descs(text: str) -> str:
    """0.x wrote `in:f32_nchw`, or `fsrc:nchw` with no type; 1.0 to 3.5 wrote `src_f32::...`."""

    def upgraded(desc: str) -> str:
        if typed := re.fullmatch(r"(in|out):([a-z]+\d+)_(\w+)", desc):
            return f"{_ROLES[typed[1]]}:{typed[2]}::blocked:{typed[3]}::f0"
        if bare := re.fullmatch(r"f([a-z]+):(\w+)", desc):
            return f"{bare[1]}:{'undef' if bare[2] == 'undef' else 'f32'}::blocked:{bare[2]}::f0"
        return re.sub(r"^(\w+?)_([a-z]+\d+(?:_e\dm\d)?|undef|e8m0):", r"\1:\2:", desc)

    return " ".join(map(upgraded, text.split()))


def shape(driver: str, text: str) -> str:
    if driver == "matmul" and (sizes := re.fullmatch(r"(?:b(\d+))?m(\d+)n(\d+)k(\d+)", text)):
        batch, m, n, k = sizes.groups()
        lead = f"{batch}x" if batch else ""
        return f"{lead}{m}x{k}:{lead}{k}x{n}"
    if driver == "eltwise" and re.fullmatch(r"x\d+|mb\d+(i[cdhw]\d+)+", text):
        return "x".join(re.findall(r"\d+", text))
    return text


def eltwise(alg: str, alpha: str, beta: str) -> tuple[str, str, str]:
    """Version 3 dropped some algorithms, and made parameters of the constants in others."""
    name = alg.removeprefix("eltwise_")
    if name == "bounded_relu":
        return "clip", "0", alpha
    if name == "logsigmoid":
        return "soft_relu", "-1", "0"
    if name in ("soft_relu", "soft_relu_v2"):
        return "soft_relu", alpha if syntax.number(alpha or "0") else "1", "0"
    if name == "hardswish" and not (syntax.number(alpha or "0") or syntax.number(beta or "0")):
        return name, repr(1 / 6), "0.5"
    return "gelu_tanh" if name == "gelu" else name, alpha, beta


def attributes(driver: str, text: str) -> str:
    """Until 2.3 they read `oscale:2;post_ops:'sum;eltwise_relu;';`."""
    found: dict[str, list[str]] = {}
    for item in re.findall(r"(?:[^\s;']|'[^']*')+", text):
        name, _, value = item.removeprefix("attr-").partition(":")
        name = _RENAMED.get(name, name)
        entries = re.split(r";|\+(?![0-9])|_(?=src|wei|dst:)", value.strip("';"))
        if name == "post-ops":
            entries = [new for entry in filter(None, entries) for new in _post_op(entry)]
        elif name == "oscale":
            name, entries = "scales", [_output_scale(driver, value)]
        elif name == "scales" and driver == "binary" and value.count("src:") > 1:
            entries = [entry.replace("src:", f"src{i}:") for i, entry in enumerate(entries)]
        # A value that came with the call is printed as * or as a NaN.
        found.setdefault(name, []).extend(re.sub(r":(\*|-?nan)$", "", e) for e in entries)
    return " ".join(f"attr-{name}:{'+'.join(entries)}" for name, entries in found.items())


def _output_scale(driver: str, text: str) -> str:
    """It multiplied the result before the post-ops, as the scale of a factor does today."""
    mask, colon, value = text.partition(":")
    if driver in ("matmul", "ip"):
        return f"wei:0{colon}{value}" if mask == "0" else "wei:per_oc"
    return f"src:{text}"


def _post_op(text: str) -> Iterator[str]:
    if text.startswith("eltwise_"):
        alg, alpha, beta, scale = syntax.fields(text, 4)
        yield ":".join(eltwise(alg, alpha, beta))
        if syntax.number(scale or "1") != 1:
            yield f"linear:{scale}"
    else:
        yield re.sub(r"^(sum:[^:]+):([a-z])", r"\1:0:\2", text)  # before sums had a zero point
