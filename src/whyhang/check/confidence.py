"""How sure it is that a value differs between the ranks."""

import ast

from whyhang.check.scope import Scope
from whyhang.model.finding import Severity
from whyhang.source.knowledge import Origin
from whyhang.source.origins import Tracer, Trail

_SEEDERS = ("manual_seed", "seed", "seed_everything", "set_seed")
_SEED_ALL = ("seed_everything", "set_seed")
_LONGEST_SURE_TRAIL = 8


def severity_of(scope: Scope, trail: Trail) -> Severity | None:
    """None if it is likelier to be equal."""
    if trail.origin is Origin.RANDOM:
        return _of_chance(scope, trail)
    if trail.origin is Origin.SET_ORDER:
        return None
    is_sure = trail.origin in (Origin.RANK, Origin.DATA, Origin.CLOCK)
    return (
        Severity.ERROR if is_sure and len(trail.hops) <= _LONGEST_SURE_TRAIL else Severity.WARNING
    )


def _of_chance(scope: Scope, trail: Trail) -> Severity | None:
    draw = trail.source.syntax
    if not isinstance(draw, ast.Call) or any(each.arg == "generator" for each in draw.keywords):
        return None
    library = trail.source.function.module.resolve(draw.func).partition(".")[0]
    seeds = [
        (function, call.args[0])
        for function, call in scope.project.calls(*_SEEDERS)
        if call.args
        if (name := function.module.resolve(call.func)).startswith(library)
        or name.endswith(_SEED_ALL)
    ]
    if any(Tracer(scope.project).trace(seed, function) for function, seed in seeds):
        return Severity.ERROR
    return None if seeds else Severity.WARNING
