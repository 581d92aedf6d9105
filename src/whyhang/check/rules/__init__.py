"""One file for each rule. Its docstring is its section of docs/check.md."""
