"""Reads words from left to right, with sticky options, into the cases of a run."""

import bisect
import difflib
import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from . import keyed, logs, options, syntax, words
from .options import TIMING_MODES, Option
from .problem import Dims
from .words import Word

MAX_CASES = 10_000_000
_NAME = re.compile("_?[nN]")
_ONE_SHAPE = syntax.several(syntax.dims, 1)
_SHAPE_READERS: dict[str, Callable[[str], tuple[Dims, ...]]] = {
    "matmul": syntax.several(syntax.dims, 2, 3),
    "binary": syntax.several(syntax.dims, 2, 3),
    "concat": syntax.several(syntax.dims),
    "ip": syntax.fc_shape,
    "sdpa": syntax.several(syntax.dims, 3),
    "conv": keyed.convolution,
    "deconv": functools.partial(keyed.convolution, transposed=True),
    "pool": keyed.pooling,
    "resampling": keyed.resampling,
    "gnorm": keyed.group_norm,
    "reduction": syntax.several(syntax.dims, 2),
}


class Choice(NamedTuple):
    text: str  # empty for the default
    value: Any


State = dict[str, tuple[Choice, ...]]


@attrs.frozen
class Case:
    driver: str
    choices: dict[str, Choice]
    shapes: tuple[Dims, ...]
    problem: str  # as written, with its name
    skip: str = ""  # for a line of a log that has no driver or cannot be replayed, the reason

    def __getitem__(self, option: str) -> Any:
        return self.choices[option].value

    def words(self) -> list[str]:
        """The arguments that name this case alone."""
        if self.skip:
            return [self.problem]
        given = [f"{name}={c.text}" for name, c in self.choices.items() if c.text]
        return [
            f"--{self.driver}",
            *(w for w in given if not w.startswith("--match=")),
            self.problem,
        ]


class _Product(NamedTuple):
    """One problem under every combination of the alternatives, counted without being listed."""

    driver: str
    state: State  # shared with other products, so never changed
    size: int
    problem: str
    skip: str = ""

    def case(self, index: int) -> Case:
        picked = {}
        for name, choices in reversed(self.state.items()):
            index, position = divmod(index, len(choices))
            picked[name] = choices[position]
        choices_by_name = dict(reversed(picked.items()))
        return Case(self.driver, choices_by_name, self.shapes, self.problem, self.skip)

    @property
    def shapes(self) -> tuple[Dims, ...]:
        return () if self.skip else _shapes(self.driver, self.problem)

    def operations(self) -> int:
        """Multiply-adds for a product, and elements otherwise."""
        sizes = [math.prod(dims) for dims in self.shapes]
        if "--mb" in self.state:
            each = [math.prod(dims[1:]) for dims in self.shapes[:2]]
            work = sizes[1] if self.driver == "ip" else max(each)
            if self.driver in ("conv", "deconv"):
                work = sizes[2] * math.prod(self.shapes[self.driver == "conv"][2:])
            return (self.state["--mb"][0].value or self.shapes[0][0]) * work
        if self.driver == "matmul":
            src, weights = self.shapes[:2]
            batch = weights[:-2] if len(src) > 2 else ()  # A row meets one group's weights.
            return math.prod(map(max, src[:-1], (*batch, 1))) * math.prod(weights[-2:])
        if self.driver == "sdpa":
            query, key, value = self.shapes
            return math.prod(query[:-1]) * (math.prod(key[-2:]) + math.prod(value[-2:]))
        if self.driver == "binary":
            return math.prod(map(max, itertools.zip_longest(*self.shapes, fillvalue=1)))
        return sum(sizes)


@attrs.frozen
class Script:
    settings: dict[str, Choice]
    notes: list[str]
    _products: list[_Product]

    def __getitem__(self, option: str) -> Any:
        return self.settings[option].value

    def select(self) -> tuple[Iterator[Case], int, int]:
        """The cases from --start on, the number of all, and the number that --max-ops left out."""
        limit = self["--max-ops"]
        products = [p for p in self._products if not limit or p.operations() <= limit]
        starts = [0, *itertools.accumulate(product.size for product in products)]
        indices: Sequence[int] = range(starts[-1])
        if self["--sample"] and self["--sample"] < len(indices):
            indices = sorted(random.Random(self["--seed"]).sample(indices, self["--sample"]))

        def case(index: int) -> Case:
            position = bisect.bisect_right(starts, index) - 1
            return products[position].case(index - starts[position])

        left_out = sum(product.size for product in self._products) - starts[-1]
        return map(case, indices[self["--start"] :]), len(indices), left_out


@functools.lru_cache(maxsize=4096)
def _choices(option: Option, text: str) -> tuple[Choice, ...]:
    items = text.split(",") if option.alternatives else [text]
    return tuple(
        Choice("" if item == option.default else item, option.read(item or option.default))
        for item in items
    )


@functools.lru_cache(maxsize=4096)
def _shapes(driver: str, problem: str) -> tuple[Dims, ...]:
    shape = _NAME.split(problem, maxsplit=1)[0]
    read = _SHAPE_READERS.get(driver, _ONE_SHAPE)
    try:
        return tuple(read(shape or problem))
    except ValueError as error:
        example = options.EXAMPLES[driver]
        raise ValueError(f"not a --{driver} problem such as {example}: {error}") from None


@functools.cache
def _defaults(driver: str) -> State:
    return {name: _choices(option, "") for name, option in options.DRIVERS[driver].items()}


def _spelled(name: str, among: Any) -> str | None:
    """The option that `name` means, whatever its case and its use of - and _."""
    plain = name.lower().replace("_", "-")
    return name if name in among else next((n for n in among if n.replace("_", "-") == plain), None)


class _Reader:
    def __init__(self) -> None:
        self.settings = {name: _choices(option, "")[0] for name, option in options.RUN.items()}
        self.notes: list[str] = []
        self.products: list[_Product] = []
        self.problems = self._cases = 0
        self.unused: list[str] = []  # the command line's options since the last problem
        self._typed: set[str] = set()  # the settings given on the command line
        self._filters: State = {}  # those of the command line, which outlive a file's --reset
        self._replayed: set[tuple[str, ...]] = set()
        self._reset("matmul")

    def _reset(self, driver: str) -> None:
        self._driver = driver
        self._state: State = _defaults(driver) | self._filters
        self._uniform: list[tuple[State, int]] = []  # worked out at the next problem

    def take(self, word: Word) -> None:
        if word.is_event:
            self._replay(word)
        else:
            self._word(word.text, typed=not word.path)
        if self._cases > MAX_CASES or len(self.products) > words.MAX_WORDS:
            raise ValueError(
                f"this brings the run to {self._cases:,} cases; the limit is {MAX_CASES:,} cases "
                f"of {words.MAX_WORDS:,} problems"
            )

    def _replay(self, event: Word) -> None:
        """Options pass over a log, and a line that makes no case is a skip."""
        before = self._driver, self._state, self._uniform
        try:
            case = logs.case_words(event.text)
            if case not in self._replayed:
                for text in case:
                    self._word(text, typed=False)
                self._replayed.add(case)
        except ValueError as error:
            shown = f"{event.where}: {str(error)[:200]}"
            self._add(_Product("", {}, 1, shown, "a line of the log cannot be replayed"))
        self._driver, self._state, self._uniform = before

    def _word(self, text: str, typed: bool) -> None:
        if text.startswith(logs.OTHER_PRIMITIVE):
            problem = text.removeprefix(logs.OTHER_PRIMITIVE)
            reason = f"out of scope: the primitive {problem.partition(' ')[0]}"
            self._add(_Product("", {}, 1, problem, reason))
        elif text.lower() == "--reset":
            self._filters = {} if typed else self._filters
            self._reset(self._driver)
        elif text.startswith("--") and text[2:].lower() in options.DRIVERS:
            self._reset(text[2:].lower())
        elif text.startswith("-"):
            if not re.fullmatch(r"-v\d+", text):
                self._option(text, typed)
        elif text:
            self._problem(text)

    def _option(self, text: str, typed: bool) -> None:
        written, equals, value = text.partition("=")
        own = options.DRIVERS[self._driver]
        name = _spelled(written, own) or _spelled(written, options.RUN | options.IGNORED)
        if name is None:
            raise ValueError(self._unknown(written.lower(), bool(equals)))
        if not equals:
            raise ValueError(f"write the value after an equals sign, as {name}=VALUE")
        if name in own:
            self._state[name] = _choices(own[name], value)
            self._uniform = []
            self.unused += [name] * typed
            if typed and name in options.FILTERS:
                self._filters[name] = self._state[name]
        elif name in options.RUN:
            choice = _choices(options.RUN[name]._replace(alternatives=False), value)[0]
            if typed or name not in self._typed:
                self.settings[name] = choice
            self._typed |= {name} if typed else set()
        elif options.IGNORED[name] and value and (note := f"{name} is ignored") not in self.notes:
            self.notes.append(note)

    def _unknown(self, name: str, has_value: bool) -> str:
        if name in options.RETIRED:
            return f"oneDNN has retired this option; use {options.RETIRED[name]}"
        drivers = [f"--{driver}" for driver in options.DRIVERS]
        if owners := [f"--{d}" for d, own in options.DRIVERS.items() if _spelled(name, own)]:
            return f"not an option of --{self._driver}; name its driver first: {', '.join(owners)}"
        known = [*options.DRIVERS[self._driver], *options.RUN, "--batch", "--reset", *drivers]
        if close := difflib.get_close_matches(name[:100], known, 1, 0.75):
            return f"no such option; did you mean {close[0]}?"
        return "no such option" + ("" if has_value else f"; the drivers are {', '.join(drivers)}")

    def _problem(self, text: str) -> None:
        _shapes(self._driver, text)
        self.problems += 1
        self.unused.clear()
        if self._state["--match"][0].value.search(text):
            if not self._uniform:
                states = self._uniform_states()
                self._uniform = [(s, math.prod(map(len, s.values()))) for s in states]
            for state, size in self._uniform:
                self._add(_Product(self._driver, state, size, text))

    def _uniform_states(self) -> Iterator[State]:
        """The state, parted where one option's value bears on the size or on another's use."""
        state = self._state
        if "--mb" in state:
            yield from (state | {"--mb": (mb,)} for mb in state["--mb"])
        elif self._driver == "matmul":
            unused = _choices(options.DRIVERS["matmul"]["--bia_mask"], "")
            for bias in state["--bia-dt"]:
                masks = state["--bia_mask"] if bias.value else unused
                yield state | {"--bia-dt": (bias,), "--bia_mask": masks}
        else:
            yield dict(state)

    def _add(self, product: _Product) -> None:
        self._cases += product.size
        self.products.append(product)


def parse(argv: Sequence[str]) -> Script:
    """Reads all the input before anything runs, so that a mistake costs no time."""
    reader = _Reader()
    for word in words.read(argv):
        try:
            reader.take(word)
        except ValueError as error:
            raise word.error(str(error)) from None
    if not reader.products and not reader.problems:
        raise Word(" ".join(argv)).error("no problem is given; see --help")
    if reader.settings["--jobs"].value > 1 and reader.settings["--mode"].value in TIMING_MODES:
        raise Word("--jobs").error("timings need the device to themselves")
    unused = [f"{name} has no effect: put it before the problems" for name in reader.unused]
    return Script(reader.settings, reader.notes + unused, reader.products)
