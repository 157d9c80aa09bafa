"""Requests for `generate`, as a processor would give them."""

import torch
from torch.nn.functional import pad

from .core import END, PATCH, PLACEHOLDER, SIDE, START, VIDEO
from .media import medium

VIDEO_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava_onevision")
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _question(number):
    if number == 0:
        return [41, 305, 99, 412, 8]
    generator = torch.Generator().manual_seed(number)
    return torch.randint(3, 480, (5 + 3 * number,), generator=generator).tolist()


def _prompt(model_type, span, inputs, question):
    ids = torch.tensor([[1, 17, 230, START, *span, END, *_question(question)]])
    inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model_type == "gemma3":  # An image's tokens see each other in both directions.
        inputs["token_type_ids"] = (ids == PLACEHOLDER).long()
    elif model_type == "paligemma":  # So does the whole prompt, which has type 0.
        inputs["token_type_ids"] = torch.zeros_like(ids)
    elif inputs.keys() & {"image_grid_thw", "video_grid_thw"}:  # Patches get positions in three dimensions.
        inputs["mm_token_type_ids"] = (ids == PLACEHOLDER) + 2 * (ids == VIDEO)
    return inputs


def sample_inputs(model_type, model, seed=0, *, question=0):
    """Return one request. The seed picks the image, sound or source, and `question` the text after the medium.

    Each question is three tokens longer than the one before. A source text grows likewise.
    """
    generator = torch.Generator().manual_seed(seed)
    if model_type in ("t5", "bart", "marian"):
        source = torch.randint(3, PLACEHOLDER, (1, 13 + 3 * question), generator=generator)
        inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
    else:
        count, inputs = medium(model_type, generator)
        if count:
            inputs = _prompt(model_type, [PLACEHOLDER] * count, inputs, question)
    return {name: value.to(model.device) for name, value in inputs.items()}


def sample_video(model_type, model, seed=0, *, question=0):
    """Return one request about a video, for a type of `VIDEO_TYPES`."""
    generator = torch.Generator().manual_seed(seed)
    if model_type == "llava_onevision":
        span = [VIDEO] * 13
        inputs = {"pixel_values_videos": torch.randn(1, 3, 3, SIDE, SIDE, generator=generator)}
    else:
        span = [VIDEO] * 12
        pixels = torch.randn(48, 6 * PATCH**2, generator=generator)
        inputs = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[2, 4, 6]])}
        if model_type == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([1.0])
        elif model_type != "qwen2_vl":
            span = [*[VIDEO] * 6, END, 60, 61, START, *[VIDEO] * 6]
    return {name: value.to(model.device) for name, value in _prompt(model_type, span, inputs, question).items()}


def batched(model_type, model, requests):
    """Join requests into one batch: prompts are padded on the left, and source texts on the right."""
    batch = {}
    for name in dict.fromkeys(name for request in requests for name in request):
        values = [request[name] for request in requests if name in request]
        if name in _PER_TOKEN:
            length = max(value.shape[1] for value in values)
            gaps = [length - value.shape[1] for value in values]
            sides = [(0, gap) if model.config.is_encoder_decoder else (gap, 0) for gap in gaps]
            values = [pad(value, side) for value, side in zip(values, sides, strict=True)]
        batch[name] = torch.cat(values)
    return batch
