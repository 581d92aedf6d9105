"""The branch, or the collective, may be out of sight.

It flags a collective under a decorator such as `rank_zero_only`, in Lightning's `prepare_data` or
in a block such as `main_process_first`; a `no_sync` that the data decides; and a skipped layer of a
sharded model.
"""

import re
from collections.abc import Iterator

from whyhang.check.confidence import severity_of
from whyhang.check.rules.divergent_branch import AGREE, sides_of, summary
from whyhang.check.scope import Fault, Scope
from whyhang.model.finding import Kind, Severity
from whyhang.source import layers, restrictions
from whyhang.source.collectives import SHARDERS
from whyhang.source.communication import FORWARD, blocks_around
from whyhang.source.flow import Role, spelling
from whyhang.source.knowledge import Origin

KIND = Kind.DIVERGENT_BRANCH
_LONGEST_CHAIN = 6
_IN_TURNS = re.compile(r"(main|master|zero|process|0)_first$")


def find(scope: Scope) -> Iterator[Fault]:
    yield from _in_a_restricted_function(scope)
    yield from _in_turns(scope)
    yield from _no_sync_by_rank(scope)
    yield from _sharded_layers(scope)


def _in_turns(scope: Scope) -> Iterator[Fault]:
    for node, collective in scope.among(scope.collectives):
        blocks = blocks_around(scope.function, node.syntax) if node.syntax else []
        block = next((each for each in blocks if _IN_TURNS.search(spelling(each.func))), None)
        is_a_turn = collective.op == "barrier" or _IN_TURNS.search(collective.op)
        if block and not collective.in_subgroup and not is_a_turn:
            yield Fault(
                KIND,
                Severity.ERROR,
                summary(collective, Origin.RANK),
                "move this after the `with` block, and leave in it only what a rank does alone",
                (
                    *scope.marks_of(node, collective, "needs every rank"),
                    scope.mark(block, "lets some ranks in first"),
                ),
            )
            return


def _in_a_restricted_function(scope: Scope) -> Iterator[Fault]:
    made = [each for each in scope.among(scope.collectives) if not each[1].in_subgroup]
    if made and (only := restrictions.to_some_ranks(scope.project, scope.function, scope.tracer)):
        node, collective = min(made, key=lambda each: each[1].op == FORWARD)
        yield Fault(
            KIND,
            Severity.ERROR,
            summary(collective, Origin.RANK),
            only.fix,
            (
                scope.mark(only.syntax, only.label),
                *scope.marks_of(node, collective, "needs every rank"),
            ),
            only.chain,
        )


def _no_sync_by_rank(scope: Scope) -> Iterator[Fault]:
    calls = (call for call in scope.function.calls if getattr(call.func, "attr", "") == "no_sync")
    for call in calls:
        guards = scope.function.flow.guards(scope.function.node_of(call))
        branch = next((each for each, _ in guards[:1] if each.role is Role.TEST), None)
        chain = branch and scope.tracer.trace_branch(branch, scope.function)
        # With a collective on one side, it is divergent_branch's to find.
        is_own = branch is not None and not any(sides_of(scope, branch))
        if (
            branch
            and is_own
            and chain
            and chain.origin in (Origin.DATA, Origin.CLOCK)
            and not chain.hops[_LONGEST_CHAIN:]
        ):
            yield Fault(
                KIND,
                Severity.WARNING,
                "some ranks can be in `no_sync` while the others average their gradients",
                AGREE,
                (scope.mark(branch.test, "can differ by rank"),),
                chain,
            )


def _sharded_layers(scope: Scope) -> Iterator[Fault]:
    """Under FSDP or tensor parallelism, a layer's forward is a collective."""
    is_sharded = scope.is_part_of_a_model_beside(*SHARDERS)
    for skip in (
        layers.skipped_layers(scope.project, scope.function, scope.tracer) if is_sharded else ()
    ):
        if skip.chain and severity_of(scope, skip.chain):
            yield Fault(
                KIND,
                Severity.WARNING,
                f"some ranks can skip `{skip.name}`, which needs them all if it is sharded",
                "run the layer on every rank, on an empty or a dummy input where a rank has none; "
                "and seed a draw that decides it alike on all ranks",
                (scope.mark(skip.decider, f"decides whether `{skip.name}` runs"),),
                skip.chain,
            )
            return
