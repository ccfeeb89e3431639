"""Where each element lies in memory, worked out from the tag alone and not by the library."""

import math
import re

import numpy as np

from .formats import FORMATS, Array
from .problem import Dims, Tensor, require

LETTERS = "abcdefghijkl"
_BLOCK = re.compile(r"([1-9][0-9]{0,5})([a-z])(?:@[1-9][0-9]{0,5}\.?)?")
TAG = re.compile(rf"([a-zA-Z]{{1,13}})((?:{_BLOCK.pattern}){{0,24}})")
# An alias names its axes by role; these are the roles in logical order.
_ROLES = ("ncdhw", "goidhw", "tnc", "ldnc", "ldigo")
POISON = 0x7B  # as any type, a value that no case expects in many places


def spell(tag: str, rank: int) -> str:
    """A tag in oneDNN's letters: aliases translated, and `x` or `y` expanded for the rank."""
    if tag == "any":
        return tag
    match = TAG.fullmatch(tag)
    assert match, "the option parser checks the form"
    outer, inner = match[1], match[2]
    used = set(outer.lower())
    if rest := used & set("xy"):
        others = "".join(letter for letter in LETTERS[:rank] if letter not in used)
        absent = LETTERS[rank:] + LETTERS[rank:].upper()
        outer = "".join(c for c in re.sub("[xy]", others, outer) if c not in absent)
        inner = _BLOCK.sub(lambda block: "" if block[2] in absent else block[0], inner)
        if "y" in rest:
            outer = outer[:-2] + outer[-2:][::-1]
    elif used != set(LETTERS[: len(used)]):
        roles = next((roles for roles in _ROLES if used <= set(roles)), "")
        names = "".join(role for role in roles if role in used)
        letters = LETTERS[: len(names)]
        table = str.maketrans(names + names.upper(), letters + letters.upper())
        outer, inner = outer.translate(table), inner.translate(table)
    require(sorted(outer.lower()) == list(LETTERS[:rank]), "a tag does not fit its tensor's rank")
    blocked = {block[2] for block in _BLOCK.finditer(inner)}
    capitals = {letter.lower() for letter in outer if letter.isupper()}
    require(blocked == capitals, "a tag's capitals and blocks disagree")
    return outer + inner


def check_strides(dims: Dims, strides: Dims) -> None:
    require(len(strides) == len(dims), "strides do not fit their tensor's rank")
    reach = 0
    for stride, extent in sorted(zip(strides, dims, strict=True)):
        if stride and extent > 1 and all(dims):
            require(stride >= reach, "strides overlap")
            reach = stride * extent


def is_known(tensor: Tensor) -> bool:
    """False for the layouts that only the library can place: `any`, and blocks with a step."""
    return tensor.tag is None or not (tensor.tag == "any" or "@" in tensor.tag)


def _blocking(tensor: Tensor) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """The inner blocks as (size, axis), and per axis the block and the number of blocks."""
    blocks = [(int(b[1]), LETTERS.index(b[2])) for b in _BLOCK.finditer(tensor.tag or "")]
    sizes = [math.prod(s for s, a in blocks if a == axis) for axis in range(len(tensor.dims))]
    return blocks, sizes, [-(-dim // size) for dim, size in zip(tensor.dims, sizes, strict=True)]


def span(tensor: Tensor) -> int:
    """The number of element places from the first to the last, padding and gaps included."""
    if not tensor.size:
        return 0
    if tensor.strides:
        return 1 + sum((d - 1) * s for d, s in zip(tensor.dims, tensor.strides, strict=True))
    _, sizes, counts = _blocking(tensor)
    return math.prod(sizes) * math.prod(counts)


def offsets(tensor: Tensor) -> Array:
    """The offset in elements of every logical index."""
    blocks, sizes, counts = _blocking(tensor)
    strides = list(tensor.strides or [0] * len(sizes))
    stride = math.prod(sizes)
    for letter in reversed(_BLOCK.sub("", tensor.tag or "").lower()):
        strides[LETTERS.index(letter)] = stride
        stride *= counts[LETTERS.index(letter)]
    total: Array = np.zeros((), np.int64)
    for axis, extent in enumerate(tensor.dims):
        outer, within = np.divmod(np.arange(extent), sizes[axis])
        along, weight = outer * strides[axis], 1
        for size, owner in reversed(blocks):
            if owner == axis:
                within, digit = np.divmod(within, size)
                along += digit * weight
            weight *= size
        total = np.add.outer(total, along)
    return total


def _codes(raw: Array, dtype: str) -> Array:
    """One unsigned integer per element place."""
    bits = FORMATS[dtype].bits
    if bits == 4:
        return np.stack([raw & 15, raw >> 4], axis=-1).ravel()
    return raw.view(f"u{bits // 8}")


def pack(tensor: Tensor, values: Array | None, nbytes: int) -> Array:
    """The bytes of a tensor, with poison in gaps. Without values, everything is poison."""
    raw = np.full(nbytes, POISON, np.uint8)
    if values is None:
        return raw
    codes = _codes(raw, tensor.dtype)
    if not tensor.strides:
        codes[: span(tensor)] = 0
    codes[offsets(tensor)] = values.view(codes.dtype)
    if FORMATS[tensor.dtype].bits == 4:
        return np.asarray(codes[::2] & 15 | codes[1::2] << 4)
    return raw


def unpack(tensor: Tensor, raw: Array) -> tuple[Array, str | None]:
    """The logical values, and what is wrong with the places that hold none."""
    codes, places = _codes(raw, tensor.dtype), offsets(tensor)
    values = codes[places].view(FORMATS[tensor.dtype].storage)
    wanted = _codes(pack(tensor, values, raw.size), tensor.dtype)
    end = span(tensor)
    if FORMATS[tensor.dtype].bits == 4 and end % 2:
        wanted[end] = codes[end]  # the other half of the last byte is the tensor's own
    stray = np.flatnonzero(codes != wanted)
    if not stray.size:
        return values, None
    if stray[0] >= end:
        return values, f"written past its end, at offset {stray[0]}"
    fault = "a gap between strides was written" if tensor.strides else "padding is not zero"
    return values, f"{fault} at offset {stray[0]}"
