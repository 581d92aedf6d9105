"""One file for each cause: what it is, and how it is recognised."""
