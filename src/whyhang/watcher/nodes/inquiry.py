"""Asks all nodes one question, and collects their answers."""

import uuid

from whyhang.evidence.nodes.board import Board, Depth
from whyhang.evidence.nodes.views import Card, View

MUTE_AFTER = 30.0  # seconds; a node that lives reads the agenda at least twice in that time


class Inquiry:
    """An answer counts only if it repeats the question's token, so no clock is trusted."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self.question, self.depth, self.asked_at = "", Depth.STACKS, 0.0
        self.views: dict[str, View] = {}
        self._mute: set[str] = set()
        self._names: list[str] = []
        self._last_heard: dict[str, str] = {}

    def ask(self, now: float, depth: Depth) -> None:
        self.question, self.depth, self.asked_at = uuid.uuid4().hex, depth, now
        self.views = {name: view for name, view in self.views.items() if view.report}
        self._names = self._board.names()

    def is_answered(self, now: float) -> bool:
        """A node that has once been waited for in vain is not waited for again."""
        for name in self.awaited:
            view = self._board.view(name)
            if view and (view.report or view.question == self.question):
                self.views[name] = view
            if view and self._last_heard.setdefault(name, view.question) != view.question:
                self._last_heard[name] = view.question
                self._mute.discard(name)
        if now - self.asked_at >= MUTE_AFTER:
            self._mute.update(self.awaited)
        return bool(self.views) and self._mute.issuperset(self.awaited)

    @property
    def awaited(self) -> list[str]:
        return [name for name in self._names if name not in self.views]

    def mute_cards(self) -> list[Card]:
        return list(filter(None, map(self._board.card, self.awaited)))
