"""What is known of libraries: which of their values differ by rank, and which are made equal."""

from enum import Enum
from fnmatch import fnmatchcase


class Origin(Enum):
    """Why a value differs by rank. Each is worded to follow "which"."""

    RANK = "is the rank"
    DATA = "each rank reads from its own share of the data"
    CLOCK = "each rank reads from its own clock"
    FILES = "each rank reads from the file system at its own moment"
    MACHINE = "differs between processes"
    SIGNAL = "handles a signal, and each rank gets that at its own moment"
    GRADIENT = "is None on a rank whose batch did not use that parameter"
    SET_ORDER = "is a set, whose order differs between processes"
    RANDOM = "is a random draw, the same on all ranks only while their generators stay in step"
    DECISION = "the ranks took differently"


_CALLS = {
    Origin.RANK: "*.get_rank *.get_node_local_rank *.get_local_rank *.get_group_rank *.Get_rank "
    "torch.cuda.current_device whyhang.sync.rank",
    Origin.DATA: (
        "*DataLoader *DistributedSampler *.split_dataset_by_node *.split_between_processes "
        "whyhang.sync.shard"
    ),
    Origin.CLOCK: "time.time time.time_ns time.monotonic* time.perf_counter* time.process_time "
    "time.strftime datetime.*.now datetime.*.utcnow datetime.*.today timeit.default_timer",
    Origin.FILES: "os.path.exists os.path.is* os.path.get* os.listdir os.scandir os.walk os.stat "
    "os.access glob.*glob shutil.disk_usage *.exists *.is_file *.is_dir *.iterdir *.glob *.rglob",
    Origin.MACHINE: "os.getpid socket.gethostname platform.node uuid.uuid* id hash psutil.* "
    "resource.getrusage torch.cuda.*memory_* torch.cuda.mem_get_info tempfile.*",
    Origin.RANDOM: "random.* numpy.random.* torch.rand* torch.bernoulli torch.multinomial "
    "torch.normal secrets.* *.uniform_",
}
# Of a generator of the user's, which may be seeded by the rank.
DRAWS = frozenset("random randint randrange uniform choice integers".split())
_NOT_RANDOM = ("*.seed", "*.Random", "*.default_rng", "*.RandomState")

# Variables and attributes that hold the rank, by convention or in a framework.
RANK_NAMES = frozenset(
    "rank local_rank global_rank node_rank process_index local_process_index".split()
)
FIRST_RANK_FLAGS = frozenset(
    "is_main_process is_local_main_process is_global_zero is_world_process_zero "
    "is_local_process_zero".split()
)
RANK_VARIABLES = frozenset(
    "RANK LOCAL_RANK NODE_RANK SLURM_PROCID SLURM_LOCALID OMPI_COMM_WORLD_RANK".split()
)
# Decorators that run a function on one rank, or on one rank of each node.
ON_ONE_RANK = frozenset(
    "rank_zero_only on_main_process on_local_main_process on_last_process master_only "
    "one_rank_only".split()
)
SCHEDULED = ("param_groups", "get_last_lr", "_last_lr", "num_bad_epochs")
# What is read from a library's object by one name, and put there by calls of others.
SET_BY = {
    "isEnabledFor": ("setLevel", "basicConfig"),
    "getEffectiveLevel": ("setLevel", "basicConfig"),
    **dict.fromkeys(SCHEDULED, ("step",)),
}
SPAWNERS = ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes")

# Methods that a framework calls with one rank's batch, and their parameters that are not the batch.
BATCH_METHODS = frozenset(
    "forward backward training_step validation_step test_step predict_step compute_loss "
    "on_train_batch_start on_train_batch_end on_validation_batch_end __getitem__".split()
)
NOT_THE_BATCH = frozenset("self ctx batch_idx dataloader_idx trainer pl_module model".split())

# Calls that leave their first argument the same on every rank, and calls whose result is.
EQUALISERS = frozenset(
    f"torch.distributed.{name}"
    for name in (
        "all_reduce broadcast broadcast_object_list all_gather all_gather_object "
        "all_gather_into_tensor".split()
    )
)
_EQUAL_RESULTS = (
    "*.get_world_size *.gather_for_metrics *accelerator.gather *accelerator.reduce *.all_gather "
    "*.all_reduce *.broadcast *.check_trigger *.reduce_boolean_decision *.gather_object "
    "*.broadcast_object_list *.full_tensor *.compute whyhang.sync.any whyhang.sync.gather "
    "whyhang.sync.on_main whyhang.sync.load"
)

RESHAPE = frozenset("split chunk unbind view reshape flatten repeat".split())
SPLITS_UNEVENLY = ("split_between_processes", "split_dataset_by_node")
# Calls whose result has as many items as their first argument, or as the object that they are on.
KEEP_SIZE = frozenset(
    "enumerate list tuple sorted reversed iter dict zip tqdm trange track items keys values copy "
    "islice DataLoader TensorDataset prepare to cuda cpu detach clone tolist steps".split()
)


# Calls that turn a number or a flag into another, and keywords that only say where a tensor lives.
KEEP_VALUE = frozenset(
    "int float bool str abs min max list tuple enumerate tensor item full as_tensor".split()
)
PLACEMENTS = frozenset("device device_id device_ids output_device map_location".split())


def origin_of_call(name: str) -> Origin | None:
    if _matches(name, _NOT_RANDOM):
        return None
    return next((origin for origin, names in _CALLS.items() if _matches(name, names.split())), None)


def gives_equal_result(name: str) -> bool:
    return _matches(name, _EQUAL_RESULTS.split())


def _matches(name: str, patterns: list[str] | tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
