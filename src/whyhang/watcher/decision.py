"""Whether to wait, tell or end: one pure function, for a job on one node or on many."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from whyhang.diagnose.stall import Stall
from whyhang.evidence.nodes.board import Depth
from whyhang.model import words

# Seconds of silence before a diagnosis without proof is told.
AFTER = 60.0
AFTER_AGREEING = 45.0  # so that a fault of the machine is told within the minute
AFTER_A_CYCLE, AFTER_A_MISMATCH = 10.0, 3.0  # a deadlock whose proof is withheld
_FAR_LONGER = 3
_LOOK_AGAIN = 30.0  # for a process whose progress cannot be seen
_WINDING_UP = 60.0  # progress so soon after a signal is taken for a job's last

DEADLOCKED = "the ranks are deadlocked"


class Phase(Enum):
    WATCHING = auto()
    TOLD = auto()  # a diagnosis without proof stands, and is withdrawn if the job moves on
    INTERRUPTED = auto()  # likewise, but it was given since the job was told to stop
    ENDED = auto()


class Action(Enum):
    WAIT = auto()
    GATHER = auto()
    TELL = auto()
    WITHDRAW = auto()
    END = auto()


@dataclass(frozen=True)
class State:
    phase: Phase = Phase.WATCHING
    place: Hashable = None  # of the silence that was told
    lasted: float = 0.0
    longest: Mapping[Hashable, float] = field(default_factory=dict)  # that ended by itself
    blind_until: float = 0.0
    interrupted_at: float = 0.0


@dataclass(frozen=True)
class Observation:
    stall: Stall
    began: float  # when the first of the ranks was asked
    depth: Depth = Depth.STACKS
    is_paused: bool = False  # in a debugger, or suspended
    sees_everything: bool = True  # known only in full


@dataclass(frozen=True)
class Decision:
    state: State
    action: Action = Action.WAIT
    depth: Depth = Depth.STACKS  # to gather
    reason: str = ""  # for ending the job, or for leaving it running


def decide(state: State, seen: Observation, now: float, timeout: float | None) -> Decision:
    silence = seen.stall.silent_for
    if state.phase is Phase.ENDED:
        return Decision(state)
    if state.phase is Phase.TOLD:
        if silence < state.lasted:
            return _withdraw(state)
        state = replace(state, lasted=silence)
    if (
        state.phase is Phase.INTERRUPTED
        and not silence
        and now - state.interrupted_at > _WINDING_UP
    ):
        return _withdraw(state)
    if not seen.sees_everything:
        state = replace(state, blind_until=now + _LOOK_AGAIN)
    if seen.is_paused:
        return Decision(state)

    # Ranks that were quiet for longer than their answers took all stood so at one moment.
    if (seen.stall.deadlocked_for or 0.0) > now - seen.began:
        return _act(state, seen, Depth.IN_FULL, Action.END, DEADLOCKED)
    depth = Depth.WITH_REACH if seen.stall.has_one_dead_link else Depth.IN_FULL
    if timeout is not None and silence >= timeout and now >= state.blind_until:
        return _act(state, seen, depth, Action.END, f"no progress for {words.duration(silence)}")
    is_proof_near = seen.stall.deadlocked_for is not None
    if (
        state.phase is Phase.WATCHING
        and not is_proof_near
        and silence >= _patience(state, seen.stall)
    ):
        return _act(state, seen, depth, Action.TELL, _left_running(seen, timeout))
    return Decision(state)


def _act(state: State, seen: Observation, depth: Depth, action: Action, reason: str) -> Decision:
    """Reading more takes a moment, so the decision is made again after it."""
    if seen.depth < depth:
        return Decision(state, Action.GATHER, depth)
    phase = Phase.ENDED if action is Action.END else Phase.TOLD
    state = replace(state, phase=phase, place=seen.stall.place, lasted=seen.stall.silent_for)
    return Decision(state, action, reason=reason)


def _withdraw(state: State) -> Decision:
    longest = {**state.longest, state.place: max(state.lasted, state.longest.get(state.place, 0))}
    reason = f"the job has moved on after {words.duration(state.lasted)}"
    return Decision(State(longest=longest), Action.WITHDRAW, reason=reason)


def _patience(state: State, stall: Stall) -> float:
    """A wait that has once ended by itself is told again only when it lasts far longer."""
    usual = AFTER
    if stall.cannot_pair:
        usual = AFTER_A_MISMATCH
    elif stall.stuck_for is not None:
        usual = AFTER_A_CYCLE
    elif (stall.agreed_for or 0.0) >= AFTER_AGREEING:
        usual = AFTER_AGREEING
    return max(min(usual, AFTER), _FAR_LONGER * state.longest.get(stall.place, 0.0))


def _left_running(seen: Observation, timeout: float | None) -> str:
    if timeout is None:
        return (
            "the job is left running; `--timeout S` would end it after S seconds without progress"
        )
    if not seen.sees_everything:
        return "the job is left running despite --timeout, since its progress cannot be seen"
    return "the job is left running until --timeout"
