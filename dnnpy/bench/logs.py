"""Turns a line of dnnpy's or oneDNN's verbose log into the words of one case."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import old_logs, syntax

OTHER_PRIMITIVE = "<other primitive> "
_PREFIX = r"(?:dnnpy|onednn|mkldnn|dnnl)_verbose,"
_MARK = re.compile("_verbose,", re.IGNORECASE)
_HEAD = re.compile(rf"{_PREFIX}(?:v\d+,)?(?:[\d.e+]+,)?(?:primitive,)?", re.IGNORECASE)
_EVENT = re.compile(r"(exec(?::external)?|create(?::\w*cache_\w+)?),", re.IGNORECASE)
_LAYERS = ("conv", "deconv", "pool", "resampling", "reduction", "lnorm", "gnorm", "softmax")
_DRIVERS = ("matmul", "ip", "reorder", "concat", "binary", "eltwise", *_LAYERS)
_LAYER_SETTINGS = ("alg", "axis", "p", "eps", "flags")
_DRIVER_OF = {
    "inner_product": "ip",
    "grouped_matmul": "matmul",
    "convolution": "conv",
    "deconvolution": "deconv",
    "pooling": "pool",
    "layer_normalization": "lnorm",
    "group_normalization": "gnorm",
}
_LACKING = re.compile(r"\b(?:super-scales|super-mins|mins|codebooks|fpmath:s8|dynamic|glu_\w+)\b")
_GROUPED_MEMORY = re.compile(r"sparse:grouped:([01]):(\d+)")
_MAX_GROUPS = 1 << 16
_DIRECTIONS = {
    "forward_training": "FWD_D",
    "forward_inference": "FWD_I",
    "forward": "FWD_D",
    "backward_data": "BWD_D",
    "backward": "BWD_D",
    "backward_weights": "BWD_W",
}


class _Desc(NamedTuple):
    role: str
    dtype: str
    tag: str
    strides: str
    flags: str
    sparse: bool
    rank: int


def is_log(text: str) -> bool:
    # The first search is only the faster one.
    uncommented = rf"^[^\S\n]*(?![#\s]).*?{_PREFIX}"
    return bool(_MARK.search(text) and re.search(uncommented, text, re.IGNORECASE | re.MULTILINE))


def events(text: str) -> Iterator[tuple[int, str]]:
    """Each creation or execution by the caller, or stump of one: where it starts, and its fields.

    Its time becomes 0, so that repeats are equal. A new prefix ends it, as a line's end does.
    """
    following = _HEAD.search(text)
    while head := following:
        following = _HEAD.search(text, head.end())
        rest = text[head.end() : following.start() if following else None].partition("\n")[0]
        if _EVENT.match(rest) or "," not in rest:
            fields, comma, last = rest.strip(" \t\0").rpartition(",")
            is_time = comma and last and not last.strip("0123456789.e+-")
            yield head.start(), fields + comma + ("0" if is_time else last)


def case_words(event: str) -> tuple[str, ...]:
    """Raises ValueError for an event that cannot be replayed."""
    operation, kind, direction, desc_texts, attributes, auxiliary, shape = _fields(event)
    driver = _DRIVER_OF.get(kind, kind)
    if kind == "gemm" and " wei:" in desc_texts:  # a BLAS call of dnnpy's
        driver = "matmul"
    if driver not in _DRIVERS:
        return (f"{OTHER_PRIMITIVE}{kind} {shape}",)
    if lacking := _LACKING.search(attributes):
        raise ValueError(f"bench does not have the attribute {lacking[0]}")
    if "*" in shape:
        if operation.lower().startswith("create"):  # The executions name the real shapes.
            return ()
        raise ValueError("the log does not give its runtime dims")
    extras = dict(item.partition(":")[::2] for item in auxiliary.split())
    if driver == "concat" and "axis" not in extras:
        raise ValueError("the log does not give the axis of this concat")
    shape = old_logs.shape(driver, shape.split(" ")[0])
    if encoded := _GROUPED_MEMORY.search(desc_texts):  # oneDNN's grouped matmul
        extras["groups"] = encoded[2]
        desc_texts = _GROUPED_MEMORY.sub(lambda m: f"blocked:{('ab', 'ba')[int(m[1])]}", desc_texts)
        if re.search(r"binary_\w+:\w+:1\b", attributes):
            raise ValueError("the log does not say whether an operand goes by the row or the group")
    upgraded = old_logs.descs(desc_texts)
    descs = [desc for desc in map(_desc, upgraded.split()) if desc.dtype != "undef"]
    options = _layout_options(driver, descs, extras)
    if upgraded.split() != desc_texts.split() or ";" in attributes or "oscale" in attributes:
        attributes = old_logs.attributes(driver, attributes)
        if driver == "eltwise":
            names = ("alg", "alpha", "beta")
            options.update(zip(names, old_logs.eltwise(*(options[n] for n in names)), strict=True))
    if driver in ("ip", "eltwise", *_LAYERS) and driver != "reduction":
        options["dir"] = _DIRECTIONS.get(direction, direction)
    if driver == "softmax" and extras.get("causal") == "1":
        raise ValueError("bench does not have a causal softmax")
    ranks = {desc.role: desc.rank for desc in descs}
    if driver == "ip" and ranks["dst"] > 2:  # [batch, sequence, IC], whose rows are one mb
        options.update(stag="ab", dtag="ab")
        attributes = _with_joined_rows(attributes, ranks["dst"])
    if driver == "ip" and ranks["wei"] > 2 and "iw" not in shape:  # Early ic held all features.
        options.update(stag="ab", wtag="ba" if options["wtag"] in ("hwio", "cdba") else "ab")
    if options.get("bia_mask") == "":  # Early logs have none; a bias usually varies along N.
        options["bia_mask"] = str(1 << shape.partition(":")[0].count("x"))
    if driver == "matmul" and (encoded or kind == "grouped_matmul"):
        options["grouped"] = _even_groups(shape, syntax.count(extras.get("groups", "0")))
        if options["grouped"].startswith("0"):
            attributes = _with_group_masks(attributes, extras.get("by_group", "").split("+"))
    words = [f"--{name}={value}" for name, value in options.items()]
    return (f"--{driver}", *words, *map(_attribute, attributes.split()), shape)


def _fields(event: str) -> list[str]:
    """Operation, primitive, direction, descriptors, attributes, auxiliary and shape.

    Early versions print no engine, no attributes, or no implementation either.
    """
    operation, *rest = (field.strip() for field in event.split(","))
    if rest and re.fullmatch(r"(?:[cg]pu(?::\d+)?2?)+|accelerator|other", rest[0], re.IGNORECASE):
        del rest[0]
    if len(rest) > 1 and (rest[1] == "undef" or rest[1] in _DIRECTIONS):
        rest.insert(1, "")
    if len(rest) == 7 and rest[6] == "0" and re.match(r"[a-z]*\d", rest[5]):
        rest.insert(4, "")
    # A shape that no time follows may have lost digits.
    if len(rest) < 8:
        raise ValueError("the line is cut short")
    return [operation, rest[0], *rest[2:7]]


def _desc(text: str) -> _Desc:
    parts = text.split(":")
    if len(parts) < 6:
        raise ValueError(f"{text!r} is not name:type:properties:kind:tag:strides:flags")
    name, dtype, properties, kind, tag, *rest = parts
    strides, *flags = ["", *rest] if rest[0].startswith("f") else rest
    rank = len(re.split("[0-9]", tag)[0]) if kind == "blocked" else 0
    if "a" in properties or kind == "any":
        tag, strides = "any", ""
    elif strides and tag.islower() and "*" not in strides:
        tag = ""
    else:
        strides = ""
    role = name.removeprefix("diff_").split("_")[0].rstrip("0123456789")
    return _Desc(role, dtype, tag, strides, ":".join(flags), kind == "sparse", rank)


def _layout_options(driver: str, descs: list[_Desc], extras: dict[str, str]) -> dict[str, str]:
    def first(*roles: str) -> _Desc:
        for desc in descs:
            if desc.role in roles:
                return desc
        raise ValueError(f"the line describes no {roles[0]}")

    def ordered(desc: _Desc) -> str:
        return desc.tag or _order(desc.strides)

    if driver == "eltwise":
        data = first("src", "data", "dst")
        numbers = {name: extras.get(name, "") for name in ("alg", "alpha", "beta")}
        return {"dt": data.dtype, "tag": ordered(data), **numbers}
    src, dst = first("src", "data"), first("dst", "data")
    if driver in _LAYERS[2:]:
        return _layer_options(driver, (src.dtype, dst.dtype), (ordered(src), ordered(dst)), extras)
    if driver in ("matmul", "ip", "conv", "deconv"):
        main = (src, first("wei"), dst)
        options = {"dt": ":".join(desc.dtype for desc in main)}
        tags = [desc.tag if driver == "matmul" else ordered(desc) for desc in main]
        options.update(zip(("stag", "wtag", "dtag"), tags, strict=True))
        for bias in (desc for desc in descs if desc.role == "bia"):
            options["bia-dt"] = bias.dtype
            if driver == "matmul":
                options["bia_mask"] = bias.flags.partition("_mask")[2]
        if driver == "matmul":
            options["strides"] = ":".join(desc.strides for desc in main)
            options["runtime_dims_masks"] = extras.get("runtime_dims_masks", "")
            options["encoding"] = "sparse" * any(desc.sparse for desc in descs)
        return options
    if driver == "reorder":
        options = {"sdt": src.dtype, "ddt": dst.dtype, "stag": src.tag, "dtag": dst.tag}
        options["runtime-dim-mask"] = extras.get("runtime-dim-mask", "")
        compensation = "" if dst.flags in ("", "f0") else dst.flags
        return options | {"strides": f"{src.strides}:{dst.strides}", "oflag": compensation}
    sources = [desc for desc in descs if desc.role in ("src", "cond")]
    own = "axis" if driver == "concat" else "alg"
    return {
        "sdt": ":".join(desc.dtype for desc in sources),
        "ddt": dst.dtype,
        "stag": ":".join(map(ordered, sources)),
        "dtag": ordered(dst),
        own: extras.get(own, ""),
    }


def _layer_options(
    driver: str, types: tuple[str, str], tags: tuple[str, str], extras: dict[str, str]
) -> dict[str, str]:
    given = {name: value for name, value in extras.items() if name in _LAYER_SETTINGS}
    if tags[0] == "any":
        tags = ("abx" if driver in ("lnorm", "softmax", "reduction") else "axb", tags[1])
    if driver in ("lnorm", "gnorm"):
        return {"dt": ":".join(types), "tag": ":".join(tags), **given}
    if driver == "pool":
        return {"dt": ":".join(types), "tag": tags[0], **given}
    layouts = {"tag": tags[0]} if driver == "resampling" else {"stag": tags[0], "dtag": tags[1]}
    return {"sdt": types[0], "ddt": types[1], **layouts, **given}


def _order(strides: str) -> str:
    """The dense tag with these strides' order, for the drivers that take no strides."""
    steps = syntax.dims(strides) if strides else ()
    return "".join(
        chr(ord("a") + axis) for axis in sorted(range(len(steps)), key=lambda a: -steps[a])
    )


def _with_joined_rows(attributes: str, rank: int) -> str:
    """Rewrites the masks over src's and dst's axes for [rows, features], and drops their tags."""

    def joined(match: re.Match[str]) -> str:
        features, rows = divmod(int(match[2]), 1 << rank - 1)
        return f"{match[1]}{2 * bool(features) + bool(rows)}"

    attributes = re.sub(r"(binary_select:\w+:\d+:\w+:)(\d{1,4})", joined, attributes)
    attributes = re.sub(r"(binary_\w+:\w+:)(\d{1,4})(?::[a-zA-Z]\w*)?", joined, attributes)
    attributes = re.sub(r"\b((?:src|dst|prelu):)(\d{1,4})", joined, attributes)
    return re.sub(r"(attr-dropout:)(?!undef)\w+", r"\1any", attributes)


def _even_groups(shape: str, count: int) -> str:
    """The value of --grouped. No log holds the offsets."""
    if not 0 < count <= _MAX_GROUPS:
        raise ValueError(f"the log does not give a number of groups from 1 to {_MAX_GROUPS}")
    src, weights, *_ = syntax.several(syntax.dims, 2, 3)(shape)
    axis = int(len(weights) == 2)
    size, longer = divmod(src[-1] if axis else src[0], count)
    return f"{axis}:{count}:" + "+".join(str(size + (g < longer)) for g in range(count))


def _with_group_masks(attributes: str, by_group: list[str]) -> str:
    """Under --grouped, a binary post-op's mask 0 is one value a group. `by_group` has indices."""

    def entry(index: int, text: str) -> str:
        single = re.match(r"(binary_(?!select)\w+:\w+:)([01])\b", text)
        if single and str(index) in by_group:
            return f"{single[1]}0"
        if str(index) in by_group or (single and single[2] == "0"):
            raise ValueError(f"--grouped has no mask for the operand of post-op {index}")
        return text

    def chain(match: re.Match[str]) -> str:
        return "+".join(entry(*each) for each in enumerate(re.split(r"\+(?!\d)", match[0])))

    return re.sub(r"(?<=attr-post-ops:)\S+", chain, attributes)


def _attribute(text: str) -> str:
    name, _, value = text.partition(":")
    if name in ("attr-scales", "attr-zero-points", "attr-precomputed-reductions"):
        value = "+".join(map(_quant, value.split("+")))
    elif name == "attr-post-ops":
        value = "+".join(_post_ops(value))
    elif name == "attr-dropout":  # the probability and the seed are not in the log
        tag, _, use_offset, on_host = syntax.fields(value, 4)
        value = f"0.5:1:{tag}:{use_offset}:{on_host}"
    return f"--{name}={value}"


def _quant(text: str) -> str:
    arg, mask, *rest = syntax.fields(text, 6)
    modes = ("host_scalar", "dynamic_mx", "dynamic_fp")
    policy = next((field for field in rest if field in modes), mask)
    kept = [field for field in rest if field and field not in (*modes, "static_sazp")]
    return ":".join([arg, policy, *kept])


def _post_ops(text: str) -> Iterator[str]:
    for entry in text.split("+"):
        if entry.startswith("binary_select:"):
            _, dtype, mask, *rest = syntax.fields(entry, 7)
            tag = rest.pop(0) if rest[0][:1].isalpha() else ""
            entry = f"select:{dtype}.{mask}.{tag}:{next(filter(str.isdigit, rest), '')}"
        yield entry.replace("sum:*", "sum:0.5")  # a scale that came with the call
