"""The values and tensors that the processes of a run send each other."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed

from nibbletune.errors import NibbletuneError

STOPPED = "Another process of this run has stopped"


class ProcessLost(NibbletuneError):
    pass


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    world_size: int = 1
    sharded: bool = False  # every pass needs every process, since the weights are shared out
    group: Any = None  # a weak reference to that for small messages, which stay on the CPU
    until_parting: ExitStack = field(default_factory=ExitStack, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gathered(self, value: Any) -> list[Any]:
        """Each process's value, in order of rank. It travels as JSON."""
        if self.world_size == 1:
            return [value]
        own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = torch.tensor(len(own))
        with _loss_explained():
            distributed.all_reduce(longest, distributed.ReduceOp.MAX, self.group())
            texts = [own.new_full((int(longest),), ord(" ")) for _ in range(self.world_size)]
            texts[self.rank][: len(own)] = own
            distributed.all_gather(texts, texts[self.rank].clone(), self.group())
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def from_main(self, value: Any) -> Any:
        return self.gathered(value)[0]

    def add_up(self, tensors: list[torch.Tensor]) -> None:
        """In place, and in one exchange."""
        if self.world_size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _loss_explained():
                distributed.all_reduce(flat)
            for tensor, total in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(total.view_as(tensor))

    def copy_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            values = tensor.detach().contiguous()
            with _loss_explained():
                distributed.broadcast(values.view(-1).view(torch.uint8), 0)
            tensor.detach().copy_(values)

    def send(self, content: bytearray, rank: int) -> None:
        with _loss_explained():
            distributed.send(torch.frombuffer(content, dtype=torch.uint8), rank, self.group())

    def received_from_main(self, size: int) -> bytearray:
        content = bytearray(size)
        with _loss_explained():
            distributed.recv(torch.frombuffer(content, dtype=torch.uint8), 0, self.group())
        return content


ONE_PROCESS = Processes()


@contextmanager
def _loss_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        raise ProcessLost(f"{STOPPED}. See its output.") from error
