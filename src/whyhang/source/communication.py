"""Which calls in the user's code are collectives, or lead to some."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass
from functools import cached_property

from whyhang.source import collectives
from whyhang.source.collectives import matches
from whyhang.source.flow import spelling
from whyhang.source.makers import Makers
from whyhang.source.module import Function
from whyhang.source.project import Project

BACKWARD, FORWARD, FLAG = "backward", "forward", "flag"
_DEEPEST = 5
_MOST_CALLS = 12
_CACHES = ("cache", "lru_cache")


@dataclass(frozen=True)
class Collective:
    op: str
    function: Function
    syntax: ast.expr
    in_subgroup: bool = False

    @property
    def is_ddps(self) -> bool:
        """`join` answers these for a rank that has run out, and `sync.steps` keeps them idle."""
        return self.op in (BACKWARD, FORWARD)


class Communication:
    def __init__(self, project: Project) -> None:
        self._project, self.makers = project, Makers(project)
        self._inside: dict[Function, tuple[Collective, ...]] = {}

    def of(self, syntax: ast.AST | None, user: Function, depth: int = 0) -> tuple[Collective, ...]:
        """Those that this one call, property or assignment makes, in order."""
        if isinstance(syntax, ast.Assign):
            flags = [t for t in syntax.targets if getattr(t, "attr", "") in collectives.FLAGS]
            return tuple(Collective(FLAG, user, flag) for flag in flags)
        if isinstance(syntax, ast.Attribute):
            if spelling(syntax).endswith(collectives.PROPERTIES):
                return (Collective("broadcast", user, syntax),)
            getters = user.module.by_name.get(syntax.attr, [])
            return self.inside(getters[0], depth + 1) if len(getters) == 1 else ()
        if not isinstance(syntax, ast.Call):
            return ()
        if own := self._own(syntax, user):
            # In the body of sync.steps, these cover just the ranks that make the call.
            is_optional = own.op in ("any", "gather", "compute") and _is_under(
                user, syntax, "steps"
            )
            return () if is_optional else (own,)
        callees = self._project.callees(syntax, user) if depth < _DEEPEST else []
        # A cached function may have been called on all ranks before.
        is_sure = len(callees) == 1 and callees[0].decorators.keys().isdisjoint(_CACHES)
        return self.inside(callees[0], depth + 1) if is_sure else ()

    def inside(self, function: Function, depth: int = 0) -> tuple[Collective, ...]:
        if function not in self._inside:
            self._inside[function] = ()  # while it is worked out, for recursion
            flags = (
                s
                for name in collectives.FLAGS
                for f, s in function.module.stores.get(name, ())
                if f is function
            )
            properties = function.module.special_names.properties
            reads = (p for p in function.parts if getattr(p, "attr", "") in properties)
            parts = [
                *function.calls,
                *(reads if properties else ()),
                *map(function.module.statement, flags),
            ]
            found = [each for part in parts for each in self.of(part, function, depth)]
            self._inside[function] = tuple(found[:_MOST_CALLS])
        return self._inside[function]

    @cached_property
    def wraps(self) -> bool:
        names = "DistributedDataParallel FullyShardedDataParallel fully_shard prepare setup"
        sites = self._project.calls(*names.split())
        return any(matches(f.module.resolve(call.func), collectives.WRAPPERS) for f, call in sites)

    @cached_property
    def _wraps_in_a_group(self) -> bool:
        sites = self._project.calls("DistributedDataParallel", "FullyShardedDataParallel")
        return any(argument(call, "process_group") for _, call in sites)

    @cached_property
    def _shards(self) -> bool:
        return bool(self._project.calls(*collectives.SHARDERS))

    def is_made_by(self, value: ast.expr, user: Function, patterns: str) -> bool:
        return any(matches(name, patterns) for name in self.makers.names(value, user))

    def _own(self, call: ast.Call, user: Function) -> Collective | None:
        full = user.module.resolve(call.func)
        last = getattr(call.func, "attr", "") or full.rpartition(".")[2]
        if last not in collectives.LAST_NAMES:
            is_forward = self._is_a_forward(call, user)
            return Collective(FORWARD, user, call, self._wraps_in_a_group) if is_forward else None
        if full.rpartition(".")[0] in collectives.PLAIN_MODULES and last in collectives.PLAIN:
            op = collectives.PLAIN[last]
            is_local = argument(call, "use_local_synchronization") is not None
            return Collective(op, user, call, is_local or _has_a_group(call, op))
        if matches(full or f"?.{last}", collectives.FUNCTIONS):
            is_alone = argument(call, "no_dist") is not None
            in_subgroup = argument(call, "process_group") is not None
            return None if is_alone else Collective(last, user, call, in_subgroup)
        if matches(full, collectives.WHEN_SHARDED) and self._shards:
            return Collective(last, user, call)
        if isinstance(call.func, ast.Attribute) and self._is_a_method(call, call.func, user):
            if "backward" in last or last == "training_step":
                return Collective(BACKWARD, user, call, self._wraps_in_a_group)
            return Collective(last, user, call)
        return None

    def _is_a_method(self, call: ast.Call, method: ast.Attribute, user: Function) -> bool:
        if method.attr in ("log", "log_dict"):
            is_synced = getattr(argument(call, "sync_dist"), "value", False) is True
            return is_synced and argument(call, "rank_zero_only") is None
        if method.attr == "training_step" and ast.unparse(method.value) == "super()":
            # It holds the backward.
            return self.is_made_by(ast.Name("self"), user, "transformers.*Trainer")
        if method.attr == "backward" and self._trains_a_wrapped_model(method.value, user):
            return True
        habit = spelling(method.value).rpartition(".")[2].lstrip("_")
        for (made_by, usual), names in collectives.METHODS.items():
            if method.attr in names.split():
                if habit and habit == usual:
                    return True
                if made_by and self.is_made_by(method.value, user, made_by):
                    made = self.makers.calls(method.value, user)
                    return not any(argument(each, "sync_on_compute") for _, each in made)
        return False

    def _trains_a_wrapped_model(self, loss: ast.expr, user: Function, depth: int = 0) -> bool:
        if not self.wraps or _is_under(user, loss, "no_sync", "steps"):
            return False
        if any(
            self.is_made_by(call.func, user, collectives.WRAPPERS)
            for call in user.calls
            if spelling(call.func)
        ):
            return True
        callees = (f for call in user.calls for f in self._project.callees(call, user))
        is_handed_in = depth == 0 and spelling(loss) in user.parameters
        callers = (caller for caller, _ in (self._project.callers(user) if is_handed_in else ()))
        near = itertools.chain(callees, callers)
        return depth < 1 and any(self._trains_a_wrapped_model(loss, f, depth + 1) for f in near)

    def _is_a_forward(self, call: ast.Call, user: Function) -> bool:
        """FSDP gathers its parameters there, and DDP broadcasts its buffers, if it has any."""
        if not self.wraps or not spelling(call.func) or _is_under(user, call, "steps"):
            return False
        if self.is_made_by(call.func, user, collectives.FSDP):
            return True
        made = self.makers.calls(call.func, user) if self._has_buffers else []
        return any(
            matches(function.module.resolve(each.func), collectives.DDP)
            and getattr(argument(each, "broadcast_buffers"), "value", True)
            for function, each in made
        )

    @cached_property
    def _has_buffers(self) -> bool:
        norms = (f"BatchNorm{size}d" for size in (1, 2, 3))
        return bool(
            self._project.calls(
                "register_buffer", "SyncBatchNorm", "convert_sync_batchnorm", *norms
            )
        )


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    given = (keyword.value for keyword in call.keywords if keyword.arg == name)
    by_position = call.args[position : position + 1] if position is not None else []
    return next(given, next(iter(by_position), None))


def blocks_around(function: Function, syntax: ast.AST) -> list[ast.Call]:
    """The calls that open the `with` blocks that it is in, innermost first."""
    blocks = (p for p in function.module.ancestors(syntax) if isinstance(p, ast.With))
    opened = (item.context_expr for block in blocks for item in block.items)
    return [call for call in opened if isinstance(call, ast.Call) and call is not syntax]


def _is_under(function: Function, syntax: ast.AST, *names: str) -> bool:
    calls = blocks_around(function, syntax)
    return any(spelling(call.func).rpartition(".")[2] in names for call in calls)


def _has_a_group(call: ast.Call, op: str) -> bool:
    group = argument(call, "group", collectives.GROUP_AT.get(op))
    is_world = group is None or ast.unparse(group).endswith(("None", "WORLD"))
    return not is_world or any(keyword.arg is None for keyword in call.keywords)
