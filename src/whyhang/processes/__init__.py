"""Starts, finds and ends trees of processes. It signals only descendants of this process."""
