"""The ranks that run one engine, and this process's place among them."""

import contextlib
import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed as dist

from regraft.errors import RankError
from regraft.parallel_linear.collectives import Group, PendingMessages

_ROOM = 256  # bytes in a message. It is the same for all topics, since Gloo ends a process that gets another size.
FAREWELL = 2.0  # seconds for which a rank that closes waits, so that its last messages arrive


def _start(count: int, timeout: float) -> None:
    launch = f"Start the script with `torchrun --nproc-per-node {count}` or `accelerate launch --num_processes {count}`"
    if not dist.is_available():
        raise RuntimeError("This build of PyTorch has no torch.distributed, so a model cannot be split over ranks.")
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if started != count:
        raise ValueError(
            f"tensor_parallel times pipeline_parallel is {count}, but the number of ranks is {started}. {launch}."
        )
    if not dist.is_initialized():
        try:
            dist.init_process_group(timeout=timedelta(seconds=timeout))
        except dist.DistError as error:
            raise RankError(f"Not all {count} ranks have started within rank_timeout={timeout:g} seconds.") from error


class Ranks:
    """The ranks of one engine. Neighbours share a stage, so that tensor parallelism stays inside a host.

    Attributes:
        control: All ranks, on CPUs, for everything that they must agree on.
        tensor: The ranks of this stage.
        pipe: This rank's counterparts in all stages.
    """

    tensor: Group
    pipe: Group

    def __init__(self, slices: int, stages: int, whole_experts: bool, timeout: float, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # NCCL works on the current one
        _start(slices * stages, timeout)
        self.slices, self.stages, self.whole_experts, self.timeout = slices, stages, whole_experts, timeout
        self.rank, self.count, self.device = dist.get_rank(), slices * stages, device
        self.stage, self.slice = divmod(self.rank, slices)
        self._connected: list[Group] = []
        self.control = Group([range(self.count)], torch.device("cpu"), timeout)
        place = (
            socket.gethostname(),
            str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "",
        )
        places = self.share("starting", place)
        self.sampler = self.count - slices  # the first rank of the last stage chooses all tokens
        self.neighbours = places.count(place)  # ranks that draw on the same memory, this one included
        if device.type == "cuda" and len(set(places)) < self.count:
            self.close()
            raise ValueError("Two ranks are on the same GPU. Put each rank's model on `cuda:$LOCAL_RANK`.")

    def share(self, topic: str, message: Any) -> list[Any]:
        """Every rank's message. `topic` says what the ranks are doing, which must be the same."""
        return self.read(self.post(topic, message))

    def post(self, topic: str, message: Any) -> PendingMessages:
        return self.control.post((topic, message), _ROOM)

    def read(self, pending: PendingMessages) -> list[Any]:
        topics, messages = zip(*pending.read(), strict=True)
        if len(set(topics)) > 1:
            other = next(rank for rank, topic in enumerate(topics) if topic != topics[0])
            raise self.out_of_step(f"rank 0 is {topics[0]}, and rank {other} is {topics[other]}")
        return list(messages)

    def out_of_step(self, how: str) -> RankError:
        reason = f"The ranks are out of step: {how}. Every rank must make the same calls. Start all of them again."
        self.abandon(reason)
        return RankError(reason)

    def connect(self) -> None:
        """Makes the groups that activations pass through."""
        self.disconnect("The engine was rebuilt.")
        ranks = range(self.count)
        if self.slices > 1:
            self.tensor = self._join([ranks[at : at + self.slices] for at in ranks[:: self.slices]])
        if self.stages > 1:
            self.pipe = self._join([ranks[at :: self.slices] for at in range(self.slices)])
        # Gloo lets one rank go on while another still connects. If it hung up then, the other would take it for dead.
        self.share("connecting", None)

    def disconnect(self, reason: str) -> None:
        while self._connected:
            self._connected.pop().close(reason)

    def abandon(self, reason: str) -> None:
        self.disconnect(reason)
        self.control.close(reason)

    def close(self) -> None:
        with contextlib.suppress(RankError):
            self.post("closing the engine", None).wait(FAREWELL)
        self.abandon("This engine is closed.")

    def _join(self, partition: list[range]) -> Group:
        self._connected.append(Group(partition, self.device, self.timeout))
        return self._connected[-1]
