"""A whole world at a glance, for the report page. Ranks that are alike are folded together."""

from msgspec import Struct


class Line(Struct, frozen=True, array_like=True):
    """A frame of a stack, or a run of a library's frames."""

    text: str
    is_own: bool  # in the user's code
    code: str = ""


class Made(Struct, frozen=True):
    """A call, and where it was made from."""

    what: str
    site: int  # into the overview's sites
    stack: tuple[Line, ...]


class Cell(Struct, frozen=True, array_like=True):
    call: int  # into the overview's calls
    is_waiting: bool


class Side(Struct, frozen=True):
    ranks: str
    is_culprit: bool
    cells: tuple[Cell | None, ...]


class Grid(Struct, frozen=True):
    group: str
    positions: tuple[int, ...]
    parting: int | None  # the first position at which the ranks' calls do not pair
    sides: tuple[Side, ...]
    left_out: str = ""  # ranks that behave in yet other ways


class Waiter(Struct, frozen=True):
    ranks: str
    is_culprit: bool
    doing: str
    place: str
    awaits: tuple[int, ...]  # into the overview's waiters


class Branch(Struct, frozen=True):
    """The frames that these ranks have in common, before their stacks split."""

    ranks: str
    is_culprit: bool
    lines: tuple[Line, ...]
    branches: tuple["Branch", ...] = ()


class Fact(Struct, frozen=True):
    name: str
    values: tuple[tuple[str, str], ...]  # each with the ranks that have it
    stands_out: bool  # it differs, and should not


class Overview(Struct, frozen=True):
    sites: tuple[str, ...]
    calls: tuple[Made, ...]
    grids: tuple[Grid, ...]
    waiters: tuple[Waiter, ...]
    stacks: tuple[Branch, ...]
    facts: tuple[Fact, ...]
