"""Which optimisations a job goes without, and the search for a failing one that no error names."""

from collections.abc import Collection
from typing import Self

from pydantic import Field

from mptj_api.protocol.down import Optimisation
from mptj_api.protocol.up import Ending
from mptj_api.wire import Record

_WHY_CHARACTERS = 160
_KNOWN = frozenset(Optimisation)
GRADIENT_CULPRITS = (
    Optimisation.FP8_EXPERTS.value,
    Optimisation.CUDNN_ATTENTION.value,
    Optimisation.COMPILE.value,
)
"""The optimisations whose kernels may silently give gradients that are not finite."""


class Omission(Record):
    """An optimisation that the job goes without."""

    name: str
    why: str
    """The failure for which the optimisation was left out."""
    node: str = ""
    """The node of that failure. A round without this node tries the optimisation again."""
    on_trial: bool = False
    """The omission is a guess that no progress has confirmed yet."""
    for_divergence: bool = False
    """The omission is a guess at why the run diverged, and holds until the run diverges again."""


class Omissions(Record):
    """The optimisations that are left out, and how far the search for another has come."""

    left_out: list[Omission] = Field(default_factory=list)
    possible_culprits: list[str] = Field(default_factory=list, alias="suspects")
    """The optimisations that were in use at a failure whose error named none."""
    trials: int = 0
    """Rounds that have tried without some of the possible culprits."""

    @property
    def names(self) -> list[str]:
        return [omission.name for omission in self.left_out]

    @property
    def guesses(self) -> list[str]:
        return [omission.name for omission in self.left_out if omission.on_trial]

    @property
    def divergence_guesses(self) -> list[str]:
        return [omission.name for omission in self.left_out if omission.for_divergence]

    def after_error(self, ending: Ending, node: str) -> Self | None:
        """Leave out the optimisation that the error names. None if there is none to leave out."""
        name = ending.failed_optimisation
        if name not in _KNOWN or name in self.names:
            return None
        return self.but(left_out=[*self.left_out, _omission(str(name), ending, node)])

    def with_culprits_of(self, ending: Ending) -> Self:
        """Add an ending's possible culprits. A new one starts the search over."""
        named = [name for name in ending.possible_culprits if name in _KNOWN]
        culprits = list(dict.fromkeys([*named, *self.possible_culprits]))
        is_new = len(culprits) != len(self.possible_culprits)
        return self.but(possible_culprits=culprits, trials=0) if is_new else self

    def next_trial(self, ending: Ending, node: str) -> Self | None:
        """Leave out the next possible culprit, and at last all. None after the last trial."""
        kept = self.without_guesses()
        culprits = [name for name in self.possible_culprits if name not in kept.names]
        trials = _trials(culprits)
        if self.trials >= len(trials):
            return None
        guesses = [_omission(name, ending, node).but(on_trial=True) for name in trials[self.trials]]
        return self.but(left_out=[*kept.left_out, *guesses], trials=self.trials + 1)

    def without_guesses(self) -> Self:
        return self.but(left_out=[each for each in self.left_out if not each.on_trial])

    def next_divergence_trial(self, ending: Ending) -> Self | None:
        """Replace the last guess at the kernel behind a divergence with the next, if any is left.

        Progress confirms no such guess: a run that goes back makes progress until it diverges.
        """
        last, kept = self.divergence_guesses, self.without_divergence_guesses()
        culprits = {*last, *ending.possible_culprits} - {*kept.names}
        trials = _trials([name for name in GRADIENT_CULPRITS if name in culprits])
        tried = trials.index(last) + 1 if last in trials else 0
        if tried >= len(trials):
            return None
        guesses = [_omission(name, ending, "").but(for_divergence=True) for name in trials[tried]]
        return self.but(left_out=[*kept.left_out, *guesses])

    def without_divergence_guesses(self) -> Self:
        return self.but(left_out=[each for each in self.left_out if not each.for_divergence])

    def after_progress(self) -> Self:
        return type(self)(left_out=[each.but(on_trial=False) for each in self.left_out])

    def on_nodes(self, nodes: Collection[str]) -> Self:
        """Restore the optimisations that failed on a node which is not among `nodes`."""
        kept = [e for e in self.left_out if e.on_trial or not e.node or e.node in nodes]
        return self.but(left_out=kept)

    def describe(self) -> str:
        return " ".join(f"Without {each.name}, after: {each.why}." for each in self.left_out)


def _trials(culprits: list[str]) -> list[list[str]]:
    """Return what to leave out in turn: each culprit alone, and then all."""
    return [[name] for name in culprits] + [culprits] * (len(culprits) > 1)


def _omission(name: str, ending: Ending, node: str) -> Omission:
    why = (ending.message or ending.reason)[:_WHY_CHARACTERS].rstrip(". ")
    return Omission(name=name, why=why, node=node)
