"""The calls that every rank has to make, hidden ones too, as patterns of resolved names."""

from fnmatch import fnmatchcase

# torch.distributed's own, by the operation that each is on the wire.
PLAIN = {
    name: op
    for op, names in {
        "all_reduce": "all_reduce all_reduce_coalesced",
        "reduce": "reduce",
        "broadcast": "broadcast broadcast_object_list",
        "all_gather": "all_gather all_gather_object all_gather_into_tensor all_gather_coalesced",
        "gather": "gather gather_object",
        "scatter": "scatter scatter_object_list",
        "reduce_scatter": "reduce_scatter reduce_scatter_tensor",
        "all_to_all": "all_to_all all_to_all_single",
        "barrier": "barrier monitored_barrier",
        "new_group": "new_group new_subgroups",
    }.items()
    for name in names.split()
}
PLAIN_MODULES = frozenset(
    f"torch.distributed{inner}"
    for inner in ("", ".distributed_c10d", ".nn", ".nn.functional", "._functional_collectives")
)
# Where `group` stands among the arguments, and where the root does.
GROUP_AT = {
    "all_reduce": 2, "reduce": 3, "broadcast": 2, "all_gather": 2, "gather": 3, "scatter": 3,
    "reduce_scatter": 3, "all_to_all": 2, "barrier": 0,
}  # fmt: skip
ROOT_AT = {"broadcast": 1, "reduce": 1, "gather": 2, "scatter": 2}

DDP = "torch.*.DistributedDataParallel"
FSDP = "torch.distributed.*.FullyShardedDataParallel torch.distributed.*.fully_shard"
SHARDERS = ("FullyShardedDataParallel", "fully_shard", "parallelize_module")
WRAPPERS = f"{DDP} {FSDP} *accelerator.prepare *.prepare_model *fabric.setup"
FUNCTIONS = (
    f"{DDP} torch.distributed.checkpoint.save torch.distributed.checkpoint.load "
    "torch.distributed.checkpoint.async_save torch.distributed.*.init_device_mesh "
    "torch.distributed.*.distribute_tensor torch.distributed.*.summon_full_params "
    "torch.distributed.*.optim_state_dict *.full_tensor accelerate.utils.gather "
    "accelerate.utils.gather_object accelerate.utils.broadcast* accelerate.utils.reduce "
    "whyhang.sync.any whyhang.sync.gather whyhang.sync.on_main whyhang.sync.save whyhang.sync.load "
    "whyhang.sync.steps"
)
WHEN_SHARDED = (
    "torch.distributed.*.get_state_dict torch.distributed.*.get_model_state_dict "
    "torch.distributed.*.get_optimizer_state_dict torch.nn.utils.clip_grad_norm_"
)
PROPERTIES = ("trainer.log_dir",)  # Lightning broadcasts it
# Methods, by what made their object, and else by the name that it has by convention.
METHODS = {
    ("accelerate.Accelerator accelerate.*.Accelerator", "accelerator"): "backward gather "
    "gather_for_metrics reduce wait_for_everyone pad_across_processes check_trigger prepare "
    "main_process_first local_main_process_first",
    ("lightning.Fabric lightning.*.Fabric lightning_fabric.Fabric", "fabric"): "backward barrier "
    "broadcast all_gather all_reduce save load",
    ("lightning.Trainer lightning.*.Trainer pytorch_lightning.Trainer", ""): "fit validate test "
    "predict save_checkpoint",
    ("", "trainer"): "save_checkpoint",
    ("", "strategy"): "barrier broadcast all_gather reduce reduce_boolean_decision",
    ("*.LightningModule", "pl_module"): "all_gather manual_backward",
    ("transformers.*Trainer", ""): "train evaluate predict",
    ("torchmetrics.* whyhang.sync.Mean", ""): "compute",
    ("torch.distributed.*.FullyShardedDataParallel", ""): "state_dict clip_grad_norm_",
    ("*.ZeroRedundancyOptimizer", ""): "step consolidate_state_dict",
}
# Setting one of these makes a framework's loop leave out collectives, or add some.
FLAGS = frozenset(
    "should_stop should_training_stop should_epoch_stop should_evaluate should_save".split()
)
LAST_NAMES = frozenset(
    name.rpartition(".")[2]
    for names in (*PLAIN, FUNCTIONS, WHEN_SHARDED, *METHODS.values())
    for name in names.split()
) | {"log", "log_dict", "training_step", "broadcast_object_list"}


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
