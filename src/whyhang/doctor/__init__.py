"""Reads the machine, and runs trial collectives to find the setting under which they work."""
