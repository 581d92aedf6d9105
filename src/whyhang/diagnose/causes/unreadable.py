"""What can be said of a job whose stacks may not be read."""

from whyhang.diagnose.phrases import blocker, describe
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind, Row, Severity, Table
from whyhang.model.process import Activity, Process

_REMEDY = """\
allow whyhang to read the job's processes, as their user or as root, in one of these ways:
    sudo "$(command -v whyhang)" attach PID
    sudo sysctl kernel.yama.ptrace_scope=0            # Yama, as on Ubuntu
    docker exec --privileged CONTAINER whyhang attach # or start it with --cap-add SYS_PTRACE
    securityContext: {capabilities: {add: [SYS_PTRACE]}}  # Kubernetes
Or put `whyhang run --` before the job's command, which needs no such right"""


def finding(processes: dict[int, Process], seconds: float) -> Finding:
    threads = {number: process.threads[0] for number, process in processes.items()}
    states = {
        number: blocker.doing(processes[number], thread)
        + (", and never woke" if thread.still and thread.activity is not Activity.RUNNING else "")
        for number, thread in threads.items()
    }
    is_hung = all(t.still and t.activity is Activity.LOCK for t in threads.values())
    sides = describe.by_behaviour(states, states.get)
    pids = (words.listed(str(processes[number].pid) for number in side) for side in sides)
    rows = Row("main thread", tuple(states[side[0]] for side in sides)), Row("pid", tuple(pids))
    summary = "the job's stacks cannot be read, for want of the right to ptrace"
    return Finding(
        kind=Kind.INCONCLUSIVE,
        severity=Severity.ERROR if is_hung else Severity.WARNING,
        blame=Blame.UNKNOWN,
        summary=f"no rank has moved for {words.duration(seconds)}, but {summary}"
        if is_hung
        else summary,
        fix=_REMEDY,
        evidence=Evidence(table=Table(tuple(map(words.ranks, sides)), rows)),
    )
