"""The words of a command line, with batch files and verbose logs spliced in."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import InvalidArguments
from . import logs

MAX_DEPTH = 16
MAX_INCLUDES = 10_000
MAX_WORDS = 1_000_000
MAX_CHARACTERS = 64 << 20
MAX_WORD_LENGTH = 1 << 20
_WORDS_PER_EVENT = 10
_WORD_OR_REMARKS = re.compile(r"(?:#.*\s*){1,1000}|(\S+)\s*|\s+")
_INCLUDE = re.compile("--batch", re.IGNORECASE)


class _File(NamedTuple):
    path: str
    text: str
    events: dict[str, int] | None
    """For a log, its distinct events and where each first starts."""
    words: int = 0
    """Counted no further than just past the limit."""


class Word(NamedTuple):
    text: str
    path: str = ""  # empty on the command line
    line: int = 0
    is_event: bool = False  # the fields of a verbose line

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}" if self.path else "command line"

    def error(self, message: str) -> InvalidArguments:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        return InvalidArguments(f"{self.where}: {shown!r}: {message[:1000]}")


def _count_words(text: str) -> int:
    count = 0
    for found in _WORD_OR_REMARKS.finditer(text):
        if word := found[1]:
            count += 1 + word.count(",")
            if count > MAX_WORDS:
                break
    return count


def _split(file: _File) -> Iterator[Word]:
    """A word that starts with # ends its line; a backslash glues its two neighbours."""
    path, text = file.path, file.text
    line, position = 1, 0
    if file.events is not None:
        for event, start in file.events.items():
            line, position = line + text.count("\n", position, start), start
            yield Word(event, path, line, is_event=True)
        return
    parts: list[str] = []
    glued = False
    for found in _WORD_OR_REMARKS.finditer(text):
        if not (part := found[1]):
            continue
        if parts and not glued and part != "\\":
            yield Word("".join(parts), path, line)
            parts = []
        if not parts:
            line, position = line + text.count("\n", position, found.start()), found.start()
        parts.append(part.removesuffix("\\"))
        glued = part[-1] == "\\"
    if parts:
        yield Word("".join(parts), path, line)


class _Splicer:
    """Each file is read once, so that a pipe can serve as one."""

    def __init__(self, files: dict[str, _File], only_counts: bool) -> None:
        self._files, self._only_counts = files, only_counts
        self._includes = self._words = self._characters = 0

    def splice(self, words: Iterable[Word], chain: tuple[str, ...]) -> Iterator[Word]:
        """`chain` names the files that are being read, outermost first."""
        for word in words:
            if len(word.text) > MAX_WORD_LENGTH:
                raise word.error(f"a word has over {MAX_WORD_LENGTH:,} characters, the limit")
            if word.text[:8].lower() not in ("--batch", "--batch=") or word.is_event:
                yield word
                continue
            if not (name := os.path.expanduser(word.text[8:])):  # Shells leave a ~ after = alone.
                raise word.error("name the file after an equals sign, as --batch=FILE")
            beside = os.path.join(os.path.dirname(chain[-1]), name) if chain else name
            path = name if not os.path.exists(beside) and os.path.exists(name) else beside
            file = self._include(word, path, chain)
            if not self._only_counts or _INCLUDE.search(file.text):
                yield from self.splice(_split(file), (*chain, path))

    def _include(self, word: Word, path: str, chain: tuple[str, ...]) -> _File:
        self._includes += 1
        if len(chain) >= MAX_DEPTH:
            raise word.error(f"batch files nest over {MAX_DEPTH} deep, which is the limit")
        if self._includes > MAX_INCLUDES:
            raise word.error(f"over {MAX_INCLUDES:,} batch files are read, which is the limit")
        file = self._files[path] = self._files.get(path) or self._read(word, path)
        if os.path.realpath(path) in map(os.path.realpath, chain):
            raise word.error(f"the file includes itself: {' -> '.join((*chain, path))}")
        self._characters += len(file.text)
        if self._characters > MAX_CHARACTERS:
            raise word.error(f"the input is over {MAX_CHARACTERS >> 20} MiB, which is the limit")
        if file.events is None and "\0" in file.text:
            raise word.error(f"{path!r} is not UTF-8 text")
        self._words += file.words
        if self._words > MAX_WORDS:
            raise word.error(f"the input has over {MAX_WORDS:,} words, which is the limit")
        return file

    def _read(self, word: Word, path: str) -> _File:
        room = MAX_CHARACTERS - self._characters
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as stream:
                # In pieces, since read() sets aside all that it is asked for.
                pieces = iter(lambda: stream.read(1 << 16), "")
                text = "".join(itertools.islice(pieces, (room >> 16) + 1))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise word.error(f"cannot read {path!r}: {reason}") from None
        if len(text) > room:
            return _File(path, text, None)
        if not logs.is_log(text):
            return _File(path, text, None, _count_words(text))
        events: dict[str, int] = {}
        for start, event in logs.events(text):
            events.setdefault(event, start)
            if len(events) * _WORDS_PER_EVENT > MAX_WORDS:
                break
        return _File(path, text, events, len(events) * _WORDS_PER_EVENT)


def read(argv: Sequence[str]) -> Iterator[Word]:
    """Meets every limit in a first pass that keeps nothing, so that a refusal is cheap."""
    files: dict[str, _File] = {}
    for _ in _Splicer(files, only_counts=True).splice(map(Word, argv), ()):
        pass
    return _Splicer(files, only_counts=False).splice(map(Word, argv), ())
