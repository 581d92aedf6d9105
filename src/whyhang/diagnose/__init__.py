"""Pure functions from a `Snapshot` to findings."""
