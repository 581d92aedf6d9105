"""The fourth stage: at which line the ranks went different ways, and because of which value."""

from dataclasses import dataclass

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.parting import search
from whyhang.diagnose.parting.fork import Deed
from whyhang.diagnose.parting.search import Parting
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.source.project import Project


@dataclass(frozen=True)
class Partings:
    own: Parting | None = None  # in the user's code
    in_library: Parting | None = None  # failing that, in a framework's


def find(
    project: Project,
    with_libraries: Project | None,
    members: Membership,
    pairing: Pairing,
    graph: WaitGraph,
) -> Partings:
    """`with_libraries` has the source of the job's frameworks too, as if it were the user's."""
    own = search.find(project, members, pairing, graph)
    is_stuck = pairing.mismatch or graph.deadlocked or (graph.waits and members.in_trouble)
    if with_libraries is None or not is_stuck or (own and own.fork.deed is not Deed.OTHER_CALL):
        return Partings(own)
    return Partings(own, search.find(with_libraries, members, pairing, graph))
