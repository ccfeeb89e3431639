"""From a problem to its kernel: fold, dispatch, and carry the chosen layouts back."""

from collections.abc import Iterator

from ..._codegen.attention_problem import AttentionProblem
from ..._codegen.problem import GemmProblem, Problem
from ..._codegen.tunable import TunableGemm
from ..._core.extents import RUNTIME, format_dims
from ..._core.memory_desc import layout_of
from .cliffs import warn_if_slow
from .dispatch import Kernels, Policy, Selection, select
from .fold import Blocked, Fold, apply_fold, choose_fold, unfold_layouts
from .plan import main_part, plan, scratch_layout


class Lowering:
    """It needs no device, only facts about one. Only the policy's judge, if any, compiles."""

    def __init__(self, kernels: Kernels, problem: Problem, policy: Policy) -> None:
        self.kernels, self.policy = kernels, policy
        fold, refusals = choose_fold(problem) if policy.folds else ((), ("DNNPY_RESHAPE=0",))
        try:
            self._settle(problem, fold)
        except Blocked as reason:
            self._settle(problem, ())
            refusals += (f"undone: {reason}",)
        self.fold_notes = refusals
        if self._fold:
            self.fold_notes += (f"{_shape_text(problem)} becomes {_shape_text(self.folded)}",)

    def _settle(self, problem: Problem, fold: Fold) -> None:
        self._fold = fold
        self.selection = select(self.kernels, apply_fold(problem, fold).variants()[0], self.policy)
        self.folded = self.selection.problem
        self.problem = problem.with_layouts(unfold_layouts(problem, fold, self.folded))

    @property
    def impl(self) -> str:
        return self.selection.ranked[0].name

    @property
    def is_runtime(self) -> bool:
        return any(
            layout_of(view.desc).is_runtime or RUNTIME in view.extents
            for view in self.problem.views.values()
        )

    def select(self, variant: Problem) -> Selection:
        return select(self.kernels, variant, self.policy)

    def warn_if_slow(self, selection: Selection, actual: Problem) -> None:
        warn_if_slow(self.kernels, selection, self.policy, actual)

    def scratchpad_bytes(self) -> int:
        """0 with RUNTIME values, whose need has no bound: the stream provides for them."""
        if self.is_runtime:
            return 0
        steps = plan(self.selection.ranked[0], self.folded, self.policy.facts)
        return scratch_layout(steps, self.folded)[1]

    def route(self, actual: Problem) -> tuple[Problem, Problem]:
        """For a call's problem: the problem whose kernels run it, and the call folded alike."""
        for compiled, fold in ((self.folded, self._fold), (self.problem, ())):
            try:
                folded = apply_fold(actual, fold)
            except Blocked:
                continue
            if compiled.admits(folded):
                return compiled.variant_for(folded), folded
        return actual, actual

    def explanation(self) -> Iterator[str]:
        yield from (f"fold: {note}" for note in self.fold_notes)
        for kernel, reason, _ in self.selection.passed_over:
            yield f"passed over {kernel.name}: {reason}"
        yield f"chose {self.impl}"
        kernel = self.selection.ranked[0]
        problem = main_part(kernel, self.folded)
        if (
            isinstance(kernel, TunableGemm)
            and isinstance(problem, GemmProblem)
            and (tile := kernel.tuned_tile(problem, self.policy.facts))
        ):
            yield f"the tuning file gives it {tile}"
        shown = self.impl
        for variant in self.folded.variants()[1:]:
            name = self.select(variant).ranked[0].name
            if name != shown and isinstance(variant, GemmProblem):
                yield f"chose {name} as M nears {variant.rows}"
            elif name != shown and isinstance(variant, AttentionProblem):
                yield f"chose {name} as the queries of a sequence near {variant.queries_hint}"
            shown = name


def _shape_text(problem: Problem) -> str:
    names = ("src", "weights") if isinstance(problem, GemmProblem) else ("dst",)
    return ":".join(format_dims(problem.views[name].desc.dims) for name in names)
