"""Every architecture against its own forward pass.

Each type is held to its row in docs/models.md, and the totals are asserted on that table, so that the types can run in
any process and order. `python -m tests.conform --write` brings the table up to date.
"""

import pytest
import torch

import regraft
from tests.conform import MODEL_TYPES, TABLE_END, TABLE_START, TOLERANCE, Verdict, check, read_table, write_table
from tests.zoo import OWN_GENERATION, model_types, tiny_model

CORE_TYPES = "llama qwen3 mistral gpt2 gemma gemma2 gemma3_text granitemoe mixtral gpt_oss jamba mamba"
RECURRENT_TYPES = "granitemoehybrid bamba falcon_h1 nemotron_h zamba2 qwen3_next qwen3_5 lfm2"


@pytest.fixture(scope="module")
def table():
    return read_table()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_matches_and_is_served_as_documented(model_type, table):
    verdict = check(model_type)
    assert verdict.error < TOLERANCE
    documented = table[model_type]
    assert verdict.mode in ("paged", documented.mode), verdict.reason
    assert verdict.replayed >= documented.replayed
    assert verdict.batch_invariant >= documented.batch_invariant


@pytest.mark.parametrize("model_type", CORE_TYPES.split())
def test_matches_on_the_torch_backend(model_type):
    verdict = check(model_type, seed=1, backend="torch")
    assert verdict.error < TOLERANCE
    assert verdict.mode == "paged", verdict.reason


@pytest.mark.parametrize("model_type", OWN_GENERATION)
def test_follows_a_generate_that_departs_from_the_forward_pass(model_type):
    model, prompts = tiny_model(model_type), [list(range(5, 5 + length)) for length in (2, 9)]
    with pytest.warns(UserWarning, match="fallback"), regraft.wrap(model) as engine:
        completions = engine.generate(prompts, max_new_tokens=4, temperature=0, logprobs=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        stock = model.generate(
            torch.tensor([prompt]), max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        logprobs, tokens = torch.cat(stock.logits).log_softmax(-1).max(-1)
        assert list(completion.token_ids) == tokens.tolist()
        assert list(completion.logprobs) == pytest.approx(logprobs.tolist(), abs=TOLERANCE)


def test_no_type_is_missing_wrong_or_raising(table):
    assert list(table) == MODEL_TYPES == model_types()
    assert {name: row.mode for name, row in table.items() if row.mode not in ("paged", "fallback")} == {}


def test_enough_types_are_paged(table):
    paged = {name for name, row in table.items() if row.mode == "paged"}
    assert paged >= {*CORE_TYPES.split(), *RECURRENT_TYPES.split()}
    assert len(paged) >= 190


def test_enough_types_are_replayed(table):
    assert sum(row.replayed for row in table.values()) >= 180


def test_writing_the_table_keeps_the_page_and_escapes_reasons(tmp_path):
    page = tmp_path / "models.md"
    page.write_text(f"before\n{TABLE_START}\nstale\n{TABLE_END}\nafter\n")
    write_table({"a": Verdict("paged", True, True), "b-c": Verdict("fallback", reason="x | <y>\nz")}, page)
    text = page.read_text()
    assert text.startswith("before\n")
    assert text.endswith("\nafter\n")
    assert "stale" not in text
    assert r"| x \| \<y> z |" in text
    assert "Of 2 types, 1 are paged and 1 fall back; 1 are replayed and 1 batch-invariant." in text
    assert read_table(page) == {"a": Verdict("paged", True, True), "b-c": Verdict("fallback")}
