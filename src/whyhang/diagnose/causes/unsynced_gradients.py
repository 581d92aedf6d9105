"""The optimizer stepped on gradients that were never averaged.

Under `no_sync`, DDP leaves the gradients as each rank made them. A step right after such a
backward, as for the last, partial window of gradient accumulation, moves each replica its own way,
and nothing ever brings them together again. The job does not hang, so this is a warning.

```diff
  for step in (1, 2, 3):
-     update = step % 2 == 0
+     update = step % 2 == 0 or step == 3
      with contextlib.nullcontext() if update else model.no_sync():
          model(torch.full((4, 2), float(rank))).sum().backward()
      if update or step == 3:
          optimizer.step()
          optimizer.zero_grad()
```

With [`whyhang.sync`](../sync.md), `sync.steps(..., accumulate=2)` averages a partial window too.
"""

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.finding import Evidence, Finding, Kind, Severity

KIND = Kind.UNSYNCED_GRADIENTS


def find(case: Case) -> Finding | None:
    steps = {
        number: rank.process.unsynced[0]
        for number, rank in case.ranks.items()
        if rank.process.unsynced
    }
    if not steps or case.world.size < 2:
        return None
    span = describe.span_of(case, next(iter(steps.values())))
    return Finding(
        kind=KIND,
        severity=Severity.WARNING,
        culprits=tuple(steps),
        cause=span,
        summary=(
            f"{words.ranks(steps)} stepped the optimizer on gradients from under `no_sync`, so "
            "the replicas drift apart"
        ),
        fix=(
            "run the last forward and backward before every step outside `no_sync`, in a partial "
            "last window too:\n"
            "    update = step % accumulate == 0 or step == len(loader)"
        ),
        evidence=Evidence(
            describe.excerpt(case, span, "the gradients were not averaged before this")
        ),
    )
