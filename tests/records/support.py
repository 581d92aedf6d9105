"""Writes logs and dumps as torch does, and has them explained."""

import json
import pickle

from whyhang.evidence.records import files
from whyhang.watcher import explaining


def explained(*paths):
    found = [each for path in paths for each in files.under(str(path))]
    return explaining.explain(found, lambda count: None)


def verdict(*paths):
    finding = explained(*paths).report.findings[0]
    return finding.kind.value, list(finding.culprits)


def _head(rank):
    return f"[rank{rank}]:[E412 09:30:0{rank % 10}.5 ProcessGroupNCCL.cpp:683]"


def _label(rank, group, place):
    name = "0(default_pg)" if group == 0 else group
    return f"[PG ID {min(group, 1)} PG GUID {name} Rank {rank if place is None else place}]"


def timeout(rank, number=40, op="ALLREDUCE", sizes=(8, 8), group=0, place=None):
    return (
        f"{_head(rank)} [Rank {rank if place is None else place}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, NumelIn={sizes[0]}, "
        f"NumelOut={sizes[1]}, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
        f"{_head(rank)} {_label(rank, group, place)}  failure detected by watchdog at work "
        f"sequence id: {number} PG status: last enqueued work: {number}, last completed work: "
        f"{number - 1 or -1}\n"
    )


def signalled(rank, enqueued, completed):
    return (
        f"{_head(rank)} {_label(rank, 0, None)} Received a dump signal due to a collective timeout "
        f"from  rank 1 and we will try our best to dump the debug info. Last enqueued NCCL work: "
        f"{enqueued}, last completed NCCL work: {completed}.This is most likely caused by ...\n"
    )


def traceback(rank, error, *frames):
    lines = ["Traceback (most recent call last):"]
    for file, line, function in frames:
        lines += [f'  File "{file}", line {line}, in {function}', "    work()"]
    return "".join(f"[rank{rank}]: {line}\n" for line in [*lines, error])


def root_cause(rank, status):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  host      : node\n"
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {status} (pid: 77)\n"
    )


def entry(number, op="all_reduce", size=8, done=True, group="0", line=10, backend="nccl"):
    return {
        "pg_id": int(group != "0"), "process_group": (group, ""), "collective_seq_id": number,
        "p2p_seq_id": number, "is_p2p": op[:4] in ("send", "recv"),
        "profiling_name": f"{backend}:{op}", "input_sizes": [[size]], "input_dtypes": ["Float"],
        "state": "completed" if done and backend == "nccl" else "scheduled", "retired": done,
        "frames": [{"name": "step", "filename": "/job/train.py", "line": line}],
    }  # fmt: skip


def dump(entries, size=4, groups=None):
    members = {"0": list(range(size))} | (groups or {})
    return {
        "version": "2.10",
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in members.items()},
        "entries": [each | {"record_id": at} for at, each in enumerate(entries)],
    }


def write_dumps(folder, dumps, name="trace_{}", as_json=False):
    for rank, each in dumps.items():
        path = folder / name.format(rank)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(json.dumps(each).encode() if as_json else pickle.dumps(each, protocol=2))
    return folder
