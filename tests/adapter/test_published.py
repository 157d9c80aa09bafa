"""Real checkpoints through `regraft.load`, against transformers in float32."""

import runpy
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, gap

pytestmark = pytest.mark.checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "def area(radius):\n    # Café 東京 🙂, in square metres\n    return"]


# Granite's layers are all alike, and in float32 the 24 of them take a minute to read twice.
@pytest.mark.filterwarnings("ignore:The config of 'ibm-granite")
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (SMOLLM, {}),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", {"num_hidden_layers": 4}),
        ("openai-community/gpt2", {}),
    ],
)
def test_language_models(name, overrides):
    with regraft.load(name, dtype="float32", device="cpu", strict=True, config_overrides=overrides) as engine:
        completions = engine.generate(TEXTS, max_new_tokens=6, **GREEDY)
        score = engine.score(TEXTS[1])
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | overrides
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    for completion in completions:
        assert deviation(stock, completion.prompt_token_ids, completion) < TOLERANCE
    assert deviation(stock, completions[1].prompt_token_ids[:1], score, greedy=False) < TOLERANCE


@pytest.mark.skipif(sys.platform != "linux", reason="other allocators keep freed memory")
def test_scoring_a_long_text_never_holds_all_logits():
    """Two layers are enough, since the logits are what is measured."""
    with pytest.warns(UserWarning, match="The config of"):
        engine = regraft.load(SMOLLM, device="cpu", config_overrides={"num_hidden_layers": 2})
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    assert len(engine.score(list(range(8000))).logprobs) == 7999
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    assert peak - before < 200 << 20  # all logits are 1.6 GB


def test_minilm():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "word " * 200]
    engine, stock = regraft.load(name, device="cpu", strict=True), transformers.AutoModel.from_pretrained(name)
    batch = engine.tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states, mask = stock(**batch).last_hidden_state, batch["attention_mask"][..., None]
    for given in (texts, batch):
        assert gap(engine.embed(given, "mean"), (states * mask).sum(1) / mask.sum(1)) < 1e-4
    assert gap(engine.embed(texts, "first"), states[:, 0]) < 1e-4


def test_flan_t5():
    name, text = "google/flan-t5-small", "translate English to German: The house is small."
    engine = regraft.load(name, device="cpu", strict=True)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    out = stock.generate(
        **engine.tokenizer(text, return_tensors="pt"),
        max_new_tokens=20,
        output_logits=True,
        return_dict_in_generate=True,
    )
    completion = engine.generate(text, **GREEDY)
    assert (completion.token_ids, completion.finish_reason) == (out.sequences[0, 1:].tolist(), "eos")
    assert completion.text == engine.tokenizer.decode(out.sequences[0], skip_special_tokens=True)
    assert gap(completion.logprobs, torch.cat(out.logits).log_softmax(-1).amax(-1)) < TOLERANCE
    assert "".join(piece.text for piece in engine.stream(text)) == completion.text


def test_the_pass_key_example(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pass_key.py"))
    example["main"]([SMOLLM, "--tokens", "120", "--dtype", "float32", "--transformers"])
    ours, theirs = capsys.readouterr().out.splitlines()
    assert "found" in ours
    assert ours.split(" s: ")[1] == theirs.split(" s: ")[1]
