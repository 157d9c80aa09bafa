"""Whether a model's `generate` agrees with its own forward pass, which is what the engine computes.

RoBERTa's numbers the positions in another way, and Moshi's forgets tokens that its forward pass attends to.
"""

from typing import Any

import torch
from transformers import GenerationConfig

from regraft.adapter.check import verify
from regraft.adapter.check.faithfulness import forgetting, unpaged_outputs, wide_twin
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.probe import quiet_about_kernels
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.errors import UnsupportedModelError, describe

_NEW_TOKENS = 2


@true_float32()
def disagreement(prepared: PreparedModel, rows: int) -> str | None:
    paged = prepared.model
    assert isinstance(paged, PagedModel)
    model = wide_twin(prepared.unpaged, prepared.backend)
    model.generation_config = GenerationConfig()
    try:
        with torch.no_grad(), torch.autocast(prepared.backend.device.type, enabled=False), quiet_about_kernels():
            return verify.on_any_probe(lambda seed: _compare(model, paged, prepared.probe_ids(seed), rows))
    except UnsupportedModelError:
        return "the model's generate gives other logits than its forward pass on one prompt"
    except Exception as error:  # transformers then reports it in its own way
        return f"the model's generate failed on a trial ({describe(error)})"


def _compare(model: Any, paged: PagedModel, ids: torch.Tensor, count: int) -> str | None:
    rows = torch.stack([ids, ids.flip(0)])[torch.arange(count) % 2, :-_NEW_TOKENS]
    options = {"max_new_tokens": _NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(rows, attention_mask=torch.ones_like(rows), synced_gpus=False, **options)
    distinct, which = output.sequences.unique(dim=0, return_inverse=True)
    expected = torch.stack([unpaged_outputs(model, tokens)[-_NEW_TOKENS - 1 : -1] for tokens in distinct])[which]
    for row, logits in zip(expected, torch.stack(output.logits, 1), strict=True):
        verify.require_same_outputs("generate", logits, row, paged.rounded)
    return forgetting(output.get("cache"), paged.mask_specs)
