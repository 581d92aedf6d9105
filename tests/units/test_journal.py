"""The journal, written by the probe's writer and read back by the watcher's reader."""

import contextlib
import os
import subprocess
import sys

import pytest

from whyhang.evidence.roster import Roster
from whyhang.evidence.sources import LARGEST_FILE, Sources
from whyhang.model.events import Act, State
from whyhang.probe import layout
from whyhang.probe.journal import Journal
from whyhang.probe.pulse import Pulse


def join(journal, rank=0, size=1, address="port 1", time=1.0):
    journal.open_ring()
    journal.note(
        "world", address=address, rank=rank, size=size, time=time, attempt=0, since=journal.head + 1
    )
    return journal


@pytest.fixture
def writer(tmp_path):
    return lambda **world: join(Journal(str(tmp_path), Pulse(str(tmp_path))), **world)


def read(folder):
    roster = Roster(folder)
    roster.refresh(0.0, {})
    return roster


def events(folder):
    (seat,) = read(folder).worlds[0].seats
    return seat.rank().events


def test_an_event_comes_back_with_its_line_and_latest_state(writer, tmp_path):
    journal = writer()
    journal.set_state(journal.mark(layout.BATCH, layout.ENTERED, 7), layout.DONE)
    line = sys._getframe().f_lineno - 1
    (event,) = events(tmp_path)
    assert (event.act, event.state, event.batch) == (Act.BATCH, State.DONE, 7)
    assert (event.stack[-1].file, event.stack[-1].line, event.stack[-1].library) == (
        __file__,
        line,
        None,
    )


def test_a_wrapped_ring_keeps_the_latest_events_and_its_size(writer, tmp_path):
    journal = writer()
    first = journal.mark(layout.BATCH, layout.DONE, 0)
    for number in range(1, layout.RECORD_SLOTS + 10):
        journal.mark(layout.BATCH, layout.DONE, number)
    journal.set_state(first, layout.FAILED)
    kept = events(tmp_path)
    assert [event.batch for event in kept] == list(range(10, layout.RECORD_SLOTS + 10))
    assert {event.state for event in kept} == {State.DONE}
    assert [file.stat().st_size for file in tmp_path.glob("*.ring")] == [layout.RING_SIZE]


def test_a_torn_record_and_a_half_written_note_are_left_out(writer, tmp_path):
    journal = writer()
    serials = [journal.mark(layout.BATCH, layout.DONE, number) for number in (1, 2, 3)]
    end = layout.RECORDS_AT + (serials[1] + 1) * layout.RECORD.size
    journal.ring[end - 8 : end] = bytes(8)
    with next(tmp_path.glob("*.notes")).open("a") as notes:
        notes.write('{"note": "sta')
    assert [event.batch for event in events(tmp_path)] == [1, 3]


def test_the_journal_outlives_sigkill(tmp_path):
    code = f"""
import os
from tests.units.test_journal import Journal, Pulse, join, layout
join(Journal({str(tmp_path)!r}, Pulse("."))).mark(layout.BACKWARD, layout.ENTERED)
os.kill(os.getpid(), 9)
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    assert subprocess.run([sys.executable, "-c", code], cwd=root).returncode == -9
    assert [(event.act, event.state) for event in events(tmp_path)] == [
        (Act.BACKWARD, State.ENTERED)
    ]


@pytest.fixture
def writer_elsewhere(writer, monkeypatch):
    """Each journal is that of another live process."""

    def make(**world):
        process = running.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: process.pid)
            return writer(**world)

    with contextlib.ExitStack() as running:
        yield make


def test_worlds_are_told_apart_by_address_and_by_turn(writer_elsewhere, tmp_path):
    pairs = [
        writer_elsewhere(rank=rank, size=2, address=address)
        for address in ("port 1", "port 2")
        for rank in (0, 1)
    ]
    for rank, journal in enumerate(pairs[:2]):
        join(journal, rank=rank, size=2, time=2.0)
    roster = read(tmp_path)
    assert [(world.address, len(world.seats)) for world in roster.worlds] == [
        ("port 1", 2),
        ("port 2", 2),
        ("port 1", 2),
    ]
    assert roster.most_ranks_at_once() == 4


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffname = 'é'\n".encode(),
        "name = 'é'\r\n".encode(),
        "# coding: latin-1\nname = 'é'\n".encode("latin-1"),
    ],
    ids=["byte order mark", "CRLF", "coding line"],
)
def test_source_is_read_as_python_reads_it(tmp_path, saved):
    (tmp_path / "train.py").write_bytes(saved)
    sources = Sources()
    sources.keep([str(tmp_path / "train.py")])
    assert [text.split("\n")[-2:] for text in sources.texts.values()] == [["name = 'é'", ""]]


def test_source_that_is_missing_huge_or_no_file_is_passed_over(tmp_path):
    (tmp_path / "huge.py").write_bytes(b"#" * (LARGEST_FILE + 1))
    os.mkfifo(tmp_path / "pipe.py")
    sources = Sources()
    sources.keep(str(tmp_path / name) for name in ("huge.py", "pipe.py", "missing.py"))
    assert sources.texts == {}


def test_the_standard_library_of_another_python_is_not_the_users(tmp_path):
    roster = read(tmp_path)
    assert roster.library_path("/envs/job/lib/python3.13/queue.py") == "queue.py"
    assert roster.library_path("/project/queue.py") is None
