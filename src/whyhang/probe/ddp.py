"""Hooks DistributedDataParallel: its forward passes, and the gradients that it never got."""

import functools
import re
import weakref
from _thread import get_native_id
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import layout
from .files import library_path
from .guard import Guard
from .journal import Journal

_MOST_NAMED = 200
_MOST_PATTERNS = 200  # distinct sets of unused parameters that are spelled out


class Models:
    def __init__(self, journal: Journal, guard: Guard) -> None:
        self._journal, self._guard = journal, guard
        self._wrappers: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], int]]
        self._wrappers = weakref.WeakKeyDictionary()  # by reducer: its DDP, and where that was made
        self._expecting: dict[int, weakref.WeakSet[Any]] = {}  # reducers, by thread
        self._patterns = 0

    def forget(self) -> None:
        self._expecting.clear()

    def install(self) -> None:
        # The reducer's methods bracket forward, so that no frame of ours stands around the model.
        self._after(dist.Reducer, "prepare_for_forward", self._forward_begins)
        self._after(dist.Reducer, "prepare_for_backward", self._forward_ends)
        self._after(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", self._made)

    def _after(self, owner: Any, name: str, then: Any) -> None:
        original, note = getattr(owner, name), self._guard(then)

        @functools.wraps(original)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            note(instance)
            return result

        setattr(owner, name, wrapper)

    def _made(self, model: Any) -> None:
        _release_group_without_gil(model)
        if self._journal.ring is not None:
            self._wrappers[model.reducer] = weakref.ref(model), self._journal.stack()

    def _forward_begins(self, reducer: Any) -> None:
        self._journal.mark(layout.FORWARD, layout.DONE)

    def _forward_ends(self, reducer: Any) -> None:
        self._journal.mark(layout.FORWARD_END, layout.DONE)
        thread = get_native_id()
        if thread not in self._expecting:
            self._expecting[thread] = weakref.WeakSet()
        self._expecting[thread].add(reducer)

    def expects_gradients(self, thread: int) -> bool:
        return self._guard.on and bool(self._expecting.get(thread))

    def check_gradients(self) -> bool:
        """Right after backward: whether each reducer got, and so waited for, all its gradients.

        Only this thread's reducers are asked, since asking takes the reducer's lock.
        """
        complete = True
        for reducer in list(self._expecting.get(get_native_id(), ())):
            try:
                reducer._check_reducer_finalized()
            except RuntimeError as refusal:
                complete = False
                self._note_unused(reducer, str(refusal))
        return complete

    def _note_unused(self, reducer: Any, refusal: str) -> None:
        model_ref, made_at = self._wrappers.get(reducer, (lambda: None, 0))
        listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]*)", refusal)
        indices = tuple(map(int, listed[1].split())) if listed else ()
        if self._patterns >= _MOST_PATTERNS and not self._journal.said((made_at, indices)):
            indices = ()
        note = self._journal.said((made_at, indices))
        if note is None:
            self._patterns += 1
            model = model_ref()
            names = list(_reduced_parameters(model)) if model else []
            unused = [names[index] for index in indices if index < len(names)]
            note = self._journal.note_once(
                (made_at, indices),
                "unused",
                count=len(indices),
                wrapped_at=made_at,
                searched=bool(model and model.find_unused_parameters),
                parameters=[_describe(model, name) for name in unused[:_MOST_NAMED]],
            )
        self._journal.mark(layout.UNUSED, layout.DONE, note)


def _reduced_parameters(model: Any) -> Iterator[str]:
    """The names of the parameters, in the reducer's order."""
    seen = set()
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        with torch._C.DisableTorchFunction():
            reduced = parameter.requires_grad and name not in model.parameters_to_ignore
        if reduced and id(parameter) not in seen:
            seen.add(id(parameter))
            yield name


def _describe(model: Any, name: str) -> dict[str, Any]:
    """With each module of the user's that contains the parameter: its forward, and the attribute."""
    owners, module = [], model.module
    for attribute in name.split("."):
        code = getattr(getattr(type(module), "forward", None), "__code__", None)
        if code is not None and library_path(code.co_filename) is None:
            owners.append((code.co_filename, code.co_firstlineno, attribute))
        module = getattr(module, "_modules", {}).get(attribute)
    return {"name": name, "owners": owners}


def _release_group_without_gil(model: Any) -> None:
    """Rules out a deadlock at the end of a healthy job.

    If the reducer is the last owner of a gloo group, it joins gloo's threads while it holds the GIL.
    One of them may need the GIL to free a tensor that the probe's kernel has seen. So Python's handle
    on the backend, whose destructor lets go of the GIL, is kept until just after the reducer is gone.
    The logger owns the reducer too.
    """
    group = model.process_group
    devices = getattr(group, "_device_types", ())
    backends = [group._get_backend(device) for device in devices if device.type == "cpu"]
    for owner in (model.reducer, model.logger):
        weakref.finalize(owner, _drop, [backends, group]).atexit = False


def _drop(handles: list[Any]) -> None:
    while handles:
        handles.pop()
