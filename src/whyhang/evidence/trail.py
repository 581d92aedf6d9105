"""Reads a rank's trail, while the rank writes it or after it has gone."""

from array import array
from collections.abc import Callable
from pathlib import Path

from whyhang.model.trail import Site, Step, Trail
from whyhang.probe import trail_layout as form

_OVERWRITTEN = 4096  # entries that a running rank may replace while the file is read


def read(file: Path, name_of: Callable[[int], str]) -> Trail | None:
    """None if there is none, or if it stopped before the rank did."""
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    if len(stored) != form.SIZE:
        return None
    head, version, thread, has_stopped = form.HEADER.unpack_from(stored)
    if version != form.VERSION or has_stopped:
        return None
    counts = array("Q", stored[form.COUNTS_AT : form.SITES_AT])
    rows = form.SITE.iter_unpack(stored[form.SITES_AT : form.ENTRIES_AT])
    sites = {
        number: Site(
            Step(form.KINDS[kind]), name_of(path), line, name_of(name), count, muted, *first
        )
        for number, (count, (kind, muted, line, path, name, *first)) in enumerate(
            zip(counts, rows, strict=True)
        )
        if path and kind < len(form.KINDS)
    }
    end = form.ENTRIES_AT + 4 * ((head + 1) % form.ENTRY_SLOTS)
    in_order = stored[end:] + stored[form.ENTRIES_AT : end]
    return Trail(
        thread, sites, in_order[len(in_order) - 4 * min(head, form.ENTRY_SLOTS - _OVERWRITTEN) :]
    )
