"""Saving checkpoints beside training, and resuming from the newest whole one."""

import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from mptj_api.errors import BadInputError
from mptj_api.protocol import Saved
from mptj_trainer.model.optimizer import Optimizer
from mptj_trainer.model.sharding import ShardedModel
from mptj_trainer.output.checkpoints import checkpoint, retention
from mptj_trainer.output.checkpoints.checkpoint import (
    CheckpointManifest,
    DamagedCheckpointError,
    RunState,
)
from mptj_trainer.output.checkpoints.staging import Staging
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.run import CHECKPOINTS
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.tensor_files import Slice, shard_rows


@dataclass(frozen=True)
class Candidate:
    """A committed checkpoint. It has no manifest if that is damaged."""

    name: str
    manifest: CheckpointManifest | None


def find_candidates(world: World, fence: Fence) -> list[Candidate]:
    """The checkpoints to try, newest first, as the lead sees them."""
    folder = fence.output / CHECKPOINTS

    def look() -> str:
        fence.check()
        retention.sweep_uncommitted(folder)
        found: list[tuple[str, str | None]] = []
        for name in checkpoint.newest_first(folder):
            try:
                if manifest := checkpoint.read_manifest(folder / name):
                    found.append((name, manifest.to_json()))
            except DamagedCheckpointError:
                found.append((name, None))
        return json.dumps(found)

    return [
        Candidate(name, CheckpointManifest.model_validate_json(text) if text else None)
        for name, text in json.loads(world.from_lead(look))
    ]


class Checkpointer:
    """Training pauses only for a copy to host memory. The writing thread uses no collective.

    Unless `staged`, there is no such copy, and training waits for the whole of each save.
    """

    def __init__(
        self,
        world: World,
        fence: Fence,
        sharded: ShardedModel,
        optimizer: Optimizer,
        keep: int,
        *,
        staged: bool = True,
    ) -> None:
        self.last: Saved | None = None
        """Known to be committed."""
        self.last_step = 0
        """Committed, or on its way."""
        self._world, self._fence, self._keep = world, fence, keep
        self._sharded, self._optimizer = sharded, optimizer
        self._folder = fence.output / CHECKPOINTS
        self._damaged: set[str] = set()
        self._staging = Staging(self._shard(), world.tick) if staged else None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def resume(self, candidates: list[Candidate]) -> RunState:
        """Load the newest checkpoint of which every rank's part is whole."""
        problems = []
        for candidate in candidates:
            problem = self._world.first_error(self._load(candidate))
            if candidate.manifest and not problem:
                self._note(candidate.manifest.saved)
                self.last_step = candidate.manifest.state.step
                return candidate.manifest.state
            self._damaged.add(candidate.name)
            problems.append(f"{candidate.name}: {problem}")
            self._world.warn(f"Skipping the damaged checkpoint {problems[-1]}.")
        raise BadInputError(
            f"No checkpoint in {self._folder.uri} is whole ({'; '.join(problems[:3])}). Restore "
            "one from a backup or, to start over, delete them."
        )

    def save(self, state: RunState, before_commit: Callable[[], None]) -> None:
        """Begin a checkpoint, once the one before is committed."""
        self.wait()
        self.last_step = state.step
        shard = self._staging.copy(self._shard()) if self._staging else self._shard()
        self._writing = self._writer.submit(self._write, shard, state, before_commit)
        if not self._staging:
            self.wait()  # The next step would change what is being written.

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self._writing.result()

    def wait(self) -> None:
        """Return when the checkpoint under way, if any, is committed."""
        if self._writing:
            self._writing.result()
            self._writing = None

    def roll_back(self) -> None:
        self.wait()
        if self._world.is_lead:
            self._fence.check()
            retention.roll_back(self._folder, self._damaged)
        self._world.meet()

    def _slices(self) -> dict[str, Slice]:
        slices = {f"weights/{name}": part for name, part in self._sharded.weights().items()}
        for name, buffer in self._sharded.buffers().items():
            size = buffer.numel()
            slices[f"buffers/{name}"] = Slice(buffer.view(size), range(size), (size,))
        return slices | self._optimizer.moments()

    def _load(self, candidate: Candidate) -> str:
        """What is wrong with this rank's part, if anything."""
        if candidate.manifest is None:
            return "its manifest fails its checksum"
        folder = self._folder / candidate.name
        try:
            checkpoint.read_into(self._slices(), folder, candidate.manifest, self._world.tick)
        except DamagedCheckpointError as error:
            return str(error)
        return ""

    def _shard(self) -> dict[str, torch.Tensor]:
        """The rows that this rank writes."""
        index, shards = self._sharded.shard, self._sharded.shards
        if self._world.rank >= shards:
            return {}  # It holds copies of another rank's.
        return {
            name: whole.part(shard_rows(whole.shape[0], index, shards))
            for name, whole in self._slices().items()
        }

    def _write(
        self, shard: Mapping[str, torch.Tensor], state: RunState, before_commit: Callable[[], None]
    ) -> None:
        world, name = self._world, checkpoint.checkpoint_name(state.step, self._fence.mark.number)
        folder = self._folder / name
        parts = [f"{name}/{index}" for index in range(self._sharded.shards)]
        try:
            if shard:
                checksum = checkpoint.write_shard(folder, world.rank, shard, world.tick)
                world.store.set(parts[world.rank], str(checksum))
            if world.is_lead:
                world.wait_for(parts)
                checksums = [int(text) for text in world.store.multi_get(parts)]
                before_commit()
                self._fence.check()
                manifest = CheckpointManifest(
                    state=state, time=time.time(), header_checksums=checksums
                )
                checkpoint.commit(folder, manifest)
                self._note(manifest.saved)
                retention.prune(self._folder, self._keep, self._damaged)
                world.store.set(name, manifest.saved.to_json())
        except OSError as error:
            error.add_note(f"writing {folder.uri}")
            raise
        world.wait_for([name])
        self._note(Saved.model_validate_json(world.store.get(name)))

    def _note(self, saved: Saved) -> None:
        self.last = saved
        self._world.channel.send(checkpoint=saved)
