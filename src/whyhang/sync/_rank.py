"""One rank of `launch`. It is run by its path, and takes over the caller's sys.path."""

import _thread
import contextlib
import gc
import io
import json
import linecache
import os
import pickle
import sys
import time
from pathlib import Path


def main(folder: Path, lifeline: int) -> None:
    _thread.start_new_thread(_end_with_the_caller, (lifeline,))
    setting = json.loads((folder / "setting").read_text())
    sys.path[:], sys.argv[:] = setting["path"], setting["argv"]
    linecache.cache.update({file: tuple(entry) for file, entry in setting["cells"].items()})
    for stream in (sys.stdout, sys.stderr):  # whole lines, so that the ranks' do not mix
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)

    import torch.distributed as dist

    from whyhang.sync._parcels import Failure, pack

    rank = int(os.environ["RANK"])
    try:
        _join(rank, int(os.environ["WORLD_SIZE"]), setting["backend"], folder / "store")
        with (folder / "task").open("rb") as file:
            fn, args = pickle.load(file)
        result = fn(*args)
        _leave(folder, f"outcome-{rank}", pack(result if rank == 0 else None))
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.redirect_stderr(io.StringIO()):  # the caller shows it, once
            sys.excepthook(type(error), error, error.__traceback__)
        sys.stdout.flush()
        _leave(folder, f"failure-{time.monotonic_ns():020}-{rank}", pack(Failure.of(rank, error)))
        os._exit(1)
    del fn, args, result
    gc.collect()  # a DDP that outlives its group can deadlock the exit
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(rank: int, size: int, backend: str | None, store: Path) -> None:
    import torch
    import torch.distributed as dist

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(rank % gpus)
    backend = backend or ("nccl" if gpus >= size and dist.is_nccl_available() else "gloo")
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    if backend == "gloo":
        dist.barrier()  # or a rank that is done at once breaks off while another still connects


def _leave(folder: Path, name: str, content: bytes) -> None:
    (draft := folder / f"draft-{name}").write_bytes(content)
    draft.replace(folder / name)


def _end_with_the_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
