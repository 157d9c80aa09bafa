"""The options of a server, and its fixed limits."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal, get_args

Pooling = Literal["mean", "first", "last"]

LOOPBACK = "127.0.0.1"
MAX_OUTPUTS = 2048  # of one request: prompts times samples, inputs, or documents
MAX_MEDIA = 32  # in one request
MAX_PIXELS = 1 << 26  # of one request's pictures together
MAX_SECONDS = 3600  # of one request's sounds together
BODIES_HELD = 8  # all open requests' bodies together may be so many times the largest
PATIENCE = 60  # seconds for a body to arrive, and for a client to take a part of an answer


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`regraft.serve` describes them."""

    host: str = LOOPBACK
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    name: str | None = None
    pooling: Pooling | None = None
    max_queue: int = 512
    max_body_bytes: int = 32 << 20
    allow_media_urls: bool = False
    media_folder: str | os.PathLike | None = None

    def __post_init__(self) -> None:
        key, name = self.api_key, self.name
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
            raise ValueError("api_key must be ASCII text that is not empty and has no spaces")
        if not isinstance(self.host, str) or not self.host:
            raise ValueError(f"host must be an address, not {self.host!r}")
        if self.host not in (LOOPBACK, "localhost") and key is None:
            raise ValueError(f"To listen on {self.host}, give api_key. Without one, only {LOOPBACK} is served.")
        if type(self.port) is not int or not 0 <= self.port < 1 << 16:
            raise ValueError(f"port must be a whole number from 0 to 65535, not {self.port!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a string that is not empty, not {name!r}")
        if self.pooling not in (None, *get_args(Pooling)):
            raise ValueError(f"pooling must be 'mean', 'first' or 'last', not {self.pooling!r}")
        for limit in ("max_queue", "max_body_bytes"):
            if type(value := getattr(self, limit)) is not int or value < 1:
                raise ValueError(f"{limit} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.allow_media_urls, bool):
            raise ValueError(f"allow_media_urls must be True or False, not {self.allow_media_urls!r}")
        if self.media_folder is not None and not os.path.isdir(self.media_folder):
            raise ValueError(f"media_folder must be a folder, and there is none at {self.media_folder!r}")
