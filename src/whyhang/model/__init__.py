"""The records that pass between packages: evidence in a `Snapshot`, verdicts in a `Finding`."""
