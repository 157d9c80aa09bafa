"""One image or sound for each model type."""

import torch

from .core import FRAMES, MELS, PATCH, SIDE


def medium(model_type, generator):
    """Return how many placeholder tokens one image or sound takes, and its tensors."""

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    rows, columns = 4, 6  # Patches, for the towers that take any shape.
    patches, height, width = rows * columns, rows * PATCH, columns * PATCH
    match model_type:
        case "llava" | "paligemma":
            return 16, {"pixel_values": noise(1, 3, SIDE, SIDE)}
        case "gemma3" | "internvl":
            return 4, {"pixel_values": noise(1, 3, SIDE, SIDE)}
        case (
            "llava_next" | "llava_onevision"
        ):  # A thumbnail, two tiles side by side, and a newline after each of their four rows.
            return 52, {"pixel_values": noise(1, 3, 3, SIDE, SIDE), "image_sizes": torch.tensor([[SIDE, 2 * SIDE]])}
        case "idefics3" | "smolvlm":
            mask = torch.ones(1, 1, SIDE, SIDE, dtype=torch.bool)
            return 4, {"pixel_values": noise(1, 1, 3, SIDE, SIDE), "pixel_attention_mask": mask}
        case "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_5":  # A patch spans two frames.
            grid = torch.tensor([[1, rows, columns]])
            return patches // 4, {"pixel_values": noise(patches, 2 * 3 * PATCH**2), "image_grid_thw": grid}
        case "mistral3":
            sizes = torch.tensor([[height, width]])
            return patches // 4, {"pixel_values": noise(1, 3, height, width), "image_sizes": sizes}
        case "lfm2_vl":
            return patches // 4, {
                "pixel_values": noise(1, patches, 3 * PATCH**2),
                "spatial_shapes": torch.tensor([[rows, columns]]),
                "pixel_attention_mask": torch.ones(1, patches, dtype=torch.long),
            }
        case "qwen2_audio":
            mask = torch.ones(1, FRAMES, dtype=torch.long)
            return FRAMES // 4, {"input_features": noise(1, MELS, FRAMES), "feature_attention_mask": mask}
        case "whisper":
            return 0, {"input_features": noise(1, MELS, FRAMES)}
    raise KeyError(model_type)
