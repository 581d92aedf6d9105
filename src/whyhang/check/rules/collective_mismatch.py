"""Calls that pair up wrongly: each rank names itself as the root, or their order differs.

The order differs if the two sides of a branch make the same reductions the other way round, or if a
loop runs over a set, whose order changes from process to process.

```diff
  flag = torch.ones(1)
- dist.broadcast(flag, src=rank)
+ dist.broadcast(flag, src=0)
```
"""

import ast
from collections.abc import Iterator

from whyhang.check.rules.divergent_branch import sides_of
from whyhang.check.scope import Fault, Scope, name_of
from whyhang.model.finding import Kind, Severity
from whyhang.source import collectives
from whyhang.source.chains import Chain
from whyhang.source.communication import Collective, argument
from whyhang.source.flow import TAKEN, Role
from whyhang.source.knowledge import Origin

KIND = Kind.COLLECTIVE_MISMATCH


def find(scope: Scope) -> Iterator[Fault]:
    yield from _roots(scope)
    yield from _swaps(scope)
    yield from _sets(scope)


def _roots(scope: Scope) -> Iterator[Fault]:
    for node, made in scope.among(scope.collectives):
        call, at = made.syntax, collectives.ROOT_AT.get(made.op)
        if (
            at is None
            or call is not node.syntax
            or made.in_subgroup
            or not isinstance(call, ast.Call)
        ):
            continue
        is_plain = scope.module.resolve(call.func).startswith("torch.distributed.")
        root = argument(call, "src") or argument(call, "dst", at if is_plain else None)
        chain = scope.tracer.trace(root, scope.function) if root else None
        if chain and chain.origin is Origin.RANK and not scope.is_under_a_rank_test(node):
            yield Fault(
                KIND,
                Severity.ERROR,
                f"each rank passes {name_of(made)} another root",
                "pass the same `src` or `dst` on every rank: it names the one rank that sends or "
                "receives, not the caller",
                (scope.mark(root, "differs by rank"),),
                chain,
                "the root",
            )


def _swaps(scope: Scope) -> Iterator[Fault]:
    for branch in scope.branches(Role.TEST):
        one, other = ([_identity(made) for _, made in side] for side in sides_of(scope, branch))
        if one == other or sorted(one) != sorted(other):
            continue
        if chain := scope.tracer.trace_branch(branch, scope.function):
            yield Fault(
                KIND,
                Severity.ERROR if chain.origin in (Origin.RANK, Origin.DATA) else Severity.WARNING,
                "the two sides make the same collectives in different orders, so they pair wrongly",
                "make the calls before the branch, in one order on every rank",
                (scope.mark(branch.test, "differs by rank"),),
                chain,
            )


def _identity(made: Collective) -> str:
    """Rooted calls and barriers may be written twice; only a reduction is known by its text."""
    is_reduction = made.op in ("all_reduce", "reduce_scatter")
    return f"{made.function.name} {ast.unparse(made.syntax)}" if is_reduction else made.op


def _sets(scope: Scope) -> Iterator[Fault]:
    for loop in scope.branches(Role.LOOP):
        inside = scope.among(scope.function.flow.arm(loop, TAKEN))
        chain = scope.tracer.trace(loop.test, scope.function) if inside and loop.test else None
        if chain and chain.origin is Origin.SET_ORDER and _is_the_set_itself(chain):
            of_numbers = any(word in ast.unparse(chain.source.syntax) for word in ("range", "rank"))
            yield Fault(
                KIND,
                Severity.WARNING if of_numbers else Severity.ERROR,
                f"this loop calls {name_of(inside[0][1])} in another order on each rank",
                "loop in a fixed order, with `sorted(...)`",
                (
                    scope.mark(loop.test, "has no fixed order"),
                    *scope.marks_of(*inside[0], "pairs by order"),
                ),
                chain,
                "the order",
            )


def _is_the_set_itself(chain: Chain) -> bool:
    """Rather than a list that was filtered by one."""
    return (
        all(hop.definition and hop.definition.replaces for hop in chain.hops) and not chain.hops[3:]
    )
