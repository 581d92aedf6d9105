"""Checks many files, each together with those that it imports and those that import it."""

from __future__ import annotations

import ast
import functools
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath

from whyhang.check import checking
from whyhang.check.documents import Document
from whyhang.model.finding import Finding
from whyhang.source.module import Module
from whyhang.source.project import Project

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE
)
_IS_DISTRIBUTED = re.compile(
    r"torch\.distributed|import distributed|DistributedDataParallel|[aA]ccelerat(or|e)\b"
    r"|[lL]ightning|[fF]abric|torchmetrics|Trainer|whyhang|start_processes|notebook_launcher"
)
_MOST_IMPORTS, _MOST_IMPORTERS, _MOST_PARSED = 24, 6, 256


class Tree:
    def __init__(self, documents: Mapping[str, Document], names: Mapping[str, str]) -> None:
        """`names` is the name by which each file is imported."""
        self._documents, self._names = documents, names
        self._files: dict[str, list[str]] = {}
        for file, name in names.items():
            self._files.setdefault(name, []).append(file)
        self._imports = {file: list(dict.fromkeys(self._imported_by(file))) for file in documents}
        self._importers: dict[str, list[str]] = {}
        for file, imported in self._imports.items():
            # A test calls things in ways that the program does not.
            for each in () if PurePath(file).name.startswith("test_") else imported:
                self._importers.setdefault(each, []).append(file)
        self._distributed = {
            f for f, each in documents.items() if _IS_DISTRIBUTED.search(each.text)
        }
        self._module = functools.lru_cache(_MOST_PARSED)(self._parse)
        self.skipped: dict[str, str] = {}

    def check(self, file: str, ignored: Collection[str]) -> list[Finding]:
        importers = self._importers.get(file, [])
        near = [*self._imports[file], *(importers if len(importers) <= _MOST_IMPORTERS else ())]
        further = [each for one in near for each in self._imports[one] if each in self._distributed]
        near = sorted(dict.fromkeys(near + further), key=lambda each: each not in self._distributed)
        if self._distributed.isdisjoint([file, *near]):
            self._parse(file, is_needed=False)
            return []
        module = self._module(file)
        others = (self._module(each) for each in near[:_MOST_IMPORTS] if each != file)
        try:
            project = Project.of(filter(None, (*others, module)))
            return (
                list(checking.findings_in(module, project, self._documents, ignored))
                if module
                else []
            )
        except RecursionError:
            self.skipped[file] = _TOO_DEEP
        except Exception as error:  # the other files are still worth checking
            self.skipped[file] = f"whyhang has a bug of its own here ({error!r})"
        return []

    def _parse(self, file: str, *, is_needed: bool = True) -> Module | None:
        text = self._documents[file].text
        try:
            if is_needed:
                return Module(file, self._names[file], text)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse(text)
        except SyntaxError as error:
            python = ".".join(map(str, sys.version_info[:2]))
            self.skipped[file] = (
                f"does not parse at line {error.lineno or 1} ({error.msg}); if its syntax is newer "
                f"than Python {python}, run whyhang on that Python"
            )
        except ValueError:
            self.skipped[file] = "is binary, or in UTF-16; save it as UTF-8"
        except (RecursionError, MemoryError):
            self.skipped[file] = _TOO_DEEP
        return None

    def _imported_by(self, file: str) -> Iterator[str]:
        """By a pattern, so that files that have nothing to do with ranks need no analysis."""
        package = self._names[file].split(".")[: None if file.endswith("__init__.py") else -1]
        for base, listed in _IMPORT.findall(self._documents[file].text):
            dots = len(base) - len(base.lstrip("."))
            prefix = [*package[: len(package) - dots + 1], base[dots:]] if dots else [base]
            for name in ("", *re.findall(r"(?:^\(?|,)\s*([\w.]+)", listed)):
                found = self._files.get(".".join(filter(None, (*prefix, name))), [])
                beside = (
                    [f for f in found if PurePath(f).parent == PurePath(file).parent]
                    if found[1:]
                    else found
                )
                yield from (each for each in beside[:1] if each != file)


_TOO_DEEP = "is nested more deeply than the limit of about 200 levels"
