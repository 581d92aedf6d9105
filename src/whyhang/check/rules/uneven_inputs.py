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

from collections.abc import Iterator

from whyhang.check.scope import Fault, Scope, name_of
from whyhang.model.finding import Kind, Severity
from whyhang.source.communication import blocks_around
from whyhang.source.flow import TAKEN, Role, spelling
from whyhang.source.knowledge import Origin

KIND = Kind.UNEVEN_INPUTS


def find(scope: Scope) -> Iterator[Fault]:
    for loop in scope.branches(Role.LOOP):
        assert loop.syntax is not None
        inside = [
            m for m in scope.among(scope.function.flow.arm(loop, TAKEN)) if not m[1].in_subgroup
        ]
        blocks = (
            spelling(call.func).lower() for call in blocks_around(scope.function, loop.syntax)
        )
        if not inside or any("join" in name or name.endswith("steps") for name in blocks):
            continue
        trail = scope.tracer.trace_branch(loop, scope.function)
        if trail is None or trail.origin not in (Origin.DATA, Origin.RANK):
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
                scope.mark(loop.test, "its length can differ by rank"),
                *scope.marks_of(node, collective, "once in each turn"),
            ),
            trail,
            "its length",
        )
