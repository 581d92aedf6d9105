"""Phrases that several formats share."""

from importlib import metadata

from whyhang.model import words
from whyhang.model.finding import Finding, Outcome, Report, Whereabouts

_OUTCOMES = {
    Outcome.RUNNING: "the job was still running",
    Outcome.FINISHED: "the job finished",
    Outcome.FAILED: "the job failed",
    Outcome.ENDED: "the job was ended by whyhang",
}


def whereabouts(finding: Finding) -> str:
    return words.listed(map(_located, finding.whereabouts), 3)


def _located(rank: Whereabouts) -> str:
    process = f"pid {rank.pid} " if rank.pid else ""
    gpu = f", with GPU {rank.gpu}" if rank.gpu else ""
    return f"rank {rank.rank} is {process}on {rank.host}{gpu}"


def origin(report: Report) -> str:
    seen = f"; {words.amount(report.ranks, 'rank')}" if report.ranks else ""
    outcome = f"; {_OUTCOMES[report.outcome]}" if report.outcome else ""
    status = f" with status {report.job_status}" if report.job_status else ""
    return f"whyhang {metadata.version('whyhang')}{seen}{outcome}{status}"
