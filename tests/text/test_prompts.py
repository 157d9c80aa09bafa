import math

import numpy as np
import pytest
import torch

from regraft.errors import RequestError
from regraft.text.prompts import ModelLimits, Prompt, PromptReader, refuse
from tests.text.toy_tokenizers import BOS, byte_level

TOKENIZER = byte_level()
READER = PromptReader(TOKENIZER, ModelLimits(len(TOKENIZER), 4))
TEXTS = ["the cat sat on the mat", "dog"]
IDS = [TOKENIZER.encode(text) for text in TEXTS]


class Column:
    """Like a filtered pandas Series: indexing goes by label, iteration by position."""

    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)

    def __getitem__(self, label):
        raise KeyError(label)


def ids_of(prompts, **options):
    read, single = READER.read(prompts, **options)
    assert all(type(token) is int for prompt in read for token in prompt.token_ids)
    return [prompt.token_ids for prompt in read], single


def test_every_form_of_one_prompt():
    ids = IDS[0]
    arrays = [torch.tensor(ids), np.array(ids, dtype=np.uint16)]
    for prompt in [TEXTS[0], np.str_(TEXTS[0]), ids, tuple(ids), *arrays, *map(list, arrays), TOKENIZER(TEXTS[0])]:
        assert ids_of(prompt) == ([ids], True)


def test_every_form_of_many_prompts():
    forms = [TEXTS, iter(TEXTS), Column(TEXTS), np.array(TEXTS), np.array(TEXTS, dtype=object), IDS, [TEXTS[0], IDS[1]]]
    forms += [[TOKENIZER(text, return_tensors=kind) for text in TEXTS] for kind in (None, "pt")]
    forms += [[torch.tensor([ids]) for ids in IDS], TOKENIZER(TEXTS)]
    for side in ("left", "right"):
        forms += [TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors=kind) for kind in (None, "pt", "np")]
    for prompts in forms:
        assert ids_of(prompts) == (IDS, False)
    assert ids_of(torch.tensor([[1, 2]])) == ([[1, 2]], False)
    assert ids_of([]) == ([], False)


def test_special_tokens_are_added_to_text_only():
    assert IDS[1][0] == BOS
    assert ids_of(["dog", [5]]) == ([IDS[1], [5]], False)
    assert ids_of("dog", add_special_tokens=False) == ([IDS[1][1:]], True)
    assert ids_of(["", []], add_special_tokens=False, allow_empty=True) == ([[], []], False)


def test_embeddings():
    batch = torch.arange(24.0).view(2, 3, 4).requires_grad_()
    for form in (batch[0], batch[0].detach().numpy()):
        (prompt,), single = READER.read(form)
        assert (single, len(prompt), prompt.token_ids, prompt.embeddings.requires_grad) == (True, 3, [], False)
        assert prompt.embeddings.data_ptr() != batch.data_ptr()
    prompts, single = READER.read({"inputs_embeds": batch, "attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]])})
    assert not single
    assert torch.equal(prompts[0].embeddings, batch[0, 1:])
    assert torch.equal(prompts[1].embeddings, batch[1])


BAD = [
    ("", "empty"),
    ([], "empty"),
    (torch.tensor([]), "empty"),
    ({"input_ids": [1], "attention_mask": [0]}, "empty"),
    (math.nan, "nan (float)"),
    (None, "None"),
    (b"dog", "bytes"),
    ("a\ud800", "Unicode"),
    ([1, -1], "id -1 at position 1"),
    ([len(TOKENIZER)], "outside"),
    ([1, 2.5], "2.5"),
    ([True], "True"),
    (torch.tensor([True]), "True"),
    (torch.tensor([1.0, 2.0]), "as integers"),
    (torch.zeros(3, 5), "[tokens, 4]"),
    (torch.full((3, 4), math.nan), "NaN"),
    ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask"),
    ({"input_ids": [[1], [2]]}, "batch of 2"),
    ({"text": "dog"}, "no input_ids"),
    ({"role": "user", "content": "dog"}, "engine.chat"),
    ([{"role": "user", "content": "dog"}], "engine.chat"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_prompt_is_replaced_by_its_cause(bad, cause):
    (first, middle, last), _ = READER.read(Column([TEXTS[0], bad, TEXTS[1]]))
    assert [first.token_ids, last.token_ids] == IDS
    assert cause in middle


def test_text_needs_a_tokenizer():
    (text, ids), _ = PromptReader(None, ModelLimits(9, 4)).read(["dog", [1]])
    assert "no tokenizer" in text
    assert isinstance(ids, Prompt)


def test_collections_that_iterate_wrongly_are_refused():
    table = Column(["the name of a column"])
    table.columns = table.values
    for prompts, message in [({"a", "b"}, "no order"), (table, "Give the column")]:
        with pytest.raises(RequestError, match=message):
            READER.read(prompts)


def test_one_short_error_lists_all_indices():
    refuse({})
    with pytest.raises(RequestError, match=r"^Prompts 0, 2, .* and 4990 more: it is empty\.\nPrompt 1: ") as caught:
        refuse({index: f"id {index} is bad" if index % 2 else "it is empty" for index in reversed(range(10_000))})
    assert caught.value.indices == list(range(10_000))
    assert len(str(caught.value)) < 400
