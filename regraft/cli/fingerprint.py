"""What a job knows its checkpoint again by: a commit on the Hub, or the content of a folder."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint, open_checkpoint
from regraft.adapter.checkpoint.saved_adapter import base_and_adapter
from regraft.adapter.checkpoint.tensor_files import file_digests
from regraft.adapter.lora.files import ADAPTER_CONFIG
from regraft.cli.messages import CommandError

# What decides the answers, besides the weights. The folder may also hold a model card, logs or the job's own files.
_FILES = (
    "config*.json", "*_config.json", "adapter_model.*", "*.jinja", "chat_template.json", "additional_chat_templates/*",
    "tokenizer.*", "*.model", "*.spm", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt", "bpe.codes",
    "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
_OWN_CODE = ("*.py", "custom_generate/*.py")

_Files = dict[Path, tuple[int, ...]]  # the size and dates of each


class Fingerprint:
    """A checkpoint's `digest`, which outlasts a copy or a new download. Any write to its files changes it."""

    def __init__(self, model: str, revision: str | None, trust_remote_code: bool, gguf_file: str | None = None) -> None:
        self._source = model, revision, None, trust_remote_code, gguf_file
        self._parts = self._look()
        self.digest = "+".join(part if isinstance(part, str) else _content(part) for part in self._parts)

    def require_unchanged(self) -> None:
        """Shows that a model loaded since the digest was made is the one that it describes."""
        if self._look() != self._parts:
            raise CommandError(f"{self._source[0]} changed while it was loaded. Run the same command again.")

    def remedy(self, earlier_digest: str) -> str:
        """How to get back the checkpoint that had another digest."""
        if isinstance(self._parts[0], str) and (commit := earlier_digest.partition("+")[0]) != self._parts[0]:
            return f"Pass --revision {commit}"
        return "Restore them"

    def _look(self) -> list[str | _Files]:
        given = open_checkpoint(*self._source)
        if isinstance(given, GgufCheckpoint):
            return [_stats(given.paths()) if given.folder else _commit_of(given)]
        base, _ = base_and_adapter(given)
        return [_part(each, has_weights=each is base) for each in dict.fromkeys([given, base])]


def _part(checkpoint: Checkpoint, has_weights: bool) -> str | _Files:
    if not checkpoint.folder:  # the cache names its folders by commit
        return checkpoint.require("config.json" if has_weights else ADAPTER_CONFIG).parent.name
    return _files(checkpoint, checkpoint.weight_files(checkpoint.read_config()) if has_weights else [])


def _commit_of(checkpoint: GgufCheckpoint) -> str:
    """The file may be in a subfolder of the repository."""
    return checkpoint.paths()[0].parents[len(Path(checkpoint.file).parts) - 1].name


def _files(checkpoint: Checkpoint, weights: list[Path]) -> _Files:
    patterns = (*_FILES, *_OWN_CODE) if checkpoint.trust_remote_code else _FILES
    return _stats({*weights, *(path for pattern in patterns for path in Path(checkpoint.name).glob(pattern))})


def _stats(paths: Iterable[Path]) -> _Files:
    stats = {path: path.stat() for path in sorted(paths) if path.is_file()}
    return {path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()}


def _content(files: _Files) -> str:
    parts = (os.fsencode(path.name) + digest for path, digest in zip(files, file_digests(files), strict=True))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
