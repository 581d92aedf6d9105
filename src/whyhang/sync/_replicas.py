"""Makes the ranks' copies of a model equal, and refuses models that cannot be kept so."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from whyhang.sync import _group
from whyhang.sync._buckets import bundles
from whyhang.sync._meeting import by_rank, meet

_CALL = "sync.steps"


class Replica:
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer
        self.trained = [each for each in self.stepped() if each.requires_grad]

    def stepped(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return list(dict.fromkeys(each for group in groups for each in group["params"]))

    def start_from_rank_0(self, settings: dict[str, str]) -> None:
        """Raises unless the ranks have the same settings, and tensors of the same forms."""
        tensors = self._tensors()
        for name, parameter in list(tensors.items()):
            state = self._optimizer.state.get(parameter, {}).items()
            tensors |= {f"the optimizer's {key} of {name}": each for key, each in state}
        tensors = {name: each for name, each in tensors.items() if isinstance(each, Tensor)}
        for name, facts in _differences(settings | self._forms(tensors)):
            raise RuntimeError(
                f"the ranks differ in {name}:{by_rank(facts)}\n"
                "Give sync.steps the same model, optimizer and settings on every rank"
            )
        _broadcast(list(tensors.values()), 0)

    def copy_untrained(self, source: int) -> None:
        """A buffer whose shape has come to differ, such as a cache, stays each rank's own."""
        trained = set(self.trained)
        tensors = {name: each for name, each in self._tensors().items() if each not in trained}
        unlike = {name for name, _ in _differences(self._forms(tensors))}
        _broadcast([tensors[name] for name in sorted(tensors.keys() - unlike)], source)

    @contextlib.contextmanager
    def idle_wrappers(self) -> Iterator[None]:
        """DDP's forward broadcasts buffers even under no_sync, which an absent rank hangs."""
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())
                    module.require_forward_param_sync = False
            yield

    def _tensors(self) -> dict[str, Tensor]:
        named = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        places = {tensor: at for at, tensor in enumerate(self.stepped())}
        outside = places.keys() - set(named.values())
        return named | {f"parameter {at}": each for each, at in places.items() if each in outside}

    def _forms(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        places = {tensor: f", trained as number {at}" for at, tensor in enumerate(self.trained)}
        return {
            name: f"{list(each.shape)} {each.dtype} on {each.device.type}{places.get(each, '')}"
            for name, each in tensors.items()
        }


def refuse_unsupported(model: nn.Module, optimizer: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "sync.steps takes the batches, one nn.Module and one optimizer, in that order: put "
            "several modules in an nn.ModuleList, and several optimizers' parameters in groups"
        )
    for module in model.modules():
        if what := _unsupported(module):
            raise RuntimeError(f"sync.steps cannot train a model with {what}")


def _unsupported(module: nn.Module) -> str:
    own = list(module.parameters(recurse=False))
    if any(".fsdp" in base.__module__ for base in type(module).__mro__):
        return "FSDP, since it keeps a whole replica on each rank: pass the unsharded model"
    if any(hasattr(parameter, "placements") for parameter in own):
        return "DTensor parameters, since it keeps a whole replica on each rank"
    if any(map(nn.parameter.is_lazy, own)):
        return "lazy parameters: run one forward first, which gives them their shapes"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
        return "sparse gradients: drop sparse=True" if module.weight.requires_grad else ""
    if not isinstance(module, DistributedDataParallel):
        return ""
    unwrap = ", since it averages the gradients itself: pass the model without DDP"
    if module.static_graph:
        return f"DDP's static_graph{unwrap}"
    if module._get_ddp_logging_data().get("comm_hook"):
        return f"a DDP comm hook{unwrap}"
    return f"DDP over a subgroup{unwrap}" if module.process_group.size() != _group.size() else ""


def _differences(facts: dict[str, str]) -> list[tuple[str, dict[int, str]]]:
    """The names whose fact is not the same on all ranks. As a rule, only a digest has to travel."""
    digest = hashlib.sha256(repr(facts).encode()).digest()
    if len(set(meet(_CALL, lambda: digest).values())) == 1:
        return []
    everyone = meet(_CALL, lambda: facts)
    names = dict.fromkeys(name for each in everyone.values() for name in each)
    told = [(name, {r: each.get(name, "absent") for r, each in everyone.items()}) for name in names]
    unlike = [(name, ranks) for name, ranks in told if len(set(ranks.values())) > 1]
    orders = {rank: ", ".join(each) for rank, each in everyone.items()}
    return unlike or [("the order of their tensors", orders)]


def _broadcast(tensors: list[Tensor], source: int) -> None:
    # A sparse or an expanded tensor is a constant, and cannot be written to.
    plain = [
        each.detach()
        for each in (tensors if _group.size() > 1 else ())
        if each.layout is torch.strided and each.numel()
        if all(stride or size == 1 for size, stride in zip(each.shape, each.stride(), strict=True))
    ]
    for indices in bundles(plain):
        flat = torch.cat([plain[at].reshape(-1) for at in indices])
        dist.broadcast(flat.view(torch.uint8), source, group=_group.group_for(flat.device))
        pieces = flat.split([plain[at].numel() for at in indices])
        for at, piece in zip(indices, pieces, strict=True):
            plain[at].copy_(piece.view_as(plain[at]))
