"""A loop with a collective in it, whose length can differ by rank.

This is a warning, since the shares may happen to be equal.

```diff
  shard = files[rank :: dist.get_world_size()]
- for file in shard:
-     model(torch.load(file)).sum().backward()
+ with model.join():
+     for file in shard:
+         model(torch.load(file)).sum().backward()
```
"""

import ast
from collections.abc import Iterable, Iterator

from whyhang.check.scope import Fault, Scope, name_of
from whyhang.model.finding import Kind, Severity
from whyhang.source import fetches, handlers
from whyhang.source.chains import Aspect
from whyhang.source.communication import blocks_around
from whyhang.source.fetches import Fetch
from whyhang.source.flow import TAKEN, Node, Role, reach, spelling
from whyhang.source.knowledge import Origin

KIND = Kind.UNEVEN_INPUTS


def find(scope: Scope) -> Iterator[Fault]:
    for items, fetch, turn in _loops(scope):
        inside = [made for made in scope.among(turn) if not made[1].in_subgroup]
        blocks = (spelling(call.func).lower() for call in blocks_around(scope.function, items))
        if not inside or any("join" in name or name.endswith("steps") for name in blocks):
            continue
        chain = (
            fetch.length(scope.tracer)
            if fetch
            else scope.tracer.trace(items, scope.function, Aspect.SIZE)
        )
        if chain is None or chain.origin not in (Origin.DATA, Origin.RANK):
            continue
        node, collective = inside[-1]
        yield Fault(
            KIND,
            Severity.WARNING,
            (
                "this loop can be shorter on some ranks, and each turn needs all for "
                f"{name_of(collective)}"
            ),
            "give every rank the same number of items, as DistributedSampler does"
            + (", or loop inside `with model.join():`" if collective.is_ddps else ""),
            (
                scope.mark(items, "its length can differ by rank"),
                *scope.marks_of(node, collective, "once in each turn"),
            ),
            chain,
            "its length",
        )


def _loops(scope: Scope) -> Iterator[tuple[ast.expr, Fetch | None, Iterable[Node]]]:
    """What each runs over, and the points of one turn; also those written with `next`."""
    function = scope.function
    for loop in scope.branches(Role.LOOP):
        assert loop.test is not None
        yield loop.test, None, function.flow.arm(loop, TAKEN)
    for handler in function.flow.nodes if scope.collectives else ():
        fetch = fetches.ended_by(scope.project, function, handler)
        last = handler.syntax.body[-1] if isinstance(handler.syntax, ast.ExceptHandler) else None
        leaves = isinstance(last, ast.Break | ast.Return)
        if fetch and leaves and not handlers.communicates(function, handler, scope.collectives):
            after = reach([handler], set())
            items = fetch.call if fetch.callers else fetch.items
            yield items, fetch, reach([function.node_of(fetch.call)], after)
