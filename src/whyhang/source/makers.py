"""What has made the object that an expression stands for, such as DDP or an Accelerator."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from whyhang.source.flow import spelling
from whyhang.source.module import Function
from whyhang.source.project import Project, Site, argument_for

_DEEPEST = 6
_PASS_ON = ("to", "cuda", "train", "eval", "compile", "clone", "half", "float", "items", "values")


class Makers:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[tuple[str, Function], list[Site]] = {}

    def names(self, value: ast.expr, user: Function) -> set[str]:
        """The full names of those calls, and of the libraries' classes that `self` derives from."""
        found = {
            function.module.resolve(call.func) or f"?.{getattr(call.func, 'attr', '')}"
            for function, call in self.calls(value, user)
        }
        if spelling(value) == "self" and user.owner is not None:
            found.update(map(user.module.resolve, user.owner.bases))
        return found

    def calls(self, value: ast.expr, user: Function, depth: int = 0) -> list[Site]:
        if isinstance(value, ast.Call):
            return list(self._of_call(value, user, depth))
        if isinstance(value, ast.IfExp):
            return [*self.calls(value.body, user, depth), *self.calls(value.orelse, user, depth)]
        if isinstance(value, ast.Dict | ast.List | ast.Subscript):  # stands for any of its items
            items = getattr(value, "values", None) or getattr(value, "elts", ())
            items = [value.value] if isinstance(value, ast.Subscript) else items
            return [site for item in items for site in self.calls(item, user, depth + 1)]
        key = spelling(value), user
        if key[0] and key not in self._known and depth < _DEEPEST:
            self._known[
                key
            ] = []  # while it is worked out, for variables that are defined by themselves
            self._known[key] = [
                site
                for function, given in self._given(value, user)
                for site in self.calls(given, function, depth + 1)
            ] + self._wrapped_in_place(value, user)
        return self._known.get(key, [])

    def _of_call(self, call: ast.Call, user: Function, depth: int) -> Iterator[Site]:
        name = getattr(call.func, "attr", "")
        if name in _PASS_ON and isinstance(call.func, ast.Attribute):
            is_function = spelling(call.func.value) in user.module.imports
            subject = call.args[0] if is_function and call.args else call.func.value
            yield from self.calls(subject, user, depth)
            return
        yield user, call
        for callee in self._project.callees(call, user) if depth < _DEEPEST else ():
            for part in callee.parts:
                if isinstance(part, ast.Return) and part.value:
                    yield from self.calls(part.value, callee, depth + 2)

    def _given(self, value: ast.expr, user: Function) -> Iterator[tuple[Function, ast.expr]]:
        targets: list[tuple[Function, ast.expr]] = []
        if isinstance(value, ast.Attribute) and spelling(value.value) == "self":
            targets += (s for s in self._project.stores(value.attr) if s[0].owner is user.owner)
        elif isinstance(value, ast.Attribute):
            stores = user.module.stores.get(value.attr, ())
            targets += (store for store in stores if store[0].name == "__init__")
        scope = user if isinstance(value, ast.Name) else None
        while scope is not None and isinstance(value, ast.Name):
            targets += ((scope, name) for name in scope.assigned.get(value.id, ()))
            if value.id in scope.parameters and value.id != "self":
                sites = self._project.callers(scope)
                passed = ((caller, argument_for(value.id, scope, call)) for caller, call in sites)
                yield from ((caller, argument) for caller, argument in passed if argument)
            scope = None if targets or value.id in scope.parameters else scope.parent
        for function, target in targets:
            for part in itertools.islice(function.module.ancestors(target), 2):
                if isinstance(part, ast.For | ast.comprehension):
                    yield from [(function, part.iter)] if target in ast.walk(part.target) else ()
            statement = function.module.statement(target)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                parent, whole = function.module.parent(target), statement.value
                is_paired = isinstance(parent, ast.Tuple) and len(parent.elts) == len(
                    getattr(whole, "elts", ())
                )
                parts = zip(getattr(parent, "elts", ()), getattr(whole, "elts", ()), strict=False)
                yield function, dict(parts)[target] if is_paired else whole

    @staticmethod
    def _wrapped_in_place(value: ast.expr, user: Function) -> list[Site]:
        sites = user.module.calls.get("fully_shard", ())
        return [
            (f, c) for f, c in sites if f is user and spelling(value) in map(spelling, c.args[:1])
        ]
