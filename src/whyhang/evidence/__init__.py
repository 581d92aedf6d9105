"""Readers: each turns one source of evidence into part of a `Snapshot`."""
