"""Every architecture that reads a picture, a sound or a source, held to its row in docs/models.md."""

import pytest
from transformers.models.auto import modeling_auto

from tests.conform import TOLERANCE, read_table
from tests.conform_media import MARKERS, MODEL_TYPES, check
from tests.media_zoo import CORE_TYPES, EXCLUDED
from tests.media_zoo import MODEL_TYPES as BUILT

TABLE = read_table(markers=MARKERS)


@pytest.mark.parametrize("model_type", [each for each in MODEL_TYPES if each not in CORE_TYPES])
def test_matches_and_is_served_as_documented(model_type):
    verdict = check(model_type)
    assert verdict.error < TOLERANCE
    assert verdict.mode in ("paged", TABLE[model_type].mode), verdict.reason
    assert verdict.replayed >= TABLE[model_type].replayed


def test_none_is_wrong_and_two_thirds_are_paged():
    assert list(TABLE) == MODEL_TYPES
    assert {row.mode for row in TABLE.values()} <= {"paged", "fallback", "refused"}
    paged = {name for name, row in TABLE.items() if row.mode == "paged"}
    assert paged >= set(CORE_TYPES)
    assert 3 * len(paged) >= 2 * (len(BUILT) + len(EXCLUDED))


@pytest.mark.parametrize("task", ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"])
def test_the_zoo_has_every_type_or_a_reason(task):
    assert getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").keys() <= {*BUILT, *EXCLUDED}
