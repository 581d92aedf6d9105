"""Runs the stages in order: all of them for a verdict, the first three for a stall."""

from msgspec.structs import replace

from whyhang.diagnose import causes, membership, pairing, parting, waiting
from whyhang.diagnose.case import Case
from whyhang.model.finding import Finding
from whyhang.model.snapshot import Snapshot, World
from whyhang.source.project import Project


def diagnose(snapshot: Snapshot, world: World) -> list[Finding]:
    """At most one error, the root cause; then any warnings."""
    try:
        return _findings(snapshot, world)
    except Exception as error:  # source can be written in any way, and the calls still tell much
        note = f"whyhang could not use the source, after a bug of its own ({error!r})"
        return [each.with_note(note) for each in _findings(replace(snapshot, sources={}), world)]


def of_the_calls(snapshot: Snapshot, world: World) -> Case:
    """Without the stage that searches the source."""
    project = _project(snapshot, with_libraries=False)
    members = membership.find(snapshot, world, project)
    paired = pairing.find(members, project)
    return Case(snapshot, project, members, paired, waiting.find(snapshot, members, paired))


def _findings(snapshot: Snapshot, world: World) -> list[Finding]:
    case = of_the_calls(snapshot, world)
    deep = _project(snapshot, with_libraries=True) if snapshot.libraries else None
    results = case.members, case.pairing, case.graph
    parted = parting.find(case.project, deep, *results)
    return causes.find(Case(snapshot, case.project, *results, parted.own, parted.in_library, deep))


def _project(snapshot: Snapshot, *, with_libraries: bool) -> Project:
    skipped = () if with_libraries else snapshot.libraries
    sources = {file: text for file, text in snapshot.sources.items() if file not in skipped}
    return Project(sources, snapshot.modules, tuple(snapshot.cells))
