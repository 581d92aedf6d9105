"""One file for each rule. Its docstring is a section of its cause's page."""
