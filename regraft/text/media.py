"""Pictures and sounds in the forms that people hand them over: checked by their headers, and decoded on demand."""

import base64
import contextlib
import io
import os
import reprlib
import wave
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from huggingface_hub.utils import httpx

from regraft.errors import describe

MAX_BYTES = 1 << 28  # in a file, a download or base64
MAX_PIXELS = 1 << 26  # in a picture
MIN_SECONDS, MAX_SECONDS = 0.1, 3600  # in a sound. A shorter one may get no token at all
_TIMEOUT = 30  # seconds for which a server may be silent
_UNKNOWN_LENGTH = 0x7FFF0000  # a program that writes WAV to a pipe states at least this many bytes


class BadMediumError(Exception):
    """Its message goes on from "the image", as in "is empty"."""


class TooLargeError(BadMediumError):
    """A file has more bytes than the limit."""


@dataclass(frozen=True)
class Base64:
    """Text that is known to be base64, and so is never taken for a path or a URL."""

    text: str


@dataclass(frozen=True, eq=False)
class Picture:
    """A PIL image, an array, or a file in any of the forms that `_opened` takes."""

    source: Any

    def check(self) -> int:
        """Raises BadMediumError for what shows without decoding. Returns the pixels, or 0 before a download."""
        if _is_url(self.source):
            return 0
        with _reading(), self._undecoded() as picture:
            return _pixels(picture)

    def load(self) -> tuple[Any, int]:
        """What the processor takes, and its pixels. As in transformers, only a file is turned upright and made RGB."""
        from transformers.image_utils import load_image

        with _reading(), self._undecoded() as picture:
            pixels = _pixels(picture)
            if picture is not self.source:
                return load_image(picture), pixels
            if not _is_array(picture):
                picture.load()  # one from Image.open has not been read yet
            return picture, pixels

    @contextlib.contextmanager
    def _undecoded(self) -> Iterator[Any]:
        from PIL import Image, UnidentifiedImageError

        if _is_array(self.source) or isinstance(self.source, Image.Image):
            yield self.source
            return
        with _opened(self.source, "a PIL image") as file:
            try:
                picture = Image.open(file)
            except UnidentifiedImageError:
                raise BadMediumError(_unknown(self.source, "a picture that Pillow reads")) from None
            except (Image.DecompressionBombError, Image.DecompressionBombWarning):
                raise BadMediumError(f"has more pixels than the limit of {MAX_PIXELS:,}; scale it down") from None
            yield picture


def _pixels(picture: Any) -> int:
    if _is_array(picture):
        if picture.ndim not in (2, 3) or (picture.ndim == 3 and min(picture.shape[0], picture.shape[2]) > 4):
            raise BadMediumError(f"is an array of shape {list(picture.shape)}; give one as [height, width, channels]")
        height, width = sorted(picture.shape)[-2:]
        height = height if min(picture.shape) else 0
    else:
        width, height = picture.size
    if not width * height:
        raise BadMediumError("is empty")
    if width * height > MAX_PIXELS:
        raise BadMediumError(f"has {width * height:,} pixels, and the limit is {MAX_PIXELS:,}; scale it down")
    return width * height


@dataclass(frozen=True, eq=False)
class Sound:
    """Samples, or a file in any of the forms that `_opened` takes.

    Attributes:
        rate: The sampling rate that the processor takes.
        stated_rate: The rate that the caller gave for it, if any.
        backend: The decoder that the processor asks of `load_audio`.
    """

    source: Any
    rate: int
    stated_rate: Any = None
    backend: str = "auto"

    def check(self) -> int:
        """Raises BadMediumError for what shows without decoding. Returns the samples, or 0 if that does not show."""
        if self.stated_rate is not None and self.stated_rate != self.rate:
            raise BadMediumError(
                f"has the sampling rate {self.stated_rate!r}, and the processor takes {self.rate}; resample it"
            )
        with _reading():
            if _is_array(self.source) or isinstance(self.source, list | tuple):
                return len(self._checked(self.source))
            if _is_url(self.source):
                return 0
            with _opened(self.source, "an array") as file:
                wav = _wav_header(file)
        return wav.frames * self.rate // wav.rate if wav else 0

    def load(self) -> tuple[np.ndarray, int]:
        """One channel at the processor's rate, and its samples."""
        with _reading():
            is_decoded = _is_array(self.source) or isinstance(self.source, list | tuple)
            samples = self._checked(self.source if is_decoded else self._decoded())
        return samples, len(samples)

    def _decoded(self) -> np.ndarray:
        from transformers.audio_utils import get_audio_filetype, load_audio

        with _opened(self.source, "an array") as file:
            if (wav := _wav_header(file)) and wav.rate == self.rate:
                return wav.samples(file)
            file.seek(0)
            data = file.read()
        try:
            return load_audio(base64.b64encode(data).decode(), self.rate, backend=self.backend)
        except ImportError as error:
            if wav:
                need = f"has the sampling rate {wav.rate}, and the processor takes {self.rate}; resampling"
            else:
                try:
                    need = f"is not plain PCM in a WAV file; decoding this {get_audio_filetype(data)} file"
                except ValueError:
                    raise BadMediumError(_unknown(self.source, "a sound in a known format")) from None
            raise BadMediumError(f"{need} needs a library ({describe(error)})") from None

    def _checked(self, given: Any) -> np.ndarray:
        if isinstance(given, torch.Tensor):
            given = given.detach().cpu().to(torch.float32 if given.dtype == torch.bfloat16 else given.dtype)
        samples = np.asarray(given)
        if not samples.size:
            raise BadMediumError("is empty")
        if samples.ndim != 1:
            raise BadMediumError(f"is an array of shape {list(samples.shape)}; give one channel, with one axis")
        if samples.dtype.kind != "f":
            raise BadMediumError(f"is an array of {samples.dtype}; give floats from -1 to 1")
        _require_seconds(len(samples) / self.rate)
        if not np.isfinite(samples).all():
            raise BadMediumError("holds NaN or infinity")
        return samples


@dataclass(frozen=True)
class _Wav:
    """The header of a WAV file of integers, which needs no library to decode."""

    rate: int
    channels: int
    width: int  # bytes in a sample
    frames: int

    def samples(self, file: BinaryIO) -> np.ndarray:
        """From the start of the data, scaled and mixed down as `load_audio` does."""
        data = np.frombuffer(file.read(self.frames * self.channels * self.width), np.uint8).reshape(-1, self.width)
        wide = np.zeros((len(data), 4), np.uint8)
        wide[:, 4 - self.width :] = data ^ 0x80 if self.width == 1 else data  # only 8-bit samples are unsigned
        return (wide.view("<i4").astype(np.float32) / (1 << 31)).reshape(-1, self.channels).mean(1)


def _wav_header(file: BinaryIO) -> _Wav | None:
    """None for any other kind of file. Leaves the file at the start of its data."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        with wave.open(file, "rb") as reader:
            channels, width, rate, frames, *_ = reader.getparams()
    except (wave.Error, EOFError):
        return None
    if not rate or width > 4:
        return None
    present = (size - file.tell()) // (channels * width)
    if (frames + 1) * channels * width > _UNKNOWN_LENGTH:
        frames = present
    _require_seconds(frames / rate)
    if present < frames:  # decoders read what there is, without complaint
        raise BadMediumError(f"is truncated: it holds {present:,} of its {frames:,} samples")
    return _Wav(rate, channels, width, frames)


def _require_seconds(seconds: float) -> None:
    if seconds < MIN_SECONDS:
        raise BadMediumError(f"lasts {seconds:.3f} seconds, and the least is {MIN_SECONDS}; pad it with silence")
    if seconds > MAX_SECONDS:
        raise BadMediumError(f"lasts {seconds:,.0f} seconds, and the limit is {MAX_SECONDS:,}; split it")


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def _is_url(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def _unknown(source: Any, what: str) -> str:
    if isinstance(source, str) and not (_is_url(source) or os.path.isfile(source) or source.startswith("data:")):
        return f"is {_short(source)}, which is neither a file nor the base64 of {what}"
    return f"is damaged, or is not {what}"


def _short(source: Any) -> str:
    return repr(source) if isinstance(source, str) and len(source) < 200 else reprlib.repr(source)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (BadMediumError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        library = "pillow" if error.name == "PIL" else error.name
        raise BadMediumError(f"needs a library that is not installed; run `pip install {library}`") from None
    except Exception as error:  # decoders object with errors of many types
        raise BadMediumError(f"cannot be read ({describe(error)})") from None


def _opened(source: Any, decoded: str) -> BinaryIO:
    """The file that a path, bytes, base64, a data URL or an http(s) URL stands for."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and os.path.isfile(source)):
        if not os.path.isfile(source):
            raise BadMediumError(f"is {_short(os.fspath(source))}, and there is no such file")
        require_bytes(os.path.getsize(source))
        return open(source, "rb")
    if _is_url(source):
        return downloaded(source, MAX_BYTES)
    if isinstance(source, str | Base64):
        source = _from_base64(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        kind = "a dict" if isinstance(source, Mapping) else f"of type {type(source).__name__}"
        raise BadMediumError(f"is {kind}; give {decoded}, a path, bytes, base64 or a URL")
    require_bytes(len(source))
    return io.BytesIO(source)


def _from_base64(source: str | Base64) -> bytes:
    text = source.text if isinstance(source, Base64) else source
    is_stated = isinstance(source, Base64) or text.startswith("data:")
    text = text.partition(",")[2] if text.startswith("data:") else text
    require_bytes(len(text) * 3 // 4)
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        problem = "is not valid base64" if is_stated else f"is {_short(text)}, and there is no such file"
        raise BadMediumError(problem) from None


def downloaded(url: str, limit: int) -> BinaryIO:
    """transformers' loaders would download any size, and decode it before its header could be checked."""
    file = io.BytesIO()
    with httpx.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT) as response:
        if not response.is_success:
            raise BadMediumError(f"is {_short(url)}, for which the server answers {response.status_code}")
        require_bytes(int(response.headers.get("content-length", 0)), limit)
        for piece in response.iter_bytes():
            require_bytes(file.tell() + len(piece), limit)
            file.write(piece)
    file.seek(0)
    return file


def require_bytes(count: int, limit: int | None = None) -> None:
    if count > (limit := limit or MAX_BYTES):
        raise TooLargeError(f"has more than {limit:,} bytes, which is the limit for a file")
