"""The user's files together: which function a call reaches, and who calls a function."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from whyhang.source import budget
from whyhang.source.flow import spelling
from whyhang.source.module import Function, Module

if TYPE_CHECKING:
    from whyhang.source.chains import Chain

Site = tuple[Function, ast.Call]
_MOST_NAMESAKES = 3
# Too common on tensors and containers to mean a method of the user's by name alone.
_COMMON_METHODS = frozenset(
    "add append backward close copy eval extend get item items join keys load log mean pop put "
    "read state_dict step sum to train update values write".split()
)


class Project:
    def __init__(
        self,
        sources: Mapping[str, str],
        modules: Mapping[str, str] | None = None,
        cells: tuple[str, ...] = (),
    ) -> None:
        """`sources` is the text of each file, and `modules` the file of each importable name.

        `cells` are files that share their globals, in the order in which they ran.
        """
        self._sources, self._files, self._cells = sources, modules or {}, cells
        self._callers: dict[Function, list[Site]] = {}
        self._plain_callers: dict[Function, list[Site]] = {}
        self._looked_up: dict[tuple[str, str], list[Any]] = {}
        self.located: dict[object, Any] = {}  # the cache of `locate`
        self.traced: dict[object, Chain | None] = {}  # and that of `trace_branch`

    @property
    def has_source(self) -> bool:
        return bool(self._sources)

    @cached_property
    def modules(self) -> dict[str, Module]:
        """Parsed on first use, since the verdict on a healthy job needs none."""
        names = {file: name for name, file in self._files.items() if not name.startswith("__")}
        modules = {}
        for file, text in self._sources.items():
            budget.spend(len(text))
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                modules[file] = Module(file, names.get(file, PurePath(file).stem), text)
        self._share_globals([modules[cell] for cell in self._cells if cell in modules])
        return modules

    @cached_property
    def _by_name(self) -> dict[str, Module]:
        return {module.name: module for module in self.modules.values()}

    def _share_globals(self, cells: list[Module]) -> None:
        """As if each cell imported the names that it lacks from the last one that has them."""
        own = {
            cell: {
                *cell.top.assigned,
                *cell.classes,
                *(f.name for f in cell.functions if f.parent is cell.top and f.owner is None),
            }
            for cell in cells
        }
        shared: dict[str, str] = {}
        for cell in cells:
            shared |= {name: f"{cell.name}.{name}" for name in own[cell]} | cell.imports
        for cell in cells:
            cell.imports = {
                n: full for n, full in shared.items() if n not in own[cell]
            } | cell.imports

    @staticmethod
    def of(modules: Iterable[Module]) -> Project:
        project = Project({})
        project.modules = {module.file: module for module in modules}
        return project

    def with_text(self, file: str, text: str) -> Project:
        return Project({**self._sources, file: text}, self._files, self._cells)

    @cached_property
    def functions(self) -> list[Function]:
        return [function for module in self.modules.values() for function in module.functions]

    def defined(self, full_name: str) -> tuple[Module, str] | None:
        """The module of the project that a full name leads to, and the name within it."""
        for _ in range(5):  # through a few packages that pass it on
            owner, _, name = full_name.rpartition(".")
            module = self._by_name.get(owner)
            if module is None or name not in module.imports:
                return (module, name) if module else None
            full_name = module.imports[name]
        return None

    def callees(self, call: ast.Call, caller: Function) -> list[Function]:
        """The functions of the user's that the call may run; for a class, its constructor."""
        budget.spend(10)
        if (named := self._named(call.func, caller)) is not None:
            return [named] if isinstance(named, Function) else self._methods(*named, "__init__")
        if instance := self.class_of(call.func, caller):
            return self._methods(*instance, "__call__") or self._methods(*instance, "forward")
        if not isinstance(call.func, ast.Attribute):
            return []
        method = call.func.attr
        if receiver := self.class_of(call.func.value, caller):
            return self._methods(*receiver, method)
        if (
            spelling(call.func).partition(".")[0] in caller.module.imports
            or method in _COMMON_METHODS
        ):
            return []
        namesakes = [f for f in self.named(method) if f.owner and method[:2] != "__"]
        return namesakes if len(namesakes) <= _MOST_NAMESAKES else []

    def callers(self, function: Function) -> list[Site]:
        if function not in self._callers:
            name = (
                function.owner.name
                if function.owner and function.name == "__init__"
                else function.name
            )
            sites = self.calls(name)
            if name in ("__call__", "forward"):  # called through an instance, by any name
                owner = function.owner
                users = (m for m in self.modules.values() if owner and owner.name in m.text)
                sites = [(f, call) for each in users for f in each.functions for call in f.calls]
            self._callers[function] = [s for s in sites if function in self.callees(s[1], s[0])]
        return self._callers[function]

    def calls(self, *names: str) -> list[Site]:
        """Each call of something that has one of these last names."""
        return [site for name in names for site in self._of_all("calls", name)]

    def stores(self, attribute: str) -> list[tuple[Function, ast.Attribute]]:
        """Each place that assigns to an attribute of this name, or changes what it holds."""
        return self._of_all("stores", attribute)

    def named(self, name: str) -> list[Function]:
        return self._of_all("by_name", name)

    def _of_all(self, table: str, name: str) -> list[Any]:
        """Looked up in each module once, or the work would grow with the square of their number."""
        if (table, name) not in self._looked_up:
            tables = (getattr(module, table) for module in self.modules.values())
            self._looked_up[table, name] = [each for own in tables for each in own.get(name, ())]
        return self._looked_up[table, name]

    def methods_of(self, made: ast.Call, user: Function, name: str) -> list[Function]:
        """Of the class of the user's that this call makes an instance of."""
        named = self._named(made.func, user)
        return self._methods(*named, name) if isinstance(named, tuple) else []

    def class_of(
        self, value: ast.expr, user: Function, depth: int = 0
    ) -> tuple[Module, ast.ClassDef] | None:
        """The class of the user's that a name or attribute holds an instance of, wrapped or not."""
        if isinstance(value, ast.Name) and user.takes_self and user.parameters[:1] == [value.id]:
            return (user.module, user.owner) if user.owner else None
        for function, assigned in self._assigned(value, user) if depth < 3 else ():
            calls = [part for part in ast.walk(assigned) if isinstance(part, ast.Call)]
            for call in calls:
                if isinstance(named := self._named(call.func, function), tuple):
                    return named
            if not calls and (passed := self.class_of(assigned, function, depth + 1)):
                return passed
        return None

    def _assigned(self, value: ast.expr, user: Function) -> Iterator[tuple[Function, ast.expr]]:
        targets: list[tuple[Function, ast.AST]] = []
        if isinstance(value, ast.Attribute):
            own = isinstance(value.value, ast.Name) and value.value.id == "self"
            targets += [
                store for store in self.stores(value.attr) if own and store[0].owner is user.owner
            ]
        elif isinstance(value, ast.Name):
            for scope in (user,) if value.id in user.parameters else (user, user.module.top):
                targets += [(scope, name) for name in scope.assigned.get(value.id, ())]
            yield from self._passed(value.id, user) if value.id in user.parameters else ()
        for function, target in targets:
            statement = function.module.parent(target)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                yield function, statement.value

    def _passed(self, parameter: str, function: Function) -> Iterator[tuple[Function, ast.expr]]:
        """What a plain function or a constructor is given, if all calls give it the same."""
        if function not in self._plain_callers:
            owner = function.owner if function.name == "__init__" else None
            meant = (function.module, owner) if owner else function
            sites = self.calls(owner.name if owner else function.name)
            self._plain_callers[function] = [
                s for s in sites if self._named(s[1].func, s[0]) == meant
            ]
        sites = self._plain_callers[function]
        given = [(caller, argument_for(parameter, function, call)) for caller, call in sites]
        if len({argument and ast.dump(argument) for _, argument in given}) == 1:
            yield from ((caller, argument) for caller, argument in given[:1] if argument)

    def _named(
        self, value: ast.expr, user: Function
    ) -> Function | tuple[Module, ast.ClassDef] | None:
        module, name = user.module, spelling(value)
        scope: Function | None = user
        if name.partition(".")[0] in module.imports:
            if (found := self.defined(module.resolve(value))) is None:
                return None
            (module, name), scope = found, found[0].top
        while name and scope is not None and name not in scope.parameters:
            for function in module.by_name.get(name, ()):
                if function.parent is scope and function.owner is None:
                    return function
            scope = scope.parent
        return (module, module.classes[name]) if name in module.classes else None

    def _methods(
        self, module: Module, owner: ast.ClassDef, name: str, depth: int = 0
    ) -> list[Function]:
        own = [f for f in module.by_name.get(name, ()) if f.owner is owner]
        for base in owner.bases if depth < 10 else ():
            if not own and isinstance(named := self._named(base, module.top), tuple):
                own = self._methods(*named, name, depth + 1)
        return own[:1]


def argument_for(parameter: str, function: Function, call: ast.Call) -> ast.expr | None:
    """What the call passes for one of the function's parameters; None if it takes the default."""
    for keyword in call.keywords:
        if keyword.arg == parameter:
            return keyword.value
    position = function.parameters.index(parameter) - function.takes_self
    if position < 0:
        return call.func.value if isinstance(call.func, ast.Attribute) else call.func
    for at, argument in enumerate(call.args):
        if isinstance(argument, ast.Starred):
            return argument.value
        if at == position:
            return argument
    return None
