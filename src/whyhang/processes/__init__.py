"""Starts, finds and ends trees of processes. It signals only those of the job at hand."""
