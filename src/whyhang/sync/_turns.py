"""The meetings inside a loop, where ranks that sit a turn out answer the calls of the others.

A rank says one of these, and all ranks hear the same words, so all draw the same conclusion:

- a call of the body, which the ranks that make it share at once;
- READY, before the window's last backward, with its weight in the window;
- TURN, when it has finished the turn or has no batch for it;
- FAILED, which ends the loop for all.

READY and TURN are repeated until no rank is in a call. If some are READY by then, all ranks average
their gradients, and those that said TURN say it again.
"""

from __future__ import annotations

from typing import Any

from whyhang.sync import _group
from whyhang.sync._meeting import Word, hear, out_of_step
from whyhang.sync._parcels import Failure

READY, TURN, _FAILED = "loop.backward", "the end of a turn of sync.steps", "failed"
_OF_THE_BODY = ("sync.any", "sync.gather", "Mean.compute")
_EVERYONES = ", on every rank"


class Turns:
    def __init__(self) -> None:
        self.in_body = False
        # Once all ranks have heard of one, there are no more turns, even if the body catches it.
        self.failure: BaseException | None = None
        self.is_cut_off = False  # a meeting itself has failed, so the others may be anywhere

    def venue(self, word: Word) -> dict[int, Word]:
        """For the calls that the user makes inside the block."""
        if self.in_body and word.call not in _OF_THE_BODY:
            raise RuntimeError(
                f"{word.call} was called in the body of sync.steps, which not every rank runs: "
                "call it after the loop"
            )
        word = word if self.in_body else word._replace(call=word.call + _EVERYONES)
        return {rank: each for rank, each in enumerate(self._hear(word)) if each.call == word.call}

    def wait(self, call: str, value: Any) -> list[Word]:
        """Says READY or TURN, until every rank says one of the two."""
        while True:
            words = self._hear(Word(call, value))
            if all(each.call in (READY, TURN) for each in words):
                return words

    def fail(self, error: BaseException) -> None:
        self._exchange(Word(_FAILED, failure=Failure.of(_group.rank(), error)))
        self.failure = error

    def _hear(self, word: Word) -> list[Word]:
        if self.failure is None:
            words = self._exchange(word)
            failures = [each.failure for each in words if each.call == _FAILED and each.failure]
            if failures:
                self.failure = failures[0].rebuilt()
            elif _are_in_step({each.call for each in words}):
                return words
            else:
                self.failure = out_of_step(word._replace(call=word.call.removesuffix(_EVERYONES)))
        raise self.failure

    def _exchange(self, word: Word) -> list[Word]:
        try:
            return hear(word)
        except BaseException as error:
            self.failure, self.is_cut_off = error, True
            raise


def _are_in_step(calls: set[str]) -> bool:
    made = calls - {READY, TURN}
    return len(calls) == 1 or (len(made) <= 1 and made.issubset(_OF_THE_BODY))
