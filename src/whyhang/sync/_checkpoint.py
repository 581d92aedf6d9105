"""Saving and resuming. A checkpoint is a dict of the user's keys, and one of ours."""

import copy
import io
import os
import pickle
import zipfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from whyhang.sync import _group, _randomness
from whyhang.sync._meeting import meet
from whyhang.sync._values import from_main

_OURS, _VERSION = "whyhang.sync", 1


def save(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Rank 0 writes each value, or its `state_dict()`, and every rank's random state.

    Whatever happens meanwhile, the file is the old one or the new one.
    """
    randomness = list(meet("sync.save", _randomness.capture).values())
    from_main("sync.save", lambda: _write(Path(path), state, randomness))


def load(path: str | os.PathLike[str], state: MutableMapping[str, Any]) -> bool:
    """Restores `state` in place from rank 0's file. False if there is none.

    A file that is refused leaves `state` as it was, on every rank.
    """
    meet("sync.load", lambda: None)
    content = from_main("sync.load", lambda: _read(Path(path)))
    if content is None:
        return False
    saved: dict[str, Any] = {}
    backups: dict[str, Any] = {}

    def restore_objects() -> None:
        saved.update(_opened(path, content, state))
        for key in filter(lambda key: _is_stateful(state[key]), state):
            backups[key] = copy.deepcopy(state[key].state_dict())
            try:
                state[key].load_state_dict(saved[key])
            except Exception as error:
                raise _refusal(path, f"holds a {key!r} that does not fit ({error})") from error

    try:
        meet("sync.load", restore_objects)
    except BaseException:
        for key, backup in backups.items():
            state[key].load_state_dict(backup)
        raise
    ours = saved.pop(_OURS)
    for key in [key for key in saved if key not in ours["stateful"]]:
        state[key] = _restored(state.get(key), saved[key])
    if len(ours["randomness"]) == _group.size():
        _randomness.restore(ours["randomness"][_group.rank()])
    return True


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _stored(value: Any) -> Any:
    if _is_stateful(value):
        return value.state_dict()
    is_numpy_number = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy_number else value


def _restored(old: Any, new: Any) -> Any:
    """A tensor keeps its identity where it can: an optimizer may hold it."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new.to(old.device)
    old.detach().copy_(new)
    return old


def _write(path: Path, state: Mapping[str, Any], randomness: list[Any]) -> None:
    if _OURS in state:
        raise ValueError(f"the key {_OURS!r} is taken by sync.save itself: choose another")
    values = {key: _stored(value) for key, value in state.items()}
    stateful = [key for key, value in state.items() if _is_stateful(value)]
    ours = {"version": _VERSION, "stateful": stateful, "randomness": randomness}
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")  # one name, so that kills leave no pile of them
    try:
        with draft.open("wb") as file:
            torch.save(values | {_OURS: ours}, file)
            file.flush()
            os.fsync(file.fileno())
        torch.load(str(draft), map_location="cpu", weights_only=True, mmap=True)
        draft.replace(path)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        keys = ", ".join(repr(key) for key, value in values.items() if not _is_plain(value))
        raise TypeError(
            f"cannot save {keys or 'the state'} to {path}, which is left as it was: use tensors, "
            "numbers, strings, lists and dicts of them, or objects with a state_dict()"
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _is_plain(value: object) -> bool:
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # torch.load checks no sums, and torch can be told to write none.
            is_whole = not any(each.CRC for each in archive.infolist()) or not archive.testzip()
    except Exception:  # zipfile has a different error for each kind of damage
        is_whole = False
    if not is_whole:
        raise _refusal(path, "is cut off, damaged, or no checkpoint at all")
    return content


def _opened(path: object, content: bytes, state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise _refusal(path, "was not written by sync.save") from error
    ours = saved.get(_OURS) if isinstance(saved, dict) else None
    if not isinstance(ours, dict):
        raise _refusal(path, "was not written by sync.save, though torch.load opens it")
    if ours.get("version") != _VERSION:
        raise _refusal(path, f"has format version {ours.get('version')}, from a newer whyhang")
    for key, value in state.items():
        if key not in saved:
            raise _refusal(path, f"holds no {key!r}")
        if _is_stateful(value) != (key in ours["stateful"]):
            raise _refusal(path, f"holds another kind of {key!r} than a {type(value).__name__}")
    return dict(saved)


def _refusal(path: object, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{path} {reason}. The state is left as it was; name another file, or move this one away "
        "to start afresh"
    )
