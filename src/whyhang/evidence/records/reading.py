"""Reads all that was given into one snapshot, and keeps account of what could not be read."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from whyhang.evidence.records import files, logs, recorder, worlds
from whyhang.evidence.records.facts import JobFacts, Unreadable
from whyhang.evidence.records.files import Input
from whyhang.evidence.sources import Sources
from whyhang.model.snapshot import Snapshot

_EXPECTED_IN_A_FOLDER = (logs.BINARY, logs.UNRELATED, "is empty", "is not a Flight Recorder dump")


@dataclass
class Reading:
    snapshot: Snapshot | None = None  # None if nothing could be read
    skipped: dict[str, str] = field(default_factory=dict)  # by file, why
    is_complete: bool = False  # it shows that the job had no call unfinished, or came to its end


def read(inputs: Sequence[Input], advance: Callable[[int], object]) -> Reading:
    """`advance` is told of the bytes that have been read, as they are."""
    reading, said, usable = Reading(), JobFacts(), set[str]()
    texts, dumps = logs.Logs(said), list[Input]()

    def report(source: Input, refusal: Unreadable | None) -> None:
        if refusal is None:
            usable.add(source.name)
        elif source.was_named or str(refusal) not in _EXPECTED_IN_A_FOLDER:
            reading.skipped[source.name] = str(refusal)

    def report_dump(source: Input, refusal: Unreadable | None) -> None:
        advance(source.size)
        report(source, refusal)

    for source in inputs:
        try:
            dumps += _read_unless_a_dump(source, texts, advance, usable.add)
        except Unreadable as refusal:
            report(source, refusal)
    texts.close()
    recorder.read(dumps, said, report_dump)
    if usable or said.ranks:
        reading.snapshot = _snapshot(said)
        reading.is_complete = said.has_ended_well or any(r.has_dump for r in said.ranks.values())
    return reading


def _read_unless_a_dump(
    source: Input, texts: logs.Logs, advance: Callable[[int], object], used: Callable[[str], None]
) -> list[Input]:
    with files.opened(source) as opened:
        if opened.is_dump:
            can_reopen = os.path.isfile(source.name) and source.name != "-"
            return [source if can_reopen else dataclasses.replace(source, content=opened.whole())]

        def counted() -> Iterator[str]:
            told = 0
            for block in opened.blocks():
                advance(opened.consumed - told)
                told = opened.consumed
                yield block

        texts.read(source.name, counted())
    used(source.name)
    return []


def _snapshot(said: JobFacts) -> Snapshot:
    world = worlds.assemble(said)
    stacks = {event.stack for rank in world.ranks for event in rank.events}
    for process in (*(rank.process for rank in world.ranks), *said.others):
        stacks |= {each.stack for each in process.threads} | {e.stack for e in process.failures}
    own = {frame.file for stack in stacks for frame in stack if frame.library is None}
    sources = Sources()
    sources.keep(file for file in own if file.endswith(".py"))
    return Snapshot((world,), tuple(said.others), sources.texts, folder=os.getcwd())
