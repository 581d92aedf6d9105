"""A script or a notebook as Python source, with the way back to its own line numbers."""

from __future__ import annotations

import ast
import re
import warnings
from dataclasses import dataclass
from importlib.util import decode_source

import msgspec
from msgspec.structs import replace

from whyhang.model.code import Span

_MAGIC = re.compile(r"^(\s*)(?:[%!?].*|[\w.]+\?\??|([\w, ]+=)\s*[%!].*)$")
_RUNS_PYTHON = ("%%time", "%%capture", "%%prun", "%%writefile", "%%file")


class Unusable(Exception):
    """Completes the sentence "this file ..."."""


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


@dataclass(frozen=True)
class Document:
    file: str
    text: str
    starts: tuple[int, ...] = ()  # for each cell of a notebook, the lines before it
    broken_cells: tuple[int, ...] = ()

    def locate(self, span: Span) -> Span:
        if not self.starts:
            return span
        cell = max(at for at, start in enumerate(self.starts) if start < span.line)
        start = self.starts[cell]
        end = span.end_line and span.end_line - start
        return replace(span, line=span.line - start, end_line=end, cell=cell + 1)

    def label(self, located: Span) -> str:
        return f"{self.file}, cell {located.cell}" if located.cell else self.file


def of(file: str, content: bytes) -> Document:
    try:
        text = decode_source(content)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unusable(
            "is not in UTF-8, or in the encoding that it names; save it as UTF-8"
        ) from error
    return _of_notebook(file, text) if file.endswith(".ipynb") else Document(file, text)


def _of_notebook(file: str, text: str) -> Document:
    try:
        cells = msgspec.json.decode(text, type=_Notebook).cells
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Unusable("is not a whole notebook of format 4") from error
    lines: list[str] = []
    starts, broken = [], []
    for number, cell in enumerate(cells, 1):
        starts.append(len(lines))
        code = _python_in("".join(cell.source)) if cell.cell_type == "code" else ""
        broken += [number] if code is None else []
        lines += (code or "").split("\n")
    return Document(file, "\n".join(lines), tuple(starts), tuple(broken))


def _python_in(cell: str) -> str | None:
    """With its magics blanked out; None if it does not parse even so."""
    cell = cell.replace("\r\n", "\n")
    if cell.lstrip().startswith("%%") and not cell.lstrip().startswith(_RUNS_PYTHON):
        return ""
    blanked = (_MAGIC.sub(lambda m: f"{m[1]}{m[2] or ''}None", line) for line in cell.split("\n"))
    return next(filter(_parses, (cell + "\n", "\n".join(blanked) + "\n")), None)


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
