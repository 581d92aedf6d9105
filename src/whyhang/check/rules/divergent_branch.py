"""A collective on one side of a branch whose condition differs by rank.

That includes a `break`, `continue` or `return` that takes a rank past one, and a flag that steers a
framework's loop. Sides that make the same calls are fine, and so are two tests on the rank that
share a barrier between them.

```diff
  for batch in loader:
      loss = model(batch).sum()
-     if loss.isnan():
+     skip = loss.isnan().int()
+     dist.all_reduce(skip)
+     if skip:
          continue
      loss.backward()
```
"""

import ast
from collections.abc import Iterable, Iterator

from whyhang.check.confidence import severity_of
from whyhang.check.scope import Fault, Scope, name_of
from whyhang.model.finding import Kind, Severity
from whyhang.source.chains import Chain
from whyhang.source.communication import FLAG, FORWARD, Collective, blocks_around
from whyhang.source.flow import NOT_TAKEN, TAKEN, Node, Role, spelling
from whyhang.source.handlers import is_inside
from whyhang.source.knowledge import Origin

KIND = Kind.DIVERGENT_BRANCH
_Side = list[tuple[Node, Collective]]
AGREE = """\
have the ranks decide together, at a point that all of them reach:
    flag = torch.tensor(int(condition), device=device)
    dist.all_reduce(flag, op=dist.ReduceOp.MAX)
    if flag.item(): ..."""


def find(scope: Scope) -> Iterator[Fault]:
    reported: set[Node] = set()
    for branch in scope.branches(Role.TEST):
        sides = sides_of(scope, branch)
        if _ops(sides[0]) == _ops(sides[1]) or reported.issuperset(n for s in sides for n, _ in s):
            continue
        chain = scope.tracer.trace_branch(branch, scope.function)
        if chain and (fault := _fault(scope, branch, sides, chain)):
            reported.update(node for side in sides for node, _ in side)
            yield fault


def sides_of(scope: Scope, branch: Node) -> list[_Side]:
    arms = [scope.function.flow.arm(branch, edge) for edge in (TAKEN, NOT_TAKEN)]
    return [scope.among(arms[edge] - arms[1 - edge]) for edge in (TAKEN, NOT_TAKEN)]


def _ops(side: _Side) -> list[str]:
    return sorted(collective.op for _, collective in side)


def _fault(scope: Scope, branch: Node, sides: list[_Side], chain: Chain) -> Fault | None:
    assert branch.test is not None
    severity, on_ranks = severity_of(scope, chain), scope.by_rank(branch.test)
    if chain.origin is Origin.RANK:
        sides = [[made for made in side if not made[1].in_subgroup] for side in sides]
    if _is_in_join(scope, branch):
        sides = [[made for made in side if not made[1].is_ddps] for side in sides]
    ops = [set(_ops(side)) | _in_callbacks(scope, branch, edge) for edge, side in enumerate(sides)]
    extra = [
        made for edge, side in enumerate(sides) for made in side if made[1].op not in ops[1 - edge]
    ]
    is_constant = set(on_ranks) in ({True}, {False})
    if severity is None or not extra or is_constant:
        return None
    if chain.origin is Origin.RANK and _is_made_up_for(scope, branch, sides):
        return None
    if _is_followed_by_the_others(scope, branch):
        return None
    node, collective = min(extra, key=lambda made: made[1].op == FORWARD)
    is_unsure = chain.origin is Origin.RANK and _is_murky(branch.test, on_ranks, sides, chain)
    return Fault(
        KIND,
        Severity.WARNING if is_unsure or collective.in_subgroup else severity,
        summary(collective, chain.origin),
        _fix(collective, chain.origin),
        (
            scope.mark(branch.test, "differs by rank"),
            *scope.marks_of(node, collective, "needs every rank"),
        ),
        chain,
    )


def _in_callbacks(scope: Scope, branch: Node, edge: int) -> set[str]:
    """The collectives of functions that this side defines, and may hand to a library."""
    statements = {node.syntax for node in scope.function.flow.arm(branch, edge)}
    inner = (function for function in scope.module.functions if function.syntax in statements)
    return {each.op for function in inner for each in scope.communication.inside(function)}


def _is_murky(
    test: ast.expr, on_ranks: tuple[bool | None, ...], sides: list[_Side], chain: Chain
) -> bool:
    """A test that the rank only has a part in may never hold, or be made up for elsewhere."""
    conditions = len(test.values) if isinstance(test, ast.BoolOp) else 1
    is_indirect = set(on_ranks) == {None} and (conditions > 1 or len(chain.hops) > 2)
    return None in on_ranks and (all(sides) or conditions > 2 or is_indirect)


def _is_in_join(scope: Scope, branch: Node) -> bool:
    """There a rank may leave the loop early, though not skip a turn."""
    assert branch.syntax is not None
    names = (spelling(call.func).lower() for call in blocks_around(scope.function, branch.syntax))
    leaves = any(isinstance(part, ast.Break) for part in ast.walk(branch.syntax))
    return leaves and any("join" in name for name in names)


def _is_made_up_for(scope: Scope, branch: Node, sides: list[_Side]) -> bool:
    """As in "rank 0 first", where the other ranks make the same calls under another test."""
    own = _callers(scope, branch, sides)
    for other in scope.branches(Role.TEST):
        theirs = sides_of(scope, other) if other is not branch else []
        if sorted(map(_ops, theirs)) == sorted(map(_ops, sides)):
            chain = scope.tracer.trace_branch(other, scope.function)
            callers = _callers(scope, other, theirs)
            if chain and chain.origin is Origin.RANK and (None in own or callers != own):
                return True
    is_half = scope.function.name.startswith("__e") or "first" in scope.function.name
    return is_half and {*_ops(sides[0]), *_ops(sides[1])} == {"barrier"}


def _is_followed_by_the_others(scope: Scope, branch: Node) -> bool:
    """One rank decides and jumps; across the test on the rank, the others have such a jump too."""
    flow = scope.function.flow
    jumps = _jumps(flow.arm(branch, TAKEN) ^ flow.arm(branch, NOT_TAKEN), scope, branch)
    for outer, edge in flow.guards(branch) if jumps else ():
        is_around = outer.syntax and is_inside(scope.function, branch, outer.syntax)
        chain = scope.tracer.trace_branch(outer, scope.function) if is_around else None
        across = flow.arm(outer, 1 - edge) - flow.arm(outer, edge)
        if chain and chain.origin is Origin.RANK and jumps & _jumps(across, scope, outer):
            return True
    return False


def _jumps(nodes: Iterable[Node], scope: Scope, branch: Node) -> set[type]:
    inside = (n for n in nodes if branch.syntax and is_inside(scope.function, n, branch.syntax))
    return {type(node.syntax) for node in inside} & {ast.Break, ast.Continue, ast.Return}


def _callers(scope: Scope, branch: Node, sides: list[_Side]) -> list[bool | None]:
    assert branch.test is not None
    calls_if = len(sides[TAKEN]) > len(sides[NOT_TAKEN])
    return [None if each is None else each is calls_if for each in scope.by_rank(branch.test)]


def summary(collective: Collective, origin: Origin) -> str:
    if collective.op == FLAG:
        return f"{name_of(collective)} is set on some ranks only, which then go another way"
    who = "only some ranks get to" if origin is Origin.RANK else "some ranks can skip"
    return f"{who} {name_of(collective)}, which needs them all"


def _fix(collective: Collective, origin: Origin) -> str:
    if origin is not Origin.RANK:
        return AGREE
    if collective.op == FORWARD:
        return "to run the model on one rank, call the module inside DDP: `model.module(...)`"
    if collective.op == "new_group":
        return "call `new_group` on every rank, and name its members with `ranks=[...]`"
    return (
        f"have every rank get to {name_of(collective)}, and keep under the test only what one rank "
        "does alone. A decision that one rank makes has to be broadcast"
    )
