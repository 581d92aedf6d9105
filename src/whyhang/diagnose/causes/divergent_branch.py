"""Ranks took different ways at an `if`, `break`, `continue` or `return`.

Collectives pair up by their order alone, so every rank has to make the same ones. A branch whose
condition differs by rank, with a collective on only one side, breaks that. The collective is often
a hidden one: `backward`, DDP's constructor, or a forward pass that broadcasts buffers.

```diff
  for epoch in range(4):
      score = train_step(torch.full((4, 2), float(rank)))
+     dist.all_reduce(score)
      if score < 0.5:
          break
  dist.barrier()
```

With [`whyhang.sync`](../sync.md), decide by `sync.any(score < 0.5)` or by a `sync.Mean`. Inside
`sync.steps`, a plain `break` or `continue` is safe.
"""

import ast
import itertools

from whyhang.diagnose.case import Case
from whyhang.diagnose.parting.fork import Deed, Fork
from whyhang.diagnose.parting.search import Parting
from whyhang.diagnose.phrases import agreement, describe, frameworks, sides
from whyhang.diagnose.phrases.agreement import Dialect, Remedy
from whyhang.model import words
from whyhang.model.finding import Evidence, Finding, Kind
from whyhang.source import edits
from whyhang.source.flow import TAKEN
from whyhang.source.knowledge import Origin
from whyhang.source.origins import Hop

KIND = Kind.DIVERGENT_BRANCH


def find(case: Case) -> Finding | None:
    parting = case.parting
    if (
        parting is None
        or parting.fork.deed is Deed.CAUGHT
        or parting.fork.empty_fetch(case.project)
    ):
        return None
    if parting.fork.deed is Deed.RAN_OUT:
        return _filled_under_a_branch(case, parting)
    if parting.fork.deed is Deed.OTHER_CALL and not _is_accidental(case, parting):
        return None
    return _at_the_branch(case, parting)


def _is_accidental(case: Case, parting: Parting) -> bool:
    """Ranks are often meant to call from different lines, and then the calls are what is wrong."""
    chain = parting.fork.chain
    return case.mismatch is not None and chain is not None and chain.origin is not Origin.RANK


def _at_the_branch(case: Case, parting: Parting) -> Finding:
    fork = parting.fork
    point, module = fork.point, fork.point.function.module
    assert point.node.test is not None
    edges = {fork.culprit_edge: parting.culprits, 1 - fork.culprit_edge: parting.others}
    span = module.span(point.node.test)
    label = f"true on {words.ranks(edges[TAKEN])}, false on {words.ranks(edges[1 - TAKEN])}"
    values = sides.value_rows(case, point, fork.chain, edges)
    reach = (fork.jump.lineno if fork.jump else span.line + 1) - span.line
    remedy = _remedy(case, parting)
    guess = () if fork.seen else (sides.INFERRED,)
    return Finding(
        kind=KIND,
        culprits=parting.culprits
        if fork.deed is not Deed.OTHER_CALL
        else describe.odd_ones_out([list(parting.culprits), list(parting.others)]),
        cause=span,
        summary=_summary(case, parting),
        fix=remedy.text,
        edits=remedy.edits,
        evidence=Evidence(
            excerpts=describe.excerpt(case, span, label, below=reach if 0 < reach <= 4 else 1),
            table=sides.table(case, parting, values),
            why=describe.why(case, "the test", fork.chain),
            notes=(*sides.slip_note(case, parting), *guess, *([sides.LATER] if values else [])),
        ),
    )


def _summary(case: Case, parting: Parting) -> str:
    fork = parting.fork
    culprits, others = words.ranks(parting.culprits), words.ranks(parting.others)
    if fork.deed is Deed.LEFT_LOOP:
        return f"{culprits} left {_loop_name(fork)} while {others} kept going"
    if fork.deed is Deed.EXTRA_CALL:
        return (
            f"only {culprits} got to {describe.next_call(case, fork.culprit)}, which needs "
            f"{others} too"
        )
    if fork.deed is Deed.NO_GRADIENTS:
        return f"backward averaged the gradients on {others}, but not on {culprits}"
    if fork.deed is Deed.SKIPPED:
        return f"{culprits} skipped {describe.next_call(case, fork.other)}, which {others} ran"
    return f"{culprits} and {others} took different branches, whose collectives do not pair"


def _loop_name(fork: Fork) -> str:
    module, syntax = fork.point.function.module, fork.point.node.syntax
    assert syntax is not None
    loop = next(
        part
        for part in (syntax, *module.ancestors(syntax))
        if isinstance(part, ast.For | ast.AsyncFor | ast.While)
    )
    if (
        not isinstance(loop, ast.While)
        and isinstance(loop.target, ast.Name)
        and loop.target.id != "_"
    ):
        return f"the `{loop.target.id}` loop"
    return f"the loop at line {loop.lineno}"


def _remedy(case: Case, parting: Parting) -> Remedy:
    if parting.fork.deed is Deed.EXTRA_CALL:
        return _move_out(case, parting)
    if parting.fork.deed is Deed.NO_GRADIENTS:
        return Remedy(
            "enter `no_sync` in the same steps on every rank, and let every loss depend on the "
            "model: where a rank has nothing to learn from, use `output.sum() * 0`, not a constant"
        )
    return agreement.agree(case, parting.fork)


def _move_out(case: Case, parting: Parting) -> Remedy:
    fork = parting.fork
    call = describe.next_call(case, fork.culprit)
    wait = case.waits.get(parting.culprits[0])
    if wait and describe.purpose(wait.event.stack) in ("buffers", "DDP's forward"):
        return Remedy(
            "DDP's forward communicates, so to run the model on one rank, call the module inside "
            "the wrapper: `model.module(...)` in place of `model(...)`"
        )
    if wait and wait.call.op == "new_group":
        return Remedy(
            "call `new_group` on every rank, outside this test, and name its members with "
            "`ranks=[...]`"
        )
    framework = frameworks.in_use(case)
    return Remedy(
        (
            f"every rank has to get to {call}. Move that out from under this test, and leave "
            "under it only what one rank does alone, such as printing or writing a file"
        )
        + (f". {framework.on_every_rank}" if framework else "")
    )


def _filled_under_a_branch(case: Case, parting: Parting) -> Finding | None:
    """The loop that ended early runs over a list or a dict to which an `if` adds."""
    fork = parting.fork
    hops = fork.chain.hops if fork.chain else ()
    pairs = [(made, guard) for made, guard in itertools.pairwise(hops) if guard.branch]
    if not pairs or fork.batches is not None:
        return None
    made, guard = pairs[0]
    if guard.branch is None or not isinstance(guard.branch.syntax, ast.If):
        return None
    loop, name = fork.point, made.function.module.quote(made.syntax)
    assert loop.node.test is not None
    span = guard.function.module.span(guard.syntax)
    call = describe.next_call(case, fork.other)
    values = sides.value_rows(
        case, loop, None, {1 - TAKEN: parting.culprits, TAKEN: parting.others}
    )
    remedy = _fill_always(case, made, guard.branch.syntax)
    chain = fork.chain and fork.chain.after(guard)
    culprits, summary = parting.culprits, f"{words.ranks(parting.culprits)} ran {call} less often"
    others = words.ranks(parting.others)
    if made.definition and made.definition.replaces:
        summary += f" than {others}, since `{name}` is set on some ranks only"
        remedy = Remedy(f"broadcast `{name}` after this `if`, so that every rank has the same")
    elif chain and chain.origin is Origin.RANK:
        culprits = parting.others
        summary += (
            f" than {others}, which alone {'have' if culprits[1:] else 'has'} those items in "
            f"`{name}`"
        )
    else:
        summary += f" than {others}, with fewer items in `{name}`"
    return Finding(
        kind=KIND,
        culprits=culprits,
        cause=span,
        summary=summary,
        fix=remedy.text,
        edits=remedy.edits,
        evidence=Evidence(
            excerpts=describe.excerpt(case, span, f"decides what goes into `{name}`", below=1)
            + describe.excerpt(
                case,
                loop.function.module.span(loop.node.test),
                "one collective for each item",
                below=1,
            ),
            table=sides.table(case, parting, values),
            why=describe.why(case, "the test", chain),
            notes=(*sides.slip_note(case, parting), "the `if` is inferred from the source"),
        ),
    )


def _fill_always(case: Case, made: Hop, branch: ast.If) -> Remedy:
    module = made.function.module
    key = made.definition.key if made.definition else None
    text = f"give `{module.quote(made.syntax)}` the same items on every rank"
    text += ", with a zero where a rank has nothing" if key else ""
    statement = module.statement(made.syntax)
    if (
        key is None
        or branch.orelse
        or statement not in branch.body
        or not edits.starts_line(module, branch)
    ):
        return Remedy(text)
    dialect = Dialect.of(case, module)
    zero = (
        f"{module.quote(made.syntax)}[{module.quote(key)}] = "
        f"{dialect.torch}.zeros((){dialect.device})"
    )
    step = (
        edits.indent_of(module, statement).removeprefix(edits.indent_of(module, branch)) or "    "
    )
    return Remedy(text, (edits.after(module, branch, ["else:", step + zero]),))
