"""Phrases that several formats share."""

from whyhang.model import words
from whyhang.model.finding import Finding, Whereabouts


def whereabouts(finding: Finding) -> str:
    return words.listed(map(_located, finding.whereabouts), 3)


def _located(rank: Whereabouts) -> str:
    process = f"pid {rank.pid} " if rank.pid else ""
    gpu = f", with GPU {rank.gpu}" if rank.gpu else ""
    return f"rank {rank.rank} is {process}on {rank.host}{gpu}"
