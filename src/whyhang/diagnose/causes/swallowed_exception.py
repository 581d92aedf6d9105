"""One rank caught an error and skipped a collective, or waits in a handler before it is printed.

An error that strikes one rank, such as running out of memory, takes that rank past the collectives
that follow. If it is caught, or a `finally` waits for the other ranks first, nobody ever sees it.

```diff
  def load(step):
      return torch.ones(4, 2) if (rank, step) != (1, 2) else {}["missing"]

  for step in range(3):
+     failed = torch.zeros(1)
      try:
          batch = load(step)
      except KeyError:
-         continue
+         failed += 1
+     dist.all_reduce(failed)
+     if failed.item():
+         continue
      train_step(batch)
  dist.barrier()
```

With [`whyhang.sync`](../sync.md), a handler inside `sync.steps` may simply `continue`, and an error
that leaves the loop is raised on every rank.
"""

import ast
import itertools

from whyhang.diagnose import describe, from_stacks, sides
from whyhang.diagnose.agreement import Dialect
from whyhang.diagnose.case import Case
from whyhang.diagnose.fork import Deed
from whyhang.diagnose.parting import Parting
from whyhang.model import words
from whyhang.model.code import user_frame
from whyhang.model.events import Act, Event
from whyhang.model.finding import Evidence, Finding, Kind
from whyhang.model.process import Raised
from whyhang.source import handlers
from whyhang.source.flow import spelling

KIND = Kind.SWALLOWED_EXCEPTION


def find(job: Case) -> Finding | None:
    if not (job.mismatch or (job.in_trouble and any(wait.needs for wait in job.waits.values()))):
        return None
    handling = {number: found for number in job.ranks if (found := _being_handled(job, number))}
    if handling and len(handling) < len(job.ranks):
        return _unprinted(job, handling)
    parting = job.parting
    is_weak = parting is None or parting.fork.support <= from_stacks.HANDLED
    if is_weak and not job.world.witness.has_history and (finding := _in_cleanup(job)):
        return finding
    if parting is None or parting.fork.deed is not Deed.CAUGHT:
        return None if parting and parting.fork.seen else _caught_out_of_sight(job)
    return None if parting.fork.empty_next else _skipped(job, parting)


def _caught_out_of_sight(job: Case) -> Finding | None:
    """An error passed through the probe, and the rank's next call is the one that does not pair."""
    calls = job.mismatch.events if job.mismatch else {}
    errors = {n: e for n, call in calls.items() if (e := _error_before(job.ranks[n].events, call))}
    if not 0 < len(errors) < len(calls):
        return None
    error = next(iter(errors.values()))
    span = describe.span_of(job, error.stack)
    return Finding(
        kind=KIND,
        culprits=tuple(errors),
        cause=span,
        summary=f"{words.ranks(errors)} raised {error.type} and went on without "
        f"{words.ranks(calls.keys() - errors)}, since something caught it",
        fix=(
            f"mend that {error.type}, or let it end the job. What catches an error and tries "
            "again, such as a search for the batch size, must not have collectives inside"
        ),
        evidence=Evidence(
            describe.excerpt(job, span, f"raised {error.type}"), describe.table(job, errors)
        ),
    )


def _error_before(events: tuple[Event, ...], call: Event) -> Raised | None:
    earlier = itertools.dropwhile(lambda event: event is not call, reversed(events))
    since = itertools.takewhile(lambda event: event is call or event.call is None, earlier)
    errors = (event.raised for event in since if event.raised and event.raised.ended == "passing")
    return next((error for error in errors if user_frame(error.stack)), None)


def _in_cleanup(job: Case) -> Finding | None:
    """Stacks show no exception, but one rank waits after a `try` whose body the others are in."""
    alike = describe.by_behaviour(job.waits, lambda number: job.waits[number].event.stack)
    paths = {tuple(ranks): job.locate(job.waits[ranks[0]].event.stack) for ranks in alike}
    for (ranks, path), others in itertools.product(paths.items(), paths.values()):
        for point, beside in zip(path, others, strict=False):
            block, part = handlers.cleanup_around(point.function, point.node) or (None, None)
            body = block.body if block and beside.function is point.function else ()
            if not any(handlers.is_inside(point.function, beside.node, each) for each in body):
                continue
            span = describe.span_of(job, job.waits[ranks[0]].event.stack)
            keyword = "a `finally`" if part is block else "an `except`"
            return Finding(
                kind=KIND,
                culprits=ranks,
                cause=span,
                summary=f"{words.ranks_do(ranks, 'waits')} in {keyword} while other ranks are "
                "still in its `try`, probably with an exception that has not been printed",
                fix="print the exception before any collective, with `traceback.print_exc()`; and "
                "move the collective to the end of the `try` block",
                evidence=Evidence(
                    describe.excerpt(job, span, "holds the exception back"),
                    describe.table(job, ranks),
                ),
            )
    return None


def _being_handled(job: Case, number: int) -> tuple[Raised, Event] | None:
    """The error in whose handler the rank made the call that does not pair."""
    events = job.ranks[number].events
    call = job.mismatch.events.get(number) if job.mismatch else None
    call = call or (job.waits[number].event if number in job.waits else None)
    if (
        call is None
        and events
        and events[-1].act is Act.DESTROY
        and job.ranks[number].process.alive
    ):
        call = events[-1]
    fatal = job.ranks[number].process.fatal
    if call and fatal and fatal.time < call.time and user_frame(fatal.stack):  # as in `atexit`
        return (fatal, call) if not _is_a_victim(events) else None
    at = next((at for at in range(len(events) - 1, 0, -1) if events[at] is call), 0)
    error = events[at - 1].raised if at else None
    if call is None or error is None or error.ended != "handled" or not user_frame(error.stack):
        return None
    return None if _is_a_victim(events[:at]) or error.type == "StopIteration" else (error, call)


def _is_a_victim(events: tuple[Event, ...]) -> bool:
    return any(event.call and event.state.is_failure for event in events)


def _unprinted(job: Case, handling: dict[int, tuple[Raised, Event]]) -> Finding:
    error, call = next(iter(handling.values()))
    raised, waiting = describe.span_of(job, error.stack), describe.span_of(job, call.stack)
    op = call.call.op if call.call else "destroy_process_group"
    return Finding(
        kind=KIND,
        culprits=tuple(handling),
        cause=raised,
        summary=f"{words.ranks(handling)} raised {error.type}, and called {op} "
        + ("on the way out" if error.ended == "process" else "before that was printed"),
        fix=f"mend that {error.type}. So that the next error ends the job, make no collective call "
        "in an `except`, a `finally` or an exit handler: move it to the end of the work",
        evidence=Evidence(
            excerpts=describe.excerpt(job, raised, f"raised {error.type}")
            + describe.excerpt(job, waiting, "runs while the error is on its way up"),
            table=describe.table(job, handling),
        ),
    )


def _skipped(job: Case, parting: Parting) -> Finding:
    point, module = parting.fork.point, parting.fork.point.function.module
    handler = point.node.syntax
    assert handler is not None
    error = _last_error(job, parting)
    declared = handler.type if isinstance(handler, ast.ExceptHandler) else None
    names = [spelling(each) for each in getattr(declared, "elts", [declared]) if each]
    name = (
        error.type
        if error
        else " or ".join(names)
        if names not in ([], ["Exception"])
        else "an exception"
    )
    span = module.span(handlers.head_of(point.node))
    excerpts = describe.excerpt(job, span, f"caught it on {words.ranks(parting.culprits)}", below=1)
    if error:
        excerpts += describe.excerpt(
            job, describe.span_of(job, error.stack), f"raised {error.type}"
        )
    lines = [
        *Dialect.of(job, module).vote("failed", "caught"),
        "if failed.item(): continue",
        "loss.backward()",
    ]
    guess = (
        ()
        if error
        else ("the exception is inferred: there is no other way to where that rank went next",)
    )
    return Finding(
        kind=KIND,
        culprits=parting.culprits,
        cause=span,
        summary=f"{words.ranks(parting.culprits)} caught {name} and skipped "
        f"{describe.next_call(job, parting.fork.other)}, which {words.ranks(parting.others)} ran",
        fix=(
            "let the error end the job, or have every rank skip the step. Keep collectives out "
            "of the `try`, and agree after it:\n"
        )
        + "\n".join(f"    {line}" for line in lines),
        evidence=Evidence(
            excerpts, sides.table(job, parting, []), notes=(*sides.slip_note(job, parting), *guess)
        ),
    )


def _last_error(job: Case, parting: Parting) -> Raised | None:
    start, end = (mark.event for mark in parting.fork.culprit.hop)
    until = end.time if end else float("inf")
    events = job.ranks[parting.fork.culprit.rank].events
    return next(
        (e.raised for e in events if e.raised and start and start.time <= e.time <= until), None
    )
