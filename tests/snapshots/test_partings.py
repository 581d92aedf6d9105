"""Why ranks parted: variations of each kind of branch, with innocent ones nearby."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.jobs import marked_line
from tests.support.snapshots import changed, findings, source_of, stalled
from whyhang.diagnose.verdict import diagnose

BRANCH, UNEVEN = "divergent-branch", "uneven-inputs"
# name: kind, culprits, a phrase of the "why" line, and the script
CASES = {
    "a recursive helper in the test, over equal shares": (BRANCH, [1], "share of the data", """
        def is_bad(item):
            if isinstance(item, dict):
                for key in item:
                    if is_bad(key):
                        return True
                    if is_bad(item[key]):
                        return True
            if isinstance(item, list):
                for part in item:
                    if is_bad(part):
                        return True
            return item is None
        rows = [1, 1, 1, 1, None, 1, 1, 1, 1]
        for row in rows[rank::3]:
            if is_bad({"x": [row]}):  # cause
                continue
            dist.all_reduce()
        dist.barrier()
    """),
    "break on the data": (BRANCH, [1], "share of the data", """
        for epoch in range(5):
            for loss in DataLoader([[3, 1, 3][rank]]):
                dist.all_reduce()
            if rank == 0:
                print(loss)
            if loss < 2:  # cause
                break
        dist.barrier()
    """),
    "a break before a harmless test on the rank": (BRANCH, [1], "share of the data", """
        for loss in DataLoader([[3, 1, 3][rank]] * 4):
            dist.all_reduce()
            if loss < 2:  # cause
                break
            dist.barrier()
            if rank == 0:
                dist.broadcast([1], 0)
            else:
                dist.broadcast([0], 0)
        dist.barrier()
    """),
    "the majority leaves and is still to blame": (BRANCH, [0, 2], "share of the data", """
        for loss in DataLoader([[1, 3, 1][rank]] * 4):
            dist.all_reduce()
            if loss < 2:  # cause
                break
        dist.barrier()
    """),
    "a flag that a returned method set": (BRANCH, [2], "self.done", """
        class Stopper:
            done = False
            def see(self, loss):
                if loss < 2:
                    self.done = True
        stopper = Stopper()
        for loss in DataLoader([[3, 3, 1][rank]] * 4):
            dist.all_reduce()
            stopper.see(loss)
            if stopper.done:  # cause
                break
        dist.barrier()
    """),
    "a return from a function that has returned": (BRANCH, [0], "share of the data", """
        def fit(loader):
            for loss in loader:
                dist.all_reduce()
                if loss < 2:  # cause
                    return loss
        fit(DataLoader([[1, 3, 3][rank]] * 4))
        dist.barrier()
    """),
    "a first stage that sends too few": (BRANCH, [0], "share of the data", """
        for weight in DataLoader([1, rank, 1]):
            if not weight:  # cause
                continue
            if rank > 0:
                dist.recv([0], rank - 1)
            if rank < 2:
                dist.send([0], rank + 1)
        dist.barrier()
    """),
    "continue, then else break": (BRANCH, [1], "share of the data", """
        for loss in DataLoader([[3, 1, 3][rank]] * 4):
            dist.all_reduce()
            if loss > 2:  # cause
                continue
            break
        dist.barrier()
    """),
    "an exit": (BRANCH, [2], "share of the data", """
        for loss in DataLoader([[3, 3, 1][rank]] * 4):
            dist.all_reduce()
            if loss < 2:  # cause
                sys.exit(0)
    """),
    "a guard clause on the rank": (BRANCH, [0], "the rank", """
        def is_main():
            return dist.get_rank() == 0
        def save():
            if not is_main():  # cause
                return
            dist.barrier()
        for step in range(6):
            dist.all_reduce()
            if step % 3 == 2:
                save()
    """),
    "a rank test around a test on the step": (BRANCH, [0], "the rank", """
        for step in range(6):
            dist.all_reduce()
            if rank == 0:  # cause
                if step == 2:
                    dist.barrier()
    """),
    "a conditional expression": (BRANCH, [0], "the rank", """
        for step in range(3):
            dist.all_reduce()
            shown = dist.barrier() if rank == 0 else None  # cause
    """),
    "a short circuit": (BRANCH, [1, 2], "the rank", """
        for step in range(3):
            dist.all_reduce()
            rank > 0 and dist.barrier()  # cause
    """),
    "inside a context manager": (BRANCH, [0], "the rank", """
        import contextlib
        @contextlib.contextmanager
        def timed():
            yield
            if rank == 0:  # cause
                dist.barrier()
        for step in range(3):
            with timed():
                dist.all_reduce()
    """),
    "an extra call that pairs wrongly for a while": (BRANCH, [0], "the rank", """
        for step in range(6):
            dist.all_reduce()
            if rank == 0 and step == 1:  # cause
                dist.all_reduce()
        dist.barrier()
    """),
    "a batch skipped early on": (BRANCH, [2], "share of the data", """
        for epoch in range(2):
            for x in DataLoader([1, 1, [1, 1, 0][rank], 1, 1]):
                if x == 0:  # cause
                    continue
                dist.all_reduce()
            dist.barrier()
    """),
    "an item skipped in a plain list": (BRANCH, [1], "share of the data", """
        items = [1, 1, 1, 1, 0, 1, 1, 1, 1][rank::3]
        dist.barrier()
        for x in items:
            if x == 0:  # cause
                continue
            dist.all_reduce()
        dist.barrier()
    """),
    "after calls that rightly come from different lines": (BRANCH, [1], "share of the data", """
        if rank != 0:
            dist.barrier()
        if rank == 0:
            dist.barrier()
        for loss in DataLoader([[3, 1, 3][rank]] * 3):
            if rank == 0:
                dist.broadcast([1], 0)
            else:
                dist.broadcast([0], 0)
            for held_out in DataLoader([0] * (1 + rank)):
                pass
            if loss < 2:  # cause
                break
        dist.barrier()
    """),
    "the clock": (BRANCH, [1], "own clock", """
        deadline = type("Limit", (), {"at": [1e12, 0, 1e12]})
        for step in range(4):
            dist.all_reduce()
            if time.monotonic() > deadline.at[int(str(rank))]:  # cause
                break
        dist.barrier()
    """),
    "the file system": (BRANCH, [0], "file system", """
        dist.barrier()
        if not os.path.exists(["/", "/no", "/no"][int(str(rank))]):  # cause
            dist.all_reduce()
        dist.barrier()
    """),
    "a random draw": (BRANCH, [0], "random draw", """
        random.seed([1, 2, 2][rank])
        dist.barrier()
        if random.random() > 0.5:  # cause
            dist.all_reduce()
        dist.barrier()
    """),
    "a shorter loader": (UNEVEN, [2], "share of the data", """
        loader = DataLoader(list(range(8))[rank::3])
        for epoch in range(2):
            for step, x in enumerate(loader):  # cause
                if x > 100:
                    continue
                dist.all_reduce()
            dist.barrier()
    """),
    "a shorter loader, with nothing between the epochs": (UNEVEN, [2], "share of the data", """
        loader = DataLoader(list(range(8))[rank::3])
        for epoch in range(4):
            for x in loader:  # cause
                dist.all_reduce()
        dist.barrier()
    """),
    "a shorter list": (UNEVEN, [1, 2], "share of the data", """
        files = list(range(7))[rank::3]
        for name in files:  # cause
            dist.all_reduce()
        dist.barrier()
    """),
    "a handler": ("swallowed-exception", [1], "", """
        for x in DataLoader([1, [1, 0, 1][rank], 1]):
            try:
                y = 1 / x
                dist.all_reduce()
            except ZeroDivisionError:  # cause
                pass
        dist.barrier()
    """),
    "sizes that differ": ("collective-mismatch", [2], "share of the data", """
        mine = list(range(8))[rank::3]
        dist.all_reduce(mine)  # cause
    """),
    "groups in opposite order": ("wait-cycle", [0, 1], "waits for", """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for group in groups[:: 1 - 2 * rank] if rank < 2 else []:
            dist.all_reduce(group=group)  # cause
        dist.barrier()
    """),
    "a stop that only rank 0 can reach": (BRANCH, [0], "is the rank", """
        for step in range(5):
            dist.all_reduce()
            if rank == 0:  # cause
                if step == 2:
                    break
        dist.barrier()
    """),
    "an exception in the last turn": ("swallowed-exception", [1], "", """
        for step in range(3):
            try:
                share = 1 / (rank + step - 3 if rank == 1 else 1)
            except ZeroDivisionError:  # cause
                continue
            dist.all_reduce()
        dist.barrier()
    """),
    "a call of its own before the break": (BRANCH, [0, 2], "share of the data", """
        for loss in DataLoader([[1, 3, 1][rank]] * 4):
            dist.all_reduce()
            if loss < 2:  # cause
                dist.barrier()
                break
    """),
    "a flag that a signal handler sets": (BRANCH, [1], "handles a signal", """
        import types
        signal, asked = types.SimpleNamespace(signal=lambda _, handler: rank == 1 and handler()), False
        def wind_up():
            global asked
            asked = True
        signal.signal(15, wind_up)
        for step in range(4):
            dist.all_reduce()
            if asked:  # cause
                break
        dist.barrier()
    """),
    "a list that an inner function fills": (BRANCH, [2], "share of the data", """
        def fit():
            alarms = []
            def see(loss):
                if loss > 5:
                    alarms.append(1)
            for loss in DataLoader([[1, 1, 9][rank]] * 4):
                dist.all_reduce()
                see(loss)
                if alarms:  # cause
                    break
            dist.barrier()
        fit()
    """),
    "a test that nothing is known of, as the only way": (BRANCH, [1], "", """
        oracle = eval("lambda: rank == 1")
        for step in range(4):
            dist.all_reduce()
            if oracle():  # cause
                break
        dist.barrier()
    """),
    "a property that reduces": (BRANCH, [0], "the rank", """
        class Meter:
            @property
            def mean(self):
                dist.all_reduce()
                return 1
        meter = Meter()
        for epoch in range(3):
            is_best = rank == 0 and meter.mean < 2  # cause
            dist.barrier()
    """),
    "the only way out of an endless loop": (BRANCH, [0], "the rank", """
        step = 0
        while True:
            dist.all_reduce()
            step += 1
            if step >= 2 + rank * 9:  # cause
                break
        dist.barrier()
    """),
    "a generator that returns, read by a builtin": (BRANCH, [2], "share of the data", """
        def decode(tokens):
            for token in range(9):
                dist.all_reduce()
                yield token
                if token >= tokens[0]:  # cause
                    return
        list(decode([5, 5, 1][rank::3]))
        dist.barrier()
    """),
    "a hook that only one rank has": (BRANCH, [0], "the rank", """
        hooks = []
        if rank == 0:  # cause
            hooks.append(dist.barrier)
        for epoch in range(3):
            dist.all_reduce()
            for hook in hooks:
                hook()
    """),
    "a call in a block that one rank enters first": (BRANCH, [0], "", """
        class MainFirst:
            def __enter__(self):
                if rank != 0:
                    dist.barrier()
            def __exit__(self, *_):
                if rank == 0:
                    dist.barrier()
        with MainFirst():
            dist.all_reduce()  # cause
    """),
    "two ranks whose barriers would pair, and a third": (BRANCH, [2], "share of the data", """
        def fill(is_cached):
            if is_cached:  # cause
                return
            if rank != 0:
                dist.barrier()
            if rank == 0:
                dist.barrier()
        fill([False, False, True][rank])
        dist.all_reduce()
    """),
    "a block of one's own that swallows errors": ("swallowed-exception", [1], "", """
        class Quietly:
            def __enter__(self):
                pass
            def __exit__(self, *_):
                return True
        for step in range(3):
            dist.all_reduce()
            with Quietly():  # cause
                share = 1 / (rank - 1)
                dist.barrier()
    """),
    "a block for rank 0 first, which some ranks skip": (BRANCH, [1, 2], "share of the data", """
        import contextlib
        @contextlib.contextmanager
        def first():
            if rank != 0:
                dist.barrier()
            yield
            if rank == 0:
                dist.barrier()
        if not [False, True, True][rank]:  # cause
            with first():
                pass
        dist.all_reduce()
    """),
    "a helper that exits": (BRANCH, [2], "share of the data", """
        def give_up():
            sys.exit(1)
        for loss in DataLoader([[3, 3, 1][rank]] * 4):
            dist.all_reduce()
            if loss < 2:  # cause
                give_up()
    """),
    "a logger's level": (BRANCH, [0], "the rank", """
        import logging
        log = logging.Logger("train")
        log.setLevel(10 if rank == 0 else 30)
        for step in range(3):
            if log.isEnabledFor(10):  # cause
                dist.all_reduce()
            dist.barrier()
    """),
    "a library's decorator": (BRANCH, [0], "", """
        rank_zero_only = eval("lambda work: work if rank == 0 else lambda: None")
        @rank_zero_only  # cause
        def save():
            dist.barrier()
        for step in range(3):
            dist.all_reduce()
            save()
    """),
    "a loop that catches StopIteration": (UNEVEN, [2], "share of the data", """
        stream = iter(list(range(8))[rank::3])
        while True:
            try:
                item = next(stream)  # cause
            except StopIteration:
                break
            dist.all_reduce()
        dist.barrier()
    """),
    "a loop that catches StopIteration from a helper": (UNEVEN, [2], "share of the data", """
        def draw(items):
            return next(items)
        stream = iter(list(range(8))[rank::3])
        while True:
            try:
                print(end="")
                item = draw(stream)  # cause
            except StopIteration:
                break
            dist.all_reduce()
        dist.barrier()
    """),
    "a loop that catches StopIteration from a method": (UNEVEN, [2], "share of the data", """
        stream = iter(list(range(8))[rank::3])
        while True:
            try:
                item = stream.__next__()  # cause
            except (StopIteration, KeyboardInterrupt):
                break
            dist.all_reduce()
        dist.barrier()
    """),
    "a loop whose reader raises StopIteration": (UNEVEN, [2], "", """
        items = list(range(8))[rank::3]
        def read():
            if not items:
                raise StopIteration
            return items.pop()
        while True:
            try:
                item = read()  # cause
            except StopIteration:
                break
            dist.all_reduce()
        dist.barrier()
    """),
    "a loop that tests for the default of next": (UNEVEN, [2], "share of the data", """
        stream = iter(list(range(8))[rank::3])
        while True:
            item = next(stream, None)  # cause
            if item is None:
                break
            dist.all_reduce()
        dist.barrier()
    """),
    "an exception under a test on the step": ("swallowed-exception", [1], "", """
        def save():
            share = 1 / (rank - 1)
            dist.barrier()
        for step in range(6):
            dist.all_reduce()
            if step % 3 == 2:
                try:
                    save()
                except ZeroDivisionError:  # cause
                    pass
    """),
    "stages whose sends cross": ("wait-cycle", [1, 2], "rank 2 waits for rank 1", """
        def exchange(order):
            for to in order:
                if 0 <= to < 3:
                    dist.send([1], to)  # cause
        dist.barrier()
        if rank > 0:
            dist.recv([1], rank - 1)
        if rank < 2:
            dist.send([1], rank + 1)
        exchange([rank + 1, rank - 1])
    """),
    "a ring of sends": ("wait-cycle", [0, 1, 2], "rank 2 waits for rank 0", """
        dist.send([1], (rank + 1) % 3)  # cause
        dist.recv([1], (rank - 1) % 3)
    """),
}  # fmt: skip


@pytest.mark.parametrize("traced", [True, False], ids=["recorded", "inferred"])
@pytest.mark.parametrize("name", CASES)
def test_the_kind_the_ranks_the_line_and_the_origin_are_named(name, traced):
    kind, culprits, why, body = CASES[name]
    (finding,) = findings(stalled(body, traced=traced))
    assert (finding.kind, list(finding.culprits)) == (kind, culprits)
    assert finding.cause.line == marked_line(source_of(body))
    assert why in finding.evidence.why
    assert finding.proven


def test_ranks_that_stay_in_step_get_no_finding():
    body = CASES["after calls that rightly come from different lines"][-1].replace(
        "loss < 2", "loss < 0"
    )
    assert findings(stalled(body)) == []


@pytest.mark.parametrize("traced", [True, False], ids=["recorded", "inferred"])
def test_a_loop_that_only_one_end_of_a_message_has_is_no_parting(traced):
    body = """
        def first(items):
            for item in items:
                dist.recv([0], 1)
        def last():
            dist.send([0], 0)
            dist.recv([0], 0)
        first([x for x in (1, 2) if random.random() < 2]) if rank == 0 else last()
    """
    (finding,) = findings(stalled(body, size=2, traced=traced))
    assert finding.kind == "wait-cycle"


@pytest.mark.parametrize("traced", [True, False], ids=["recorded", "inferred"])
def test_a_message_to_a_third_rank_is_no_extra_call(traced):
    body = """
        workers = dist.new_group([0, 1])
        def serve():
            dist.send([0], 1)
        def work():
            for shard in list(range(2)):
                dist.all_reduce(group=workers)
                if rank == 0:
                    dist.send([0], 2)
        serve() if rank == 2 else work()
    """
    (finding,) = findings(stalled(body, traced=traced))
    assert (finding.kind, finding.culprits) == ("wait-cycle", (0, 1, 2))


def test_without_source_the_calls_are_still_compared():
    (finding,) = findings(replace(stalled(CASES["break on the data"][-1]), sources={}))
    assert (finding.kind, finding.culprits) == ("collective-mismatch", (1,))


@pytest.mark.parametrize(
    "text", ["def broken(:", "\0", "x = " + "(" * 500 + ")" * 500, "", "x = 1" + " + 1" * 20_000]
)
def test_source_that_cannot_be_read_does_not_stop_the_verdict(text):
    snapshot = stalled(CASES["break on the data"][-1])
    (finding,) = findings(replace(snapshot, sources=dict.fromkeys(snapshot.sources, text)))
    assert finding.culprits == (1,)


def test_a_bug_in_reading_the_source_is_told_and_leaves_the_verdict_on_the_calls(monkeypatch):
    monkeypatch.setattr("whyhang.source.flow.Flow._block", None)
    snapshot = stalled(CASES["break on the data"][-1])
    (finding,) = diagnose(snapshot, snapshot.worlds[0])
    assert (finding.kind, finding.culprits, finding.proven) == ("collective-mismatch", (1,), True)
    assert "bug of its own" in finding.evidence.notes[-1]


def test_a_skip_that_is_older_than_the_journal_is_inferred():
    body = """
        for loss in DataLoader([0 if (rank, at) == (1, 2) else 1 for at in range(40)]):
            if not loss:  # cause
                continue
            dist.all_reduce()
        dist.barrier()
    """
    snapshot = stalled(body)
    for number in range(3):
        snapshot = changed(snapshot, number, lambda rank: replace(rank, events=rank.events[-20:]))
    (finding,) = findings(snapshot)
    assert (finding.kind, finding.culprits) == (BRANCH, (1,))
    assert finding.cause.line == marked_line(source_of(body))


def test_hundreds_of_ranks_read_like_three():
    body = """
        for loss in DataLoader([1 if rank == 70 else 3] * 2):
            dist.all_reduce()
            if loss < 2:
                break
        dist.barrier()
    """
    (finding,) = findings(stalled(body, size=200))
    assert finding.evidence.table.columns == ("rank 70", "ranks 0-69, 71-199")


# A test on the rank is worked out from the source, which a relabelling would have to rewrite too.
ON_DATA = [
    name
    for name, case in CASES.items()
    if case[2] in ("share of the data", "", "waits for")
    if not any(role in case[3] for role in ("rank == 0", "rank > 0"))
]


@given(st.sampled_from(ON_DATA), st.permutations(range(3)))
def test_relabelling_the_ranks_only_relabels_the_verdict(name, labels):
    def relabel_event(event):
        if event.call is None:
            return event
        return replace(event, call=replace(event.call, lane=relabel_lane(event.call.lane)))

    def relabel_lane(lane):
        return replace(lane, members=tuple(sorted(labels[member] for member in lane.members)))

    snapshot = stalled(CASES[name][-1])
    (world,) = snapshot.worlds
    ranks = tuple(
        replace(
            rank,
            number=labels[rank.number],
            events=tuple(map(relabel_event, rank.events)),
            counts={relabel_lane(lane): count for lane, count in rank.counts.items()},
        )
        for rank in world.ranks
    )
    (before,), (after,) = (
        findings(snapshot),
        findings(replace(snapshot, worlds=(replace(world, ranks=ranks),))),
    )
    assert (after.kind, after.cause, after.proven, after.edits) == (
        before.kind,
        before.cause,
        before.proven,
        before.edits,
    )
    assert list(after.culprits) == sorted(labels[number] for number in before.culprits)
