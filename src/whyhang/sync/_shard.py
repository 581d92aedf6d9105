"""Each rank's share of a data set."""

import random
from collections.abc import Iterator, Sized

import torch
from torch.utils.data import Sampler

from whyhang.sync import _group


class Shard(Sampler):  # type: ignore[misc]
    def __init__(self, data: Sized, shuffle: bool, seed: int) -> None:
        self._data, self._shuffle, self._seed, self._epoch = data, shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle. Give every rank the same epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._block())

    def __iter__(self) -> Iterator[int]:
        block = self._block()
        if not self._shuffle:
            return iter(block)
        seed = random.Random(f"{self._seed} {self._epoch}").getrandbits(63)
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self._data), generator=generator, device="cpu")
        return map(int, order[block.start : block.stop].tolist())

    def _block(self) -> range:
        rank, (each, spare) = _group.rank(), divmod(len(self._data), _group.size())
        start = rank * each + min(rank, spare)
        return range(start, start + each + (rank < spare))


def shard(data: Sized, *, shuffle: bool = False, seed: int = 0) -> Shard:
    """A sampler that gives each index to exactly one rank, in contiguous blocks. Local."""
    if not isinstance(data, Sized):
        raise TypeError(
            f"sync.shard needs data with a length, and {type(data).__name__} has none: split a "
            "stream by sync.rank() instead"
        )
    _group.size()  # raises if the process group was forgotten
    return Shard(data, shuffle, seed)
