"""Every function of torch's and Python's that the probe hooks, by when it is hooked."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .hooks import Hook

if TYPE_CHECKING:
    from .start import Probe

_C10D = "torch.distributed.distributed_c10d:"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel."
_REDUCER = "torch.distributed:Reducer."


def of_groups(probe: Probe) -> list[Hook]:
    """As soon as torch.distributed has defined them, before other modules copy the names."""
    calls, groups = probe.guards["collectives"], probe.groups
    return [
        Hook(_C10D + "init_process_group", calls, groups.init_begins, groups.ends, groups.fails),
        Hook(
            _C10D + "_new_process_group_helper",
            calls,
            groups.group_begins,
            groups.ends,
            groups.fails,
        ),
        Hook(
            _C10D + "destroy_process_group", calls, groups.destroy_begins, groups.ends, groups.fails
        ),
        Hook(_C10D + "_set_pg_timeout", calls, groups.timeout_changes, is_optional=True),
    ]


def of_process(probe: Probe) -> list[Hook]:
    """In every process that imports torch."""
    batches, steps, errors = (probe.guards[n] for n in ("batches", "optimizer steps", "exceptions"))
    progress, failures = probe.progress, probe.failures
    return [
        Hook(
            "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
            batches,
            progress.batch_begins,
            progress.batch_ends,
            progress.batch_fails,
        ),
        Hook("torch.cuda:CUDAGraph.replay", steps, progress.replays),
        Hook("sys:excepthook", errors, failures.ends_process),
        Hook("threading:excepthook", errors, failures.ends_thread),
        # A future keeps its exception to itself until somebody asks for the result.
        Hook("concurrent.futures:Future.set_exception", errors, failures.ends_task),
        # A child of multiprocessing reaches neither sys.excepthook nor, if forked, atexit.
        Hook(
            "multiprocessing.process:BaseProcess.run",
            errors,
            end=failures.child_returns,
            fail=failures.child_fails,
        ),
    ]


def of_rank(probe: Probe) -> list[Hook]:
    """At the first init_process_group."""
    calls, ddp, passes = (probe.guards[name] for name in ("collectives", "DDP", "backward"))
    collectives, models, backwards = probe.collectives, probe.models, probe.backwards
    return [
        Hook(
            "torch.distributed:Work.wait",
            calls,
            collectives.wait_begins,
            collectives.wait_ends,
            collectives.wait_fails,
        ),
        Hook("torch.distributed:ProcessGroup._end_coalescing", calls, end=collectives.batch_ends),
        # Below Tensor.backward and autograd.backward, which torch.compile knows by identity.
        Hook(
            "torch.autograd:_engine_run_backward",
            passes,
            backwards.begins,
            backwards.ends,
            backwards.fails,
        ),
        Hook(_DDP + "__init__", ddp, models.wraps, fail=models.fails),
        Hook(_DDP + "_ddp_init_helper", ddp, end=models.made, fail=models.fails),
        Hook(_DDP + "_run_ddp_forward", ddp, fail=models.fails),
        Hook(_REDUCER + "_rebuild_buckets", ddp, models.forward_begins, fail=models.fails),
        Hook(
            _REDUCER + "prepare_for_forward",
            ddp,
            end=models.synced_forward_begins,
            fail=models.fails,
        ),
        Hook(
            _REDUCER + "prepare_for_backward",
            ddp,
            end=models.synced_forward_ends,
            fail=models.fails,
        ),
    ]
