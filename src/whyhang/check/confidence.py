"""How sure it is that a value differs between the ranks."""

import ast
import re

from whyhang.check.scope import Scope
from whyhang.model.finding import Severity
from whyhang.source.chains import Chain
from whyhang.source.flow import spelling
from whyhang.source.knowledge import Origin
from whyhang.source.origins import Tracer

_SEEDERS = ("manual_seed", "seed", "seed_everything", "set_seed")
_SEED_ALL = ("seed_everything", "set_seed")
_LONGEST_SURE_CHAIN = 8
_KINDS_OF_PATH = ("isfile", "isdir", "is_file", "is_dir")
_WRITES = re.compile(
    "save|dump|write|download|m(a?ke?)dir|extract|rename|remove|rmtree|touch|prepare"
)


def severity_of(scope: Scope, chain: Chain) -> Severity | None:
    """None if it is likelier to be equal."""
    if chain.is_doubtful:
        return Severity.WARNING if chain.origin is Origin.DATA else None
    if chain.origin is Origin.RANDOM:
        return _of_chance(scope, chain)
    if chain.origin is Origin.SET_ORDER or _only_sorts_a_path(scope, chain):
        return None
    is_sure = chain.origin in (Origin.RANK, Origin.DATA, Origin.CLOCK)
    return (
        Severity.ERROR if is_sure and len(chain.hops) <= _LONGEST_SURE_CHAIN else Severity.WARNING
    )


def _only_sorts_a_path(scope: Scope, chain: Chain) -> bool:
    """Whether it is a file or a folder is the same for all, unless this code changes that."""
    asked = getattr(getattr(chain.source.syntax, "func", None), "attr", "")
    called = (spelling(call.func).rpartition(".")[2] for call in scope.function.calls)
    return asked in _KINDS_OF_PATH and not any(map(_WRITES.match, called))


def _of_chance(scope: Scope, chain: Chain) -> Severity | None:
    draw = chain.source.syntax
    if not isinstance(draw, ast.Call) or any(each.arg == "generator" for each in draw.keywords):
        return None
    library = chain.source.function.module.resolve(draw.func).partition(".")[0]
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
