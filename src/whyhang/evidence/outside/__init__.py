"""A running job that has no probe, as it can be seen from another process."""
