"""The messages in which NCCL's watchdog and torch's debug modes name unfinished calls.

They are matched with all white space taken out, so that it does not matter how they were wrapped.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from whyhang.evidence import calls
from whyhang.evidence.records.facts import DEFAULT, Group, JobFacts, RankFacts, Recorded
from whyhang.model.snapshot import Queue

_N = r"(-?\d{1,20})"
_GROUP = re.compile(r"\[(?:PG(?:ID\d+PGGUID)?(\w+?)(?:\((\w*)\))?)?Rank(\d{1,7})\]")
_WORK = re.compile(
    rf"WorkNCCL\((?:SeqNum={_N},)?OpType=(\w+),(?:NumelIn={_N},NumelOut={_N},)?(?=T)"
)
_STATUS = re.compile(
    rf"(?:NCCLwork|watchdogatwork|sequenceid):{_N}(?:,|PGstatus:)lastenqueued(?:NCCL)?work:{_N},"
    rf"lastcompleted(?:NCCL)?work:{_N}"
)
_SIGNAL = re.compile(rf"LastenqueuedNCCLwork:{_N},lastcompletedNCCLwork:{_N}\.")
_PRINT = (
    r"CollectiveFingerPrint\((?:SequenceNumber=(\d{1,20}),?)?OpType=([A-Z_]+)"
    r"(?:,TensorShape=\[([\d,]{0,200})\])?[,)]"
)
_RUNNING = re.compile(rf"Runningcollective:{_PRINT}")
_DIFFERING = re.compile(rf"Rank(\d{{1,7}})isrunning(inconsistent)?collective:{_PRINT}")
_BARRIER = re.compile(r"Ranks?([\d,]{1,9999})failedtopassmonitoredBarrier")
_PASSED = re.compile(r"Rank(\d{1,7})successfullyreachedmonitoredBarrier")
_NO_ID = re.compile(r"\[(\d{1,7})\]issettingupNCCLcommunicatorandretrievingncclUniqueIdfrom\[0\]")
_JOINED = re.compile(r"\[([\d,]{1,99999})\](joinedbutdidn't)?finish(?:ed)?collective#(\d{1,20})")
_TIMED_OUT = re.compile(
    "SomeNCCLoperationshavefailedortimedout|Terminatingtheprocessafterattemptingtodump"
    "|Watchdogcaughtcollectiveoperationtimeout"
)
_UNTRUSTED = ("0", "REDUCE")  # what a peer's fingerprint reads as when it could not be exchanged
_COALESCED = 2**63


class Messages:
    def __init__(self, said: JobFacts) -> None:
        self._said = said
        self._running: dict[int, Recorded] = {}
        self._is_labelled = False

    def take(self, text: str, labelled: int | None) -> bool:
        """Tells whether the text held a whole message. `labelled` is the global rank, if known."""
        group, place = _group_in(text)
        rank = place if labelled is None else labelled
        if labelled is not None and group is None and place not in (None, labelled):
            group = _SOME_SUBGROUP
        takers: tuple[tuple[re.Pattern[str], Callable[..., None]], ...] = (
            (_WORK, self._work), (_STATUS, self._status), (_SIGNAL, self._signal),
            (_RUNNING, self._note_running),
        )  # fmt: skip
        is_whole = self._names_ranks(text, rank)
        if rank is None:
            return is_whole
        if _TIMED_OUT.search(text):
            self._said.of(rank).has_timed_out = True
        for pattern, taker in takers:
            if match := pattern.search(text):
                if group not in (None, DEFAULT) and group and place is not None:
                    self._said.of(rank).places[group] = place
                self._said.numbers_are_local |= labelled is None and group not in (None, DEFAULT)
                self._is_labelled = labelled is not None
                taker(rank, group, *match.groups())
                return True
        return is_whole

    def _call(self, facts: RankFacts, group: Group | None, number: int | None) -> Recorded:
        """Each timeout is printed several times, with the group in only some of the lines."""
        for made in facts.calls:
            if number in (None, made.number) or made.number is None:
                made.number = made.number or number
                made.group = group if made.group in (None, _SOME_SUBGROUP) and group else made.group
                return made
        facts.calls.append(Recorded(group, number, order=len(facts.calls)))
        return facts.calls[-1]

    def _work(
        self, rank: int, group: Group | None, number: str, op: str, given: str, result: str
    ) -> None:
        facts = self._said.of(rank)
        made = self._call(facts, group, int(number) if number else None)
        elements = int(given) if given and 0 <= int(given) < _COALESCED else None
        is_another = made.spelled and (made.spelled, made.elements) != (op, elements)
        if not self._is_labelled and (is_another or len(facts.calls) > 2):
            self._said.numbers_are_local = True
        made.op, made.spelled, made.elements = calls.op_named(op), op, elements
        if elements and made.op in ("all_gather", "reduce_scatter") and int(result) > 0:
            members, rest = divmod(max(elements, int(result)), min(elements, int(result)))
            made.members = members if not rest and members > 1 else 0

    def _status(self, rank: int, group: Group | None, number: str, *counters: str) -> None:
        made = self._call(self._said.of(rank), group, int(number))
        enqueued = max(int(counters[0]), int(number))
        self._said.of(rank).queues[made.group or DEFAULT] = Queue(enqueued, -1, int(number) - 1)

    def _signal(self, rank: int, group: Group | None, *counters: str) -> None:
        """These counters are the default group's, whichever group has timed out."""
        enqueued, completed = (max(int(each), 0) for each in counters)
        facts = self._said.of(rank)
        facts.queues.setdefault(DEFAULT, Queue(enqueued, -1, completed))
        if enqueued > completed and not any(m.group == DEFAULT for m in facts.calls):
            self._call(facts, DEFAULT, completed + 1)

    def _note_running(self, rank: int, group: Group | None, *fingerprint: str) -> None:
        self._running[rank] = _from_fingerprint(*fingerprint)

    def _names_ranks(self, text: str, rank: int | None) -> bool:
        if differing := _DIFFERING.findall(text):
            self._mismatch(differing)
        if barrier := _BARRIER.search(text):
            self._call(self._said.of(0), DEFAULT, None).op = "barrier"
            for absent in _numbers(barrier[1]):
                self._said.of(absent).queues[DEFAULT] = Queue(0, -1, 0)
        if passed := _PASSED.search(text):
            self._call(self._said.of(int(passed[1])), DEFAULT, None).op = "barrier"
        if (asking := _NO_ID.search(text)) and rank in (None, int(asking[1])):
            # Rank 0 hands out the id when it gets to the group's first call.
            self._call(self._said.of(int(asking[1])), DEFAULT, 1)
            self._said.of(0).queues[DEFAULT] = Queue(0, -1, 0)
        for ranks, is_pending, number in (joined := _JOINED.findall(text)):
            for each in _numbers(ranks):
                completed = int(number) - bool(is_pending)
                self._said.of(each).queues[DEFAULT] = Queue(int(number), -1, completed)
                if is_pending:
                    self._call(self._said.of(each), DEFAULT, int(number))
        is_named = barrier or passed or asking or joined
        return bool(is_named or differing[1:] or (differing and differing[0][1]))

    def _mismatch(self, sides: list[tuple[str, ...]]) -> None:
        own = _from_fingerprint(*sides[0][2:])
        made = {rank: each for rank, each in self._running.items() if each.number == own.number}
        for rank, _, number, op, shape in sides[1:]:
            theirs = _from_fingerprint(str(own.number or ""), op, shape)
            if (number, op) == _UNTRUSTED:
                theirs = Recorded(DEFAULT, own.number, "another collective")
            if not self._said.of(int(rank)).calls:
                made.setdefault(int(rank), theirs)
        for rank_number, each in (made | {int(sides[0][0]): own}).items():
            self._said.of(rank_number).calls = [each]


_SOME_SUBGROUP = Group("unnamed")


def _group_in(text: str) -> tuple[Group | None, int | None]:
    """`[Rank R]` counts within the group."""
    label = _GROUP.search(text)
    if label is None:
        return None, None
    is_default = label[2] == "default_pg" or label[1] == DEFAULT.name
    return DEFAULT if is_default else Group(label[1]) if label[1] else None, int(label[3])


def _from_fingerprint(number: str, op: str, shape: str) -> Recorded:
    elements = math.prod(int(each[:20]) for each in shape.split(",") if each) if shape else None
    return Recorded(DEFAULT, int(number) if number else None, calls.op_named(op), op, elements)


def _numbers(listed: str) -> list[int]:
    return [int(each[:7]) for each in listed.split(",") if each]
