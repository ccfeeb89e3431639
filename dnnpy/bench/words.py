"""The words of a command line, with batch files and verbose logs spliced in."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import InvalidArguments
from . import logs

MAX_DEPTH = 16
MAX_INCLUDES = 10_000
MAX_WORDS = 1_000_000
MAX_CHARACTERS = 64 << 20
COMMAND_LINE = "command line"
ENTER_LOG, LEAVE_LOG = "<log begins>", "<log ends>"


class Word(NamedTuple):
    text: str
    where: str

    def error(self, message: str) -> InvalidArguments:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        return InvalidArguments(f"{self.where}: {shown!r}: {message[:1000]}")


def _split(text: str, path: str) -> Iterator[Word]:
    """A word that starts with # ends its line; a backslash glues its two neighbours."""
    parts: list[str] = []
    where, glued = "", False
    for number, line in enumerate(text.split("\n"), 1):
        for part in line.split():
            if part.startswith("#"):
                break
            if part != "\\" and not glued:
                if parts:
                    yield Word("".join(parts), where)
                parts = []
            where = where if parts else f"{path}:{number}"
            parts.append(part.removesuffix("\\"))
            glued = part.endswith("\\")
    if parts:
        yield Word("".join(parts), where)


def _replay(text: str, path: str) -> Iterator[Word]:
    yield Word(ENTER_LOG, path)
    seen = set()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            case = logs.case_words(line)
        except ValueError as error:
            raise Word(line.strip(), f"{path}:{number}").error(str(error)) from None
        if case not in seen:
            seen.add(case)
            yield from (Word(word, f"{path}:{number}") for word in case)
    yield Word(LEAVE_LOG, path)


class _Splicer:
    def __init__(self) -> None:
        self.includes = self.words = self.characters = 0

    def splice(self, words: Iterator[Word], chain: tuple[str, ...]) -> Iterator[Word]:
        """`chain` names the files that are being read, outermost first."""
        for word in words:
            self.words += 1
            if self.words > MAX_WORDS:
                raise word.error(f"the input has over {MAX_WORDS:,} words, which is the limit")
            option, _, name = word.text.partition("=")
            if option.lower() != "--batch":
                yield word
                continue
            if not name:
                raise word.error("name the file after an equals sign, as --batch=FILE")
            beside = os.path.join(os.path.dirname(chain[-1]), name) if chain else name
            path = name if not os.path.exists(beside) and os.path.exists(name) else beside
            text = self._read(word, path, chain)
            inner = _replay(text, path) if logs.is_log(text) else _split(text, path)
            yield from self.splice(inner, (*chain, path))

    def _read(self, word: Word, path: str, chain: tuple[str, ...]) -> str:
        self.includes += 1
        if len(chain) >= MAX_DEPTH:
            raise word.error(f"batch files nest over {MAX_DEPTH} deep, which is the limit")
        if self.includes > MAX_INCLUDES:
            raise word.error(f"over {MAX_INCLUDES:,} batch files are read, which is the limit")
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_CHARACTERS - self.characters + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise word.error(f"cannot read {path!r}: {reason}") from None
        if os.path.realpath(path) in map(os.path.realpath, chain):
            raise word.error(f"the file includes itself: {' -> '.join((*chain, path))}")
        self.characters += len(text)
        if self.characters > MAX_CHARACTERS:
            raise word.error(f"the input is over {MAX_CHARACTERS >> 20} MiB, which is the limit")
        if "\0" in text:
            raise word.error(f"{path!r} is not UTF-8 text")
        return text


def read(argv: Sequence[str]) -> Iterator[Word]:
    return _Splicer().splice((Word(text, COMMAND_LINE) for text in argv), ())
