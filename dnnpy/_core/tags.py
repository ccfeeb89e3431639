"""Layout tags such as `acdb`, `nChw16c` and `aBx16b`: from text to strides, and back."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .errors import InvalidArguments
from .extents import RUNTIME, Dims, ceil_div, product

AXIS_LETTERS = "abcdefghijkl"

# Named axes in logical order. A tag is read in the first alphabet that has all its letters.
_ALPHABETS = ("ncdhw", "goidhw", "tnc", "ldigo", "ldnc", "ldio")
_OPENVINO_NAMES = {
    "bfyx": "abcd",
    "byxf": "acdb",
    "yxfb": "cdba",
    "bfzyx": "abcde",
    "b_fs_yx_fsv4": "aBcd4b",
    "b_fs_yx_fsv16": "aBcd16b",
    "b_fs_yx_fsv32": "aBcd32b",
    "b_fs_zyx_fsv16": "aBcde16b",
    "b_fs_zyx_fsv32": "aBcde32b",
}
_MAX_TAG_LENGTH = 256
_NUMBER = r"[1-9][0-9]{0,8}"
_BLOCK = re.compile(rf"({_NUMBER})([a-z])(?:@({_NUMBER}))?\.?")
_TAG = re.compile(rf"([a-zA-Z]+)((?:{_BLOCK.pattern})*+)")


class Block(NamedTuple):
    """One digit of an axis's index: it runs over `size` values, `stride` elements apart."""

    size: int
    stride: int


AxisBlocks = tuple[Block, ...]
"""The inner digits of one axis, most significant first. The outermost digit is not among them."""


class _Tag(NamedTuple):
    order: Dims
    blocks: tuple[AxisBlocks, ...]
    block_volume: int


def dense_layout(dims: Dims, tag: str | None) -> tuple[Dims, tuple[AxisBlocks, ...]]:
    """The outer strides and the blocks that `tag` gives a tensor."""
    parsed = _parse(AXIS_LETTERS[: len(dims)] if tag is None else tag, len(dims))
    strides = [0] * len(dims)
    stride = parsed.block_volume
    for axis in reversed(parsed.order):
        strides[axis] = stride
        stride = product((stride, ceil_div(dims[axis], block_size(parsed.blocks[axis])) or 1))
    return tuple(strides), parsed.blocks


def block_size(blocks: AxisBlocks) -> int:
    return product(block.size for block in blocks) if blocks else 1


def format_tag(dims: Dims, strides: Dims, blocks: Sequence[AxisBlocks]) -> str:
    """The tag with this order of axes and these blocks. It says nothing of gaps."""

    def outermost_first(axis: int) -> tuple[float, bool]:
        stride = float("inf") if strides[axis] == RUNTIME else strides[axis]
        return -stride, ceil_div(dims[axis], block_size(blocks[axis])) == 1

    order = sorted(range(len(dims)), key=outermost_first)
    text = "".join(AXIS_LETTERS[a].upper() if blocks[a] else AXIS_LETTERS[a] for a in order)
    inner = []
    for axis, axis_blocks in enumerate(blocks):
        nested = list(axis_blocks) == sorted(axis_blocks, key=lambda block: -block.stride)
        for position, (size, stride) in enumerate(axis_blocks):
            step = "" if nested else f"@{block_size(axis_blocks[position + 1 :])}."
            inner.append((-stride, f"{size}{AXIS_LETTERS[axis]}{step}"))
    return text + "".join(part for _, part in sorted(inner)).rstrip(".")


@functools.lru_cache(maxsize=1024)
def _parse(tag: str, rank: int) -> _Tag:
    if len(tag) > _MAX_TAG_LENGTH:
        raise InvalidArguments(f"tag has {len(tag)} characters; the limit is {_MAX_TAG_LENGTH}")
    match = _TAG.fullmatch(_OPENVINO_NAMES.get(tag, tag))
    if rank == 0 and not tag:
        return _Tag((), (), 1)
    if not match:
        raise InvalidArguments(
            f"tag={tag!r} is not a layout: give axis letters, outermost first, then any blocks "
            "('acdb', 'nhwc', 'aBcd16b'), or 'any'"
        )
    written = _BLOCK.findall(match[2])
    outer = _expand_x(match[1], rank)
    letters = _logical_letters(tag, outer.lower(), rank)
    blocked = {letter.lower() for letter in outer if letter.isupper()}
    if blocked != {letter for _, letter, _ in written}:
        raise InvalidArguments(f"tag={tag!r}: exactly the axes that have blocks must be capitals")

    by_step: dict[str, list[tuple[int, Block]]] = {letter: [] for letter in letters}
    volume = 1
    for size, letter, step in reversed(written):
        inner = product(block.size for _, block in by_step[letter])
        if int(size) > 1:
            by_step[letter].append((int(step or inner), Block(int(size), volume)))
        volume *= int(size)
    blocks = []
    for letter in letters:
        ordered = sorted(by_step[letter], reverse=True)
        axis_blocks = tuple(block for _, block in ordered)
        if any(step != block_size(axis_blocks[i + 1 :]) for i, (step, _) in enumerate(ordered)):
            raise InvalidArguments(
                f"tag={tag!r}: the steps of axis {letter!r} leave a gap or overlap"
            )
        blocks.append(axis_blocks)
    return _Tag(tuple(letters.index(letter) for letter in outer.lower()), tuple(blocks), volume)


def _expand_x(outer: str, rank: int) -> str:
    """Writes out benchdnn's `x`, all the remaining axes. Such a tag fits any rank."""
    if outer.count("x") != 1:
        return outer
    letters = AXIS_LETTERS[:rank]
    remaining = "".join(letter for letter in letters if letter not in outer.lower())
    beyond = AXIS_LETTERS[rank:]
    return "".join(letter for letter in outer.replace("x", remaining) if letter not in beyond)


def _logical_letters(tag: str, outer: str, rank: int) -> str:
    if len(outer) != rank:
        raise InvalidArguments(f"tag={tag!r} has {len(outer)} axes, but the tensor has {rank}")
    for alphabet in (AXIS_LETTERS[:rank], *_ALPHABETS):
        letters = "".join(letter for letter in alphabet if letter in outer)
        if len(letters) == rank:
            return letters
    raise InvalidArguments(
        f"tag={tag!r} must name each axis once, as {AXIS_LETTERS[:rank]!r} in some order or in "
        "oneDNN's named letters"
    )
