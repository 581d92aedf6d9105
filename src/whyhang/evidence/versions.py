"""The versions of what whyhang stores. One that cannot be read is named, never skipped."""

from msgspec import Struct


class Versioned(Struct, frozen=True):
    """Any stored record, of which only this is read first. Some of the first release lack it."""

    version: int = 1


class OtherVersion(Exception):
    """Its text completes the sentence "this folder ..."."""

    def __init__(self, what: str, found: int, own: int) -> None:
        cure = "upgrade this one" if found > own else "install the same on all nodes"
        age = "a newer" if found > own else "an older"
        super().__init__(
            f"holds {what} of {age} whyhang, in format {found} where this one has {own}; {cure}"
        )
