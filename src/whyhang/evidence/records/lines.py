"""Turns a log as it was saved or pasted into the lines that each process wrote."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# A block with none of these is passed over, which is what makes a long log quick.
_CLUES = (
    "ProcessGroupNCCL", "WorkNCCL", "CollectiveFingerPrint", "Traceback (most", "NCCL WARN",
    "MainThread", "exitcode", "monitoredBarrier", "gloo/transport", "NVRM: Xid", "DistStoreError",
)  # fmt: skip
_TAIL_BLOCKS = 4
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_LABEL = (
    r" {0,5}(?P<task>\d+): |\[[A-Za-z][\w.-]*?:?(?<!rank)(?<!\d)(?P<local>\d+)\]:"
    r"|\[\d+,(?:mpirank:)?(?P<mpi>\d+)[^\]]*\]<std\w+>: ?|\[rank[= ]?(?P<rank>\d+)\](?::| \|\| )"
    r"|\([^()]{0,80}pid=(?P<pid>\d+)[^()]{0,60}\) "
)
_NOISE = (
    r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d) |\d\d:\d\d:\d\d[.,]\d+ | {0,3}\| \S{20,35} \| |> "
    r"|\[\d+\] (?=\[)|\S{1,80} \[std(?:err|out)\] |\S{1,40}/\d+ (?=\[[a-z])"
    r"|\[[^\]]{1,40}\] \S{1,60} (?=\[rank=)"
)
_PREFIX = re.compile(f"{_LABEL}|{_NOISE}")
_GLUED = re.compile(r"(?<=.)(?=\[rank\d+\]:)")
_BEGINS = re.compile(
    r"\[[EWIF][\d ]|\s{2}|#\d+ |Traceback|Thread \d|Process \d|frame #|[EWI]\d{4} |\w+Error\b|$"
)
_BEGINS_SURELY = re.compile(r"\[[EWIF][\d ]|\s{2}\S*\s*\S.{8}|#\d+ \S+ from|Traceback|Thread \d|$")
_ENDS_SURELY = re.compile(r"\.py:\d+\)(\x1b\[0?m)?$")
_WIDTHS = range(30, 400)


class Line(NamedTuple):
    text: str
    stream: str  # tells apart the processes whose lines are mixed
    rank: int | None  # as torch or a launcher of ranks labels it
    local_rank: int | None
    own_prefix: int = 0  # the length of the label that torch itself has written


def worth_reading(blocks: Iterable[str]) -> Iterator[str]:
    """The first and last blocks, and those with a clue, each with the one before and after it."""
    skipped: collections.deque[str] = collections.deque(maxlen=_TAIL_BLOCKS)
    follows_a_clue = True
    for block in blocks:
        has_clue = any(clue in block for clue in _CLUES)
        if has_clue or follows_a_clue:
            yield (skipped[-1] if skipped else "") + block
            skipped.clear()
        else:
            skipped.append(block)
        follows_a_clue = has_clue
    yield "".join(skipped)


def of(block: str) -> list[Line]:
    """A terminal wraps a line with its prefix; a collector prefixes each piece. Both are undone."""
    raw = block.replace("\0", "").split("\n")
    raw = [line.text for line in _unwrapped([Line(text, "", None, None) for text in raw])]
    plain = _COLOUR.sub("", "\n".join(raw)).split("\n")
    plain = [line.text for line in _unwrapped([Line(text, "", None, None) for text in plain])]
    return [piece for line in _unwrapped(list(map(_labelled, plain))) for piece in _unglued(line)]


def begins_a_record(text: str) -> bool:
    return bool(_BEGINS.match(text))


def _labelled(text: str) -> Line:
    labels: dict[str, str] = {}
    at = own = 0
    while prefix := _PREFIX.match(text, at):
        at = prefix.end()
        if prefix.lastgroup:
            labels[prefix.lastgroup] = prefix[prefix.lastgroup][:9]
            own = len(prefix[0]) if prefix[0].endswith("]:") and prefix["rank"] else own
    if not labels:
        return Line(text[at:], "", None, None)
    rank, local = labels.get("rank", labels.get("mpi")), labels.get("local")
    stream = " ".join(f"{name}={value}" for name, value in labels.items() if name != "rank")
    return Line(text[at:], stream, int(rank) if rank else None, int(local) if local else None, own)


def _unglued(line: Line) -> list[Line]:
    """A progress bar ends in no newline, and processes write over each other."""
    if "[rank" not in line.text:
        return [line]
    first, *rest = _GLUED.split(line.text)
    return [
        line._replace(text=first),
        *(_labelled(each)._replace(stream=line.stream) for each in rest),
    ]


def _unwrapped(lines: list[Line]) -> list[Line]:
    width = max((len(line.text) + line.own_prefix for line in lines), default=0)
    if width not in _WIDTHS:
        return lines
    whole: list[Line] = []
    open_at: dict[str, tuple[int, int]] = {}  # by stream: the line, and the spaces that it lost
    for line in lines:
        at, spaces = open_at.pop(line.stream, (-1, 0))
        if at < 0 or _is_new(line):
            at = len(whole)
            whole.append(line)
        else:
            whole[at] = whole[at]._replace(text=whole[at].text + " " * spaces + line.text)
        spaces = width - len(line.text) - line.own_prefix
        if spaces <= 1 and not _ENDS_SURELY.search(line.text):
            open_at[line.stream] = at, spaces
    return whole


def _is_new(line: Line) -> bool:
    text = _COLOUR.sub("", line.text)
    return bool(line.own_prefix or _BEGINS_SURELY.match(text) or _PREFIX.match(text))
