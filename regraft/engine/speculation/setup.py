"""Makes the proposer that an engine's options ask for."""

from typing import Any

from regraft.adapter.adapted import Adapted
from regraft.adapter.paged_model import PagedModel
from regraft.engine.speculation.choices import Draft, Medusa
from regraft.engine.speculation.draft import DraftProposer
from regraft.engine.speculation.medusa import MedusaProposer
from regraft.engine.speculation.ngram import NgramProposer
from regraft.engine.speculation.proposer import Proposer
from regraft.errors import UnsupportedModelError

DRAFT_CACHE_TOKENS = 1 << 15


def make_proposer(choice: Any, adapted: Adapted, max_length: int, cache_tokens: int | None) -> Proposer | None:
    if choice is None:
        return None
    model = adapted.model
    if not isinstance(model, PagedModel) or not model.has_head:
        cause = adapted.reason or "it has no language-model head"
        raise UnsupportedModelError(f"Speculation needs a paged language model, and here {cause}. Leave it out.")
    if isinstance(choice, Draft):
        return DraftProposer(choice, adapted, max_length, cache_tokens or DRAFT_CACHE_TOKENS)
    if isinstance(choice, Medusa):
        return MedusaProposer(choice, adapted, model.append_head_input())
    return NgramProposer()
