"""What the user has asked of a watch."""

from dataclasses import dataclass

DEADLOCKED = "the ranks are deadlocked"


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    keep: bool = False
    notebook: bool = False
    on_hang: str | None = None

    def left_running(self, *, sees_everything: bool) -> str:
        if self.timeout is None:
            return "the job is left running; Ctrl-C ends it, and so would --timeout"
        if not sees_everything:
            return "the job is left running despite --timeout, since its progress cannot be seen"
        return "the job is left running until --timeout"
