"""Names of collectives, as logs, dumps and stacks spell them."""

import re

from whyhang.model.code import Frame, Stack, below_user, passes_through

UNKNOWN = "a collective"
INIT, DESTROY = "init_process_group", "destroy_process_group"
_C10D = "torch/distributed/distributed_c10d.py"
_DDP = "torch/nn/parallel/distributed.py"
# By part of a name, without its underscores. The first that fits wins.
_OPS = {
    "initprocessgroup": INIT, "destroyprocessgroup": DESTROY, "newgroup": "new_group",
    "newprocessgroup": "new_group", "barrier": "barrier", "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter", "allgather": "all_gather", "alltoall": "all_to_all",
    "broadcast": "broadcast", "gather": "gather", "scatter": "scatter", "reduce": "reduce",
    "batchisend": UNKNOWN, "send": "send", "recv": "recv",
}  # fmt: skip
# Innermost frames that call straight into C++ and wait there.
_WAITS = (
    ("torch/distributed/utils.py", "_verify_param_shape_across_processes", "all_gather"),
    ("torch/distributed/utils.py", "_sync_params_and_buffers", "broadcast"),
    (_DDP, "_distributed_broadcast_coalesced", "broadcast"),
    (_DDP, "_pre_forward", "broadcast"),
    (_DDP, "main_hook", "all_reduce"),
    (_DDP, "_match_all_reduce_for_bwd_pass", "all_reduce"),
    ("torch/autograd/graph.py", "_engine_run_backward", "all_reduce"),
    ("torch/autograd/__init__.py", "backward", "all_reduce"),
    ("torch/cuda/", "synchronize", UNKNOWN),
)
_UNNAMED_WAITS = ("torch/distributed/fsdp/", "torch/distributed/_functional_collectives.py")


def op_named(name: str) -> str:
    """`all_gather` for `_ALLGATHER_BASE`, `nccl:all_gather` or `all_gather_object`."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((op for part, op in _OPS.items() if part in letters), UNKNOWN)


def awaited_in(stack: Stack) -> str | None:
    """The collective that a thread with this stack waits in, if any."""
    inner = below_user(stack)
    ops = [op_named(frame.function) for frame in inner if frame.is_in(_C10D)]
    named = [op for op in ops if op != UNKNOWN]
    if named:
        return named[0] if named[0] in (INIT, DESTROY, "new_group") else named[-1]
    if ops or any(passes_through(inner, library) for library in _UNNAMED_WAITS):
        return UNKNOWN
    return next((op for *place, op in _WAITS if passes_through(inner[-1:], *place)), None)


def is_in_backward(stack: Stack) -> bool:
    return any(_runs_the_engine(frame) for frame in stack[-1:])


def working_stack(main: Stack, others: list[Stack]) -> Stack:
    """During backward on a GPU, the main thread only waits for one of autograd's."""
    unnamed = (each for each in others if each and not each[0].is_in("threading.py"))
    return main + next(unnamed, ()) if is_in_backward(main) else main


def _runs_the_engine(frame: Frame) -> bool:
    return frame.is_in("torch/autograd/", "_engine_run_backward", "backward")
