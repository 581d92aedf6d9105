"""Tells you why a PyTorch distributed job hangs. The interface is the `whyhang` command."""
