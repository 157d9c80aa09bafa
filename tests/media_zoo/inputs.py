"""Requests for `generate`, as a processor would give them."""

import inspect

import torch
from torch.nn.functional import pad

from .core import END, PLACEHOLDER, RESERVED, START, VIDEO
from .media import medium, video

_PER_TOKEN = set(
    """input_ids attention_mask token_type_ids mm_token_type_ids moe_mm_token_type_ids
    image_embeds_position_mask cross_attention_mask bbox""".split()
)
# These have a text prompt, but no place in it for the medium.
_NO_PLACEHOLDER = ("blip", "evolla", "git", "udop", "voxtral_realtime")


def per_token(model_type):
    """Return the names of the inputs that run along the prompt."""
    # Phi-4 has an input of the same name, which runs along the patches.
    return _PER_TOKEN | {"image_attention_mask"} if model_type == "idefics" else _PER_TOKEN


def _question(number):
    if number == 0:
        return [41, 305, 99, 412, 8]
    generator = torch.Generator().manual_seed(number)
    return torch.randint(3, RESERVED, (5 + 3 * number,), generator=generator).tolist()


def _prompt(model_type, model, span, question):
    """Return the inputs that have an entry for each token."""
    ids = torch.tensor([[1, 17, 230, *([START, *span, END] if span else []), *_question(question)]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    image = (ids == PLACEHOLDER).long()
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = image + 2 * (ids == VIDEO)
    match model_type:
        case "gemma3" | "shieldgemma2":  # An image's tokens see each other in both directions.
            inputs["token_type_ids"] = image
        case "paligemma":  # So does the whole prompt, which has type 0.
            inputs["token_type_ids"] = torch.zeros_like(ids)
        case "ernie4_5_vl_moe":  # The image's experts also take the tokens that enclose it.
            inputs["moe_mm_token_type_ids"] = (ids >= PLACEHOLDER).long()
        case "kosmos-2" | "kosmos-2.5":
            inputs["image_embeds_position_mask"] = image
        case "idefics":  # Tokens attend to the image from its placeholder on.
            inputs["image_attention_mask"] = image.cumsum(1)[..., None]
        case "mllama":
            inputs["cross_attention_mask"] = image.cumsum(1)[..., None, None] * torch.tensor([1, 0, 0, 0])
        case "udop":
            inputs["bbox"] = ids[..., None] / 1024 + torch.tensor([0, 0, 0.1, 0.1])
    return inputs


def _to(model, inputs):
    return {name: value.to(model.device) for name, value in inputs.items()}


def sample_inputs(model_type, model, seed=0, *, question=0):
    """Return one request. The seed picks the image, sound or source, and `question` the text after the medium.

    Each question is three tokens longer than the one before, and a source text grows likewise.
    Types that take no text, such as Whisper, ignore `question`.
    """
    generator = torch.Generator().manual_seed(seed)
    count, inputs = medium(model_type, model.config, generator)
    if not inputs:
        source = torch.randint(3, PLACEHOLDER, (1, 13 + 3 * question), generator=generator)
        inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
    elif count or model_type in _NO_PLACEHOLDER:
        token = VIDEO if model_type == "instructblipvideo" else PLACEHOLDER
        inputs |= _prompt(model_type, model, [token] * count, question)
    return _to(model, inputs)


def sample_video(model_type, model, seed=0, *, question=0):
    """Return one request about a video, for a type of `VIDEO_TYPES`."""
    span, inputs = video(model_type, torch.Generator().manual_seed(seed))
    return _to(model, inputs | _prompt(model_type, model, span, question))


def batched(model_type, model, requests):
    """Join requests into one batch: prompts are padded on the left, and source texts on the right.

    In stock `generate`, padding changes the logits of kosmos-2, kosmos-2.5, llama4, minimax_m3_vl, udop and
    voxtral_realtime, and those of hunyuan_vl depend on the row.
    """
    batch = {}
    for name in dict.fromkeys(name for request in requests for name in request):
        values = [request[name] for request in requests if name in request]
        if name in per_token(model_type):
            length = max(value.shape[1] for value in values)
            for row, value in enumerate(values):
                gap = length - value.shape[1]
                sides = (0, gap) if model.config.is_encoder_decoder else (gap, 0)
                values[row] = pad(value, (0, 0) * (value.ndim - 2) + sides)
        # MiniCPM lays the patches of all images side by side in one strip.
        batch[name] = torch.cat(values, -1 if name == "pixel_values" and model_type.startswith("minicpm") else 0)
    return batch
