"""Pieces for a training loop that keep the ranks in step. See docs/sync.md."""

from whyhang.sync._checkpoint import load, save
from whyhang.sync._group import rank
from whyhang.sync._launch import launch
from whyhang.sync._mean import Mean
from whyhang.sync._shard import shard
from whyhang.sync._steps import steps
from whyhang.sync._values import any, gather, on_main

__all__ = ["Mean", "any", "gather", "launch", "load", "on_main", "rank", "save", "shard", "steps"]
