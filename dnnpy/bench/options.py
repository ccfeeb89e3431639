"""Which options each driver takes, their defaults, and how their values are read."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from . import syntax
from .syntax import one_of, several

_MAX_JOBS = 256
TIMING_MODES = ("p", "cp", "f")


class Option(NamedTuple):
    default: str
    read: Callable[[str], Any]
    alternatives: bool = True  # whether commas part the items of a product


def _names(text: str) -> tuple[str, ...]:
    return tuple(name for name in text.replace('"', "").split(",") if name)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def _strides(tensors: int) -> Option:
    return Option("", lambda text: tuple(map(syntax.strides, syntax.fields(text, tensors))))


def _direction(default: str, *names: str) -> Option:
    return Option(default, one_of(names, "a direction"))


def _algorithm(prefix: str, *names: str, **aliases: str) -> Option:
    """The first name is the default."""
    read = one_of((*names, *aliases), "an algorithm")

    def resolved(text: str) -> str:
        name = read(text.lower().removeprefix(prefix))
        return aliases.get(name, name)

    return Option(names[0], resolved)


def _flags(letters: str) -> Option:
    read = one_of(list(letters), "a flag")
    return Option("", lambda text: "".join(map(read, text)))


def _positive(text: str) -> float:
    if syntax.number(text) <= 0:
        raise ValueError(f"{text!r} is not above 0")
    return syntax.number(text)


def _size(text: str) -> int:
    return int(_positive(str(syntax.count(text))))


def _jobs(text: str) -> int:
    if _size(text) > _MAX_JOBS:
        raise ValueError(f"{text!r} is over {_MAX_JOBS}, which is the limit")
    return _size(text)


FILTERS = {
    "--match": Option("", _pattern, alternatives=False),
    "--impl": Option("", _names, alternatives=False),
    "--skip-impl": Option("", _names, alternatives=False),
}
_ACCUMULATIONS = ("strict", "relaxed", "any", "f32", "f16", "s32")
_ATTRIBUTES = {
    "--attr-scales": Option("", syntax.quants("f32")),
    "--attr-zero-points": Option("", syntax.quants("s32")),
    "--attr-precomputed-reductions": Option("", syntax.quants("s32")),
    "--attr-post-ops": Option("", syntax.post_ops),
    "--attr-fpmath": Option("strict", syntax.fpmath),
    "--attr-acc-mode": Option("strict", one_of(_ACCUMULATIONS, "an accumulation mode")),
    "--attr-rounding-mode": Option("", syntax.rounding),
    "--attr-deterministic": Option("false", syntax.boolean),
    "--attr-scratchpad": Option("library", one_of(("library", "user"), "a scratchpad mode")),
    "--attr-dropout": Option("", syntax.dropout),
}
_TYPE = Option("f32", syntax.dtype)
_ANY = Option("any", syntax.tag)
_PLAIN = Option("abx", syntax.tag)
_IN_PLACE = Option("false", syntax.boolean)
_PRODUCT = {
    "--dt": Option("f32", several(syntax.dtype, 1, 3)),
    "--stag": _ANY,
    "--wtag": _ANY,
    "--dtag": _ANY,
    "--bia-dt": Option("undef", syntax.optional_dtype),
}
_SDPA_MASKS = ("none", "buffer", "buffer_1d", "buffer_2d", "causal_top_left", "causal_bottom_right")
_BATCH = Option("0", syntax.count)
_LAYER = {"--dir": _direction("FWD_D", "fwd_d", "fwd_i", "bwd_d", "bwd_dw"), "--mb": _BATCH}
_TWO_TYPES = Option("f32", several(syntax.dtype, 1, 2))
_NORM = {
    "--dt": _TWO_TYPES,
    "--tag": Option("abx", several(syntax.tag, 1, 2)),
    "--inplace": _IN_PLACE,
}
_SRC_AND_DST = {"--sdt": _TYPE, "--ddt": _TYPE, "--stag": _PLAIN, "--dtag": _ANY}
_WEIGHTED = {
    **_PRODUCT,
    "--dir": _direction("FWD_B", "fwd_b", "fwd_d", "fwd_i", "bwd_d", "bwd_w", "bwd_wb"),
    "--mb": _BATCH,
}
_CONVOLUTIONS = ("direct", "wino", "winograd", "auto")
_REDUCTIONS = (
    "sum mul max min mean norm_lp_max norm_lp_sum norm_lp_power_p_max norm_lp_power_p_sum"
).split()
_OWN = {
    "matmul": {
        **_PRODUCT,
        "--strides": _strides(3),
        "--bia_mask": Option("2", syntax.count),
        "--runtime_dims_masks": Option("0", several(syntax.count, 1, 2)),
        "--encoding": Option("", str),
        "--grouped": Option("", syntax.groups),
    },
    "ip": _WEIGHTED,
    "reorder": {
        "--sdt": _TYPE,
        "--ddt": _TYPE,
        "--dt": Option("", lambda text: several(syntax.dtype, 1, 2)(text) if text else None),
        "--stag": _PLAIN,
        "--dtag": _PLAIN,
        "--strides": _strides(2),
        "--runtime-dim-mask": Option("0", syntax.count),
        "--oflag": Option("", str),
        "--cross-engine": Option("none", one_of(("none", "cpu2gpu", "gpu2cpu"), "a transfer")),
    },
    "concat": {
        "--sdt": Option("f32", several(syntax.dtype)),
        "--ddt": _TYPE,
        "--stag": Option("abx", several(syntax.tag)),
        "--dtag": Option("undef", syntax.tag),
        "--axis": Option("1", syntax.count),
    },
    "binary": {
        "--sdt": Option("f32", several(syntax.dtype, 1, 2, 3)),
        "--ddt": _TYPE,
        "--stag": Option("abx", several(syntax.tag, 1, 2, 3)),
        "--dtag": _ANY,
        "--strides": _strides(3),
        "--alg": Option("add", syntax.binary_alg),
        "--inplace": _IN_PLACE,
    },
    "eltwise": {
        "--dir": _direction("FWD_D", "fwd_d", "fwd_i", "bwd_d"),
        "--dt": _TYPE,
        "--tag": _PLAIN,
        "--alg": Option("relu", syntax.eltwise_alg),
        "--alpha": Option("0", syntax.f32),
        "--beta": Option("0", syntax.f32),
        "--mb": _BATCH,
        "--inplace": _IN_PLACE,
    },
    "sdpa": {
        "--dir": _direction("FWD_I", "fwd_i", "fwd_d", "bwd_d"),
        "--dt": Option("f32", several(syntax.dtype, 1, 4)),
        **dict.fromkeys(("--qtag", "--ktag", "--vtag", "--dtag"), _PLAIN),
        "--mask": Option("none", one_of(_SDPA_MASKS, "a mask")),
        "--mdt": _TYPE,
        "--scale": Option("library", one_of(("library", "mul", "div"), "a kind of scale")),
    },
    **{
        name: {
            **_WEIGHTED,
            "--strides": _strides(3),
            "--alg": _algorithm(f"{name}olution_", *_CONVOLUTIONS),
        }
        for name in ("conv", "deconv")
    },
    "pool": {
        **_LAYER,
        "--dt": _TWO_TYPES,
        "--tag": _PLAIN,
        "--alg": _algorithm(
            "pooling_",
            *("max", "avg_include_padding", "avg_exclude_padding"),
            avg_p="avg_include_padding",
            avg_np="avg_exclude_padding",
        ),
    },
    "resampling": {
        **_LAYER,
        "--sdt": _TYPE,
        "--ddt": _TYPE,
        "--tag": _PLAIN,
        "--alg": _algorithm("resampling_", "nearest", "linear"),
    },
    "reduction": {
        **_SRC_AND_DST,
        "--alg": _algorithm("reduction_", *_REDUCTIONS),
        "--p": Option("1", syntax.f32),
        "--eps": Option("0", syntax.f32),
    },
    "lnorm": {
        "--dir": _LAYER["--dir"],
        **_NORM,
        "--flags": _flags("gchm"),
        "--stat_tag": _ANY,
        "--ss_dt": _TYPE,
    },
    "gnorm": {**_LAYER, **_NORM, "--flags": _flags("gch")},
    "softmax": {
        **_LAYER,
        **_SRC_AND_DST,
        "--alg": _algorithm(
            "softmax_",
            "softmax",
            "logsoftmax",
            "accurate",
            "log",
            "accurate_inf_as_zero",
            "inf_as_zero",
        ),
        "--axis": Option("1", syntax.count),
        "--inplace": _IN_PLACE,
    },
}
DRIVERS = {driver: own | _ATTRIBUTES | FILTERS for driver, own in _OWN.items()}
EXAMPLES = {
    "matmul": "4x64:64x16",
    "ip": "mb4ic64oc16",
    "reorder": "2x16x8",
    "concat": "2x16:2x8",
    "binary": "2x16:1x16",
    "eltwise": "2x16x8",
    "sdpa": "1x2x8x16:1x2x16x8:1x2x8x16",
    "conv": "mb2ic8oc16ih14kh3ph1",
    "deconv": "mb2ic8oc16ih7kh2sh2",
    "pool": "mb2ic8ih14kh2sh2",
    "resampling": "mb2ic8ih7oh14",
    "reduction": "2x16x8:2x1x8",
    "lnorm": "4x64",
    "gnorm": "g2mb2ic8ih4",
    "softmax": "4x64",
}

# These hold for the whole run, wherever they stand.
RUN = {
    "--mode": Option("C", one_of(("c", "p", "cp", "f", "b", "r", "i", "l"), "a mode")),
    "--engine": Option("", str),
    "--sample": Option("", lambda text: _size(text) if text else None),
    "--seed": Option("0", syntax.count),
    "--max-ops": Option("", lambda text: _positive(text) if text else None),
    "--start": Option("0", syntax.count),
    "--jobs": Option("1", _jobs),
    "--max-ms-per-prb": Option("500", _positive),
    "--fix-times-per-prb": Option("0", syntax.count),
}
# benchdnn's options that change no value, and that mean nothing here.
_SILENT = (
    "allow-enum-tags-only canonical check-ref-impl cpu-isa-hints ctx-exe ctx-init fast-ref "
    "fast-ref-gpu mem-check memory-kind mode-modifier summary verbose attr-same-pd-check"
)
_NOTED = (
    "cold-cache def-scales execution-mode global-impl global-skip-impl num-streams perf-template "
    "repeats-per-prb stream-kind"
)
IGNORED = {f"--{name}": name in _NOTED.split() for name in f"{_SILENT} {_NOTED}".split()}
"""Whether the user is told, for each."""
RETIRED = {
    "--cfg": "--dt=SRC:WEIGHTS:DST",
    "--attr": "--attr-scales, --attr-zero-points and --attr-post-ops",
    "--attr-oscale": "--attr-scales",
    **{f"--runtime_{dim}": "--runtime_dims_masks" for dim in ("mb", "m", "n", "k")},
}
"""The options of older oneDNN releases, and what took the place of each."""
