"""POST /v1/audio/transcriptions"""

import math
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from regraft.server import generation
from regraft.server.errors import ApiError, json_response
from regraft.server.media import MediaReader
from regraft.server.protocol import TranscriptionBody
from regraft.server.service import Service

_WINDOW = 30  # seconds, unless the processor states its own
_SEARCHED, _PAUSE = 1 / 3, 0.2  # a cut is at the quietest pause of so many seconds, in that last share of a window
_AT_ONCE = 8  # windows


async def transcribe(service: Service, request: Request, body: TranscriptionBody) -> Response:
    engine, adapter = service.engine, service.adapter_for(body.model)
    reader, processor = MediaReader(service.settings, engine.processor), engine.processor
    if not (engine.model.config.is_encoder_decoder and engine.model.can_generate()):
        raise ApiError(400, "Transcriptions need an encoder-decoder for speech, such as Whisper.", "model")
    rate, samples = reader.sampling_rate, await service.in_thread(reader.sound, await body.file.read())
    longest = getattr(getattr(processor, "feature_extractor", processor), "n_samples", _WINDOW * rate)
    windows, hints = _windows(samples, longest, int(_PAUSE * rate)), _hints(body, processor)

    def inputs_of(group: list[np.ndarray]) -> list[dict[str, Any]]:
        return [{**processor(audio=each, sampling_rate=rate, return_tensors="pt"), **hints} for each in group]

    async def text_of(first: int) -> str:
        inputs = await service.in_thread(inputs_of, windows[first : first + _AT_ONCE])
        fields = {"temperature": body.temperature, "adapter": adapter}
        job = await service.run(request, lambda builder: builder.generate(inputs, **fields)[0])  # type: ignore[arg-type]
        return "".join(completion.text for completion in await job.results())

    texts, later = [(await text_of(0)).lstrip()], range(_AT_ONCE, len(windows), _AT_ONCE)

    async def events() -> AsyncIterator[list[dict[str, Any]]]:
        yield [{"type": "transcript.text.delta", "delta": texts[0]}]
        for first in later:
            texts.append(await text_of(first))
            yield [{"type": "transcript.text.delta", "delta": texts[-1]}]
        yield [{"type": "transcript.text.done", "text": "".join(texts)}]

    if body.stream:
        return generation.event_stream(events())
    text = "".join([*texts, *[await text_of(first) for first in later]])
    if body.response_format == "text":
        return PlainTextResponse(f"{text}\n")
    return json_response({"text": text, "usage": {"type": "duration", "seconds": math.ceil(len(samples) / rate)}})


def _hints(body: TranscriptionBody, processor: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {"language": body.language} if body.language else {}
    if body.prompt:
        if not hasattr(processor, "get_prompt_ids"):
            raise ApiError(400, "This model takes no prompt. Leave it out.", "prompt", "unsupported_parameter")
        try:
            hints["prompt_ids"] = processor.get_prompt_ids(body.prompt, return_tensors="pt")
        except ValueError as error:
            raise ApiError(400, f"Invalid value for 'prompt': {error}", "prompt", "invalid_value") from None
    return hints


def _windows(samples: np.ndarray, longest: int, pause: int) -> list[np.ndarray]:
    windows = []
    while len(samples) > longest:
        end = min(longest, len(samples) - 5 * pause)  # so that the last is not a sliver
        start = end - int(longest * _SEARCHED)
        energy = np.cumsum(np.square(samples[start:end], dtype=np.float64))
        cut = start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        windows.append(samples[:cut])
        samples = samples[cut:]
    return [*windows, samples]
