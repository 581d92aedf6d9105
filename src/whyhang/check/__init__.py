"""Finds hangs in source code. It is handed text, and never imports or runs any."""
