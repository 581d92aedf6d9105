"""When the watcher waits, tells and ends, on a clock of our own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from whyhang.diagnose.stall import Stall
from whyhang.evidence.nodes.board import Depth
from whyhang.watcher.decision import Action, Observation, Phase, State, decide


class Watch:
    """Gathers whenever it is asked to, and finds the same again."""

    def __init__(self, timeout=None):
        self.state, self.timeout, self.now, self.gathered = State(), timeout, 0.0, []

    def sees(self, silent_for, took=0.0, is_paused=False, sees_everything=True, **stall):
        depth, self.now = Depth.STACKS, self.now + 1
        while True:
            whole = sees_everything or depth is Depth.STACKS
            seen = Observation(Stall(silent_for, **stall), self.now - took, depth, is_paused, whole)
            decision = decide(self.state, seen, self.now, self.timeout)
            self.state, self.reason = decision.state, decision.reason
            if decision.action is not Action.GATHER:
                return decision.action
            self.gathered.append(depth := decision.depth)


def test_a_proof_ends_the_job_once_and_only_after_a_full_look():
    watch = Watch()
    assert [watch.sees(2, deadlocked_for=2) for _ in range(2)] == [Action.END, Action.WAIT]
    assert watch.gathered == [Depth.IN_FULL]


@pytest.mark.parametrize("doubt", [{"took": 3}, {"is_paused": True}])
def test_answers_that_came_far_apart_or_from_a_debugger_prove_nothing(doubt):
    assert Watch().sees(2, deadlocked_for=2, **doubt) is Action.WAIT


@pytest.mark.parametrize(
    ("stall", "due"),
    [({}, 60), ({"agreed_for": 45}, 45), ({"stuck_for": 9}, 10), ({"cannot_pair": True}, 3)],
)
def test_a_silence_is_told_once_when_it_is_due(stall, due):
    watch = Watch()
    actions = [watch.sees(seconds, **stall) for seconds in (due - 1, due, due + 1)]
    assert actions == [Action.WAIT, Action.TELL, Action.WAIT]


def test_a_wait_that_once_ended_by_itself_is_told_again_only_when_far_longer():
    watch = Watch()
    spells = [
        (60, "save"),
        (80, "save"),
        (0, None),
        (200, "save"),
        (240, "save"),
        (0, None),
        (60, "load"),
    ]
    actions = [watch.sees(seconds, place=place).name for seconds, place in spells]
    assert actions == ["TELL", "WAIT", "WITHDRAW", "WAIT", "TELL", "WITHDRAW", "TELL"]


def test_the_timeout_waits_while_some_progress_cannot_be_seen():
    watch = Watch(timeout=5)
    assert [watch.sees(s, sees_everything=False) for s in (5, 6, 7)] == [Action.WAIT] * 3
    assert len(watch.gathered) == 1
    watch.now += 60
    assert watch.sees(8) is Action.END


def test_a_single_dead_link_is_tested_from_both_ends_before_the_verdict():
    watch = Watch(timeout=5)
    assert watch.sees(5, has_one_dead_link=True) is Action.END
    assert watch.gathered == [Depth.WITH_REACH]


@given(st.lists(st.tuples(st.floats(0, 1e6), st.booleans(), st.sampled_from("ab"))))
def test_without_proof_or_a_timeout_nothing_is_ever_ended(spells):
    watch = Watch()
    for seconds, is_paused, place in spells:
        assert watch.sees(seconds, is_paused=is_paused, place=place) is not Action.END


def test_a_job_that_was_told_to_stop_is_still_ended_on_proof_and_acquitted_if_it_goes_on():
    watch = Watch()
    watch.state = interrupted = State(Phase.INTERRUPTED)
    assert [watch.sees(seconds) for seconds in (100, 0)] == [Action.WAIT] * 2
    assert watch.sees(2, deadlocked_for=2) is Action.END
    watch.state, watch.now = interrupted, 100.0
    assert watch.sees(0) is Action.WITHDRAW
