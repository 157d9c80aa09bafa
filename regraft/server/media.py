"""The pictures and sounds of one request. They reach the engine decoded, so it never sees a path or a URL."""

import base64
import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from regraft.errors import describe
from regraft.server import settings
from regraft.server.errors import ApiError
from regraft.server.protocol import AudioPart, ImagePart
from regraft.text import media

_DATA_URL = re.compile(r"data:[^,]{0,128};base64,", re.IGNORECASE)
# Some of the libraries' other formats run a program, or are playlists that name files and URLs.
_PICTURE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SOUND_OPTIONS = {"format_whitelist": "wav,mp3,flac,ogg,aac,mov,matroska", "protocol_whitelist": "none"}
_LOW_DETAIL = 512, 512


class MediaReader:
    """Counts what it reads against the limits for a request."""

    def __init__(self, options: settings.Settings, processor: Any) -> None:
        self._options, self._processor = options, processor
        self._count = self._pixels = 0
        self._seconds = 0.0

    def read(self, part: ImagePart | AudioPart) -> dict[str, Any]:
        """A content part in transformers' format."""
        if (count := self._count + 1) > settings.MAX_MEDIA:
            raise _too_large(f"{settings.MAX_MEDIA} pictures and sounds")
        self._count = count
        if isinstance(part, AudioPart):
            return {"type": "audio", "audio": self.sound(_from_base64(part.input_audio.data))}
        if getattr(self._processor, "image_processor", None) is None:
            reason = getattr(self._processor, "reason", "it has no image processor")
            raise ApiError(400, f"This model takes no pictures, as {reason}.", "messages")
        return {"type": "image", "image": self._picture(self._file(part.image_url.url), part.image_url.detail)}

    @property
    def sampling_rate(self) -> int:
        readers = (getattr(self._processor, name, None) for name in ("audio_processor", "feature_extractor"))
        rates = (getattr(reader, "sampling_rate", None) for reader in (*readers, self._processor))
        if (rate := next(filter(None, rates), None)) is None:
            raise ApiError(400, "This model takes no sound.", "model")
        return rate

    def sound(self, data: bytes) -> np.ndarray:
        """One channel at the processor's rate. A small file may hold hours, so it is measured as it is decoded."""
        rate, parts = self.sampling_rate, []
        import av

        try:
            with av.open(io.BytesIO(data), "r", container_options=_SOUND_OPTIONS, metadata_errors="ignore") as file:
                resampler = av.AudioResampler("fltp", rate=rate)
                for frame in file.decode(audio=0):
                    self._seconds += frame.samples / frame.sample_rate
                    if self._seconds > settings.MAX_SECONDS:
                        raise _too_large(f"{settings.MAX_SECONDS:,} seconds of sound")
                    parts += [_mono(each) for each in resampler.resample(frame)]
                parts += [_mono(each) for each in resampler.resample(None)]
        except (av.FFmpegError, ValueError, IndexError, ZeroDivisionError):
            raise ApiError(400, "The sound is damaged, or is not WAV, MP3, FLAC, Ogg, AAC, MP4 or WebM.") from None
        if sum(map(len, parts)) < media.MIN_SECONDS * rate:
            raise ApiError(400, f"The sound is shorter than {media.MIN_SECONDS} seconds.", code="audio_too_short")
        return np.concatenate(parts)

    def _picture(self, data: bytes, detail: str | None) -> Any:
        from PIL import Image

        too_large = _too_large(f"{settings.MAX_PIXELS:,} pixels in its pictures")
        try:
            with Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS) as header:
                self._pixels += header.width * header.height
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise too_large from None
        except (OSError, ValueError):
            raise ApiError(400, "A picture is damaged, or is not PNG, JPEG, WebP or GIF.", "messages") from None
        if self._pixels > settings.MAX_PIXELS:
            raise too_large
        try:
            picture, _ = media.Picture(data).load()
        except media.BadMediumError as error:
            raise ApiError(400, f"A picture {error}.", "messages") from None
        if detail == "low":
            picture.thumbnail(_LOW_DETAIL)
        return picture

    def _file(self, url: str) -> bytes:
        if start := _DATA_URL.match(url):
            return _from_base64(url[start.end() :])
        options, limit = self._options, self._options.max_body_bytes
        try:
            if options.allow_media_urls and url.startswith(("http://", "https://")):
                return media.downloaded(url, limit).read()
            if options.media_folder is not None and url.startswith("file://"):
                path = Path(url2pathname(urlsplit(url).path)).resolve()
                if not (path.is_relative_to(Path(options.media_folder).resolve()) and path.is_file()):
                    raise ApiError(400, "A picture's path is not that of a file in the server's media folder.")
                media.require_bytes(path.stat().st_size, limit)
                return path.read_bytes()
        except ApiError:
            raise
        except media.TooLargeError:
            raise _too_large(f"{limit:,} bytes in a picture") from None
        except Exception as error:  # HTTP clients and file systems have many
            raise ApiError(400, f"A picture cannot be read ({describe(error)}).", "messages") from None
        raise ApiError(
            400,
            "A picture must be a data URL in base64. The server fetches a URL only under its option allow_media_urls, "
            "and reads a file:// URL only under media_folder.",
            "messages",
            "invalid_image_url",
        )


def _mono(frame: Any) -> np.ndarray:
    return np.mean([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes], axis=0)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ApiError(400, "A picture or a sound is not valid base64.", "messages") from None


def _too_large(limit: str) -> ApiError:
    return ApiError(413, f"A request may have up to {limit}.", code="request_too_large")
