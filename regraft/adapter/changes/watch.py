"""Finds what the user has done to a live model between calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from regraft.adapter.changes.contents import Content, array_content, checksums, has_memory, tensor_contents
from regraft.adapter.changes.origins import Origin
from regraft.adapter.changes.snapshot import Snapshot


@dataclass
class Changes:
    """How a model differs from what its watch knows."""

    paths: set[str]
    snapshot: Snapshot  # of the model as it is now, with its tensors' contents
    contents: dict[str, Content]
    only_values: bool = False  # the same tensors hold other numbers, and nothing else differs
    moved: bool = False  # some of those are at another address

    @property
    def tensors(self) -> list[Tensor]:
        """If only values differ."""
        return [self.snapshot.tensors[path] for path in self.paths]


class ModelWatch:
    """Tells whether a model has changed since this was made, or since its last changes were accepted."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._snapshot = model, Snapshot(model)
        self._contents = _contents_of(self._snapshot)
        self._bookkeeping: set[str] = set()
        self.excused: set[str] = set()  # the paths that have changed, and were excusable
        self.updates = 0  # how often changes have been accepted
        self._outdated = False  # the model changed while it was being read

    @property
    def has_foreign_code(self) -> bool:
        """From outside the frameworks and the ecosystem."""
        return not self._snapshot.origins.isdisjoint((Origin.USER, Origin.INSTALLED))

    @property
    def has_users_code(self) -> bool:
        return Origin.USER in self._snapshot.origins

    @property
    def has_engine_weights(self) -> bool:
        return bool(self._snapshot.engine_weights)

    @property
    def has_bookkeeping(self) -> bool:
        return bool(self._bookkeeping)

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(has_memory, self._snapshot.tensors.values()))

    def settle(self, run: Callable[[], Any]) -> None:
        """After a build. What `run` alters is the model's own bookkeeping, such as a list of its outputs.

        Any other change came during the build, which may hold either value. If parameters change while it runs,
        another thread is training, and nothing is taken for bookkeeping.
        """
        if self._differences(()).paths:
            before = ModelWatch(self._model)
            run()
            paths = before._differences(()).paths
            self._bookkeeping = set() if _has_parameter(before._snapshot, paths) else paths
            rest = self._differences(self._bookkeeping)
            if rest.only_values:  # or under a trainer, each build would call for the next
                self.forget(rest.tensors)
            else:
                self._outdated |= bool(rest.paths)

    def is_being_trained(self) -> bool:
        """Whether a parameter has been written to since the model was first read."""
        found = self._differences(())
        return _has_parameter(found.snapshot, found.paths)

    def changes(self, excusable: Collection[str] = ()) -> Changes | None:
        """`excusable` are paths whose changes reach the engine in another way."""
        if self._outdated:
            return Changes(set(), self._snapshot, self._contents)
        found = self._differences(self._bookkeeping | self.excused)
        if excused := {each for each in excusable if any(f"{path}.".startswith(f"{each}.") for path in found.paths)}:
            self.excused |= excused
            found = self._differences(self._bookkeeping | self.excused)
        return found if found.paths else None

    def accept(self, changes: Changes) -> None:
        """Once the new values have been copied. A tensor that was written meanwhile counts as changed again."""
        self._snapshot, self._contents = changes.snapshot, changes.contents
        found = zip(changes.paths, changes.tensors, checksums(changes.tensors), strict=True)
        self.forget([tensor for path, tensor, checksum in found if checksum != self._contents[path].checksum])
        self.updates += 1

    def forget(self, tensors: Collection[Tensor]) -> None:
        """These will count as changed, whatever they hold."""
        ids = set(map(id, tensors))
        paths = [path for path, tensor in self._snapshot.tensors.items() if id(tensor) in ids] if ids else []
        self._contents = self._contents | {path: self._contents[path]._replace(checksum=None) for path in paths}

    def _differences(self, skipped: Collection[str]) -> Changes:
        old = self._snapshot
        new = old if old.is_intact() else Snapshot(self._model, skipped)
        contents = _contents_of(new)
        facts = set() if new is old else _differing(old.facts, new.facts)
        beneath = tuple(f"{path}." for path in skipped)
        paths = {path for path in _differing(self._contents, contents) | facts if not f"{path}.".startswith(beneath)}
        grown = tuple(path.removesuffix("keys") for path in skipped if path.endswith(".keys"))
        paths = {path for path in paths if path in old.facts or not path.startswith(grown)}
        if not paths:
            self._snapshot, self._contents = new, contents
        if not (paths.isdisjoint(facts) and new.tensors.keys() >= paths):
            return Changes(paths, new, contents)
        pairs = [(self._contents[path], contents[path]) for path in paths]
        same_layout = all(now.layout == before.layout and now.checksum is not None for before, now in pairs)
        return Changes(paths, new, contents, same_layout, any(now.place != before.place for before, now in pairs))


def _has_parameter(snapshot: Snapshot, paths: Collection[str]) -> bool:
    return any(type(snapshot.tensors.get(path)) is nn.Parameter for path in paths)


def _contents_of(snapshot: Snapshot) -> dict[str, Content]:
    arrays = {path: array_content(array) for path, array in snapshot.arrays.items()}
    return arrays | tensor_contents(snapshot.tensors, snapshot.engine_weights)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return set() if old == new else {path for path in old | new if old.get(path, ...) != new.get(path, ...)}
