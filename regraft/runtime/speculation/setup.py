"""Makes the proposer that an engine's options ask for."""

from typing import NoReturn

from regraft.adapter.mtp import paged_heads
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.cache.manager import Capacity
from regraft.errors import UnsupportedModelError
from regraft.options import Draft, EngineOptions, Medusa, Mtp
from regraft.runtime.speculation.draft import DraftProposer
from regraft.runtime.speculation.medusa import MedusaProposer
from regraft.runtime.speculation.mtp import MtpProposer
from regraft.runtime.speculation.ngram import NgramProposer
from regraft.runtime.speculation.proposer import Proposer

DRAFT_CACHE_TOKENS = 1 << 15


def refuse_speculation(prepared: PreparedModel) -> NoReturn:
    cause = prepared.reason or "it has no language-model head"
    raise UnsupportedModelError(f"Speculation needs a paged language model, and here {cause}. Leave it out.")


def make_proposer(
    options: EngineOptions, prepared: PreparedModel, capacity: Capacity, requests: int, max_length: int
) -> Proposer | None:
    if (choice := options.speculation) is None:
        return None
    model = prepared.model
    if not isinstance(model, PagedModel) or not model.has_head:
        refuse_speculation(prepared)
    if isinstance(choice, Draft) and model.has_source:
        raise UnsupportedModelError('A draft model cannot read an encoder-decoder\'s source. Use speculation="ngram".')
    if isinstance(choice, Draft):
        return DraftProposer(choice, prepared, max_length, options.cache_tokens or DRAFT_CACHE_TOKENS)
    if isinstance(choice, Medusa):
        return MedusaProposer(choice, prepared, model.append_head_input())
    if isinstance(choice, Mtp):
        return MtpProposer(
            paged_heads(choice, prepared, options.quantization), prepared, capacity, requests, max_length
        )
    return NgramProposer(prepared.backend)
