import dataclasses
import re

import pytest
import torch
import transformers

import regraft
from regraft.cli import messages
from regraft.cli.options import Decoding
from tests.saved import save_checkpoint
from tests.zoo import tiny_model


def user(text):
    return {"role": "user", "content": text}


def test_generate_prints_the_engines_text(run, checkpoint, engine):
    prompt = "[bold]the[/red] {cat} %s $HOME"
    outcome = run("generate", checkpoint, prompt, "-n", 12, "-t", 0.8, "--seed", 3, "--top-k", 20)
    expected = engine.generate(prompt, max_new_tokens=12, temperature=0.8, seed=3, top_k=20).text
    assert outcome == (0, expected + "\n", "")


def test_generate_uses_the_template_when_asked(run, checkpoint, engine):
    expected = engine.chat([{"role": "system", "content": "Be brief"}, user("cat")], max_new_tokens=8).text
    assert run("generate", checkpoint, "cat", "--system", "Be brief", "-n", 8).out == expected + "\n"


def test_options_that_are_not_given_are_left_to_the_checkpoint():
    assert Decoding().sampling() == regraft.Sampling()


@pytest.mark.parametrize("command", [[], ["generate"], ["chat"], ["check"], ["bench"]])
def test_help(run, command):
    outcome = run(*command, "--help")
    assert outcome.status == 0
    assert outcome.out.startswith(" ".join(["Usage: regraft", *command]))


def test_version(run):
    assert run("--version") == (0, f"regraft {regraft.__version__}\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "either a PROMPT"),
        ([""], 2, "is empty"),
        (["a", "--input", "b"], 2, "either a PROMPT"),
        (["a", "--output", "b"], 2, "need --input"),
        (["a", "--temprature", "1"], 2, "--temperature"),
        (["a", "-n", "many"], 2, "--max-new-tokens"),
        (["a", "[/red]"], 2, "[/red]"),
        (["a", "--top-p", "2"], 1, "top_p must be"),
        (["a", "--dtype", "int3"], 2, "--dtype"),
        (["a", "--device", "moon"], 1, "device must be"),
        (["a b c d e f", "--max-length", "4"], 1, "Cannot use the prompt: it has"),
        (["--input", "no such [/file]"], 1, "Cannot read no such [/file]"),
    ],
)
def test_an_error_is_one_line(refused, checkpoint, arguments, status, cause):
    assert cause in refused("generate", checkpoint, *arguments, status=status)


def test_a_missing_model_is_named(refused, tmp_path):
    assert str(tmp_path / "absent") in refused("generate", tmp_path / "absent", "Hello")


def test_an_unexpected_error_has_a_traceback_only_on_request(run, refused, monkeypatch):
    monkeypatch.setattr("regraft.load", lambda *args, **kwargs: {}["key"])
    assert "REGRAFT_TRACEBACK" in refused("check", "model")
    monkeypatch.setenv("REGRAFT_TRACEBACK", "1")
    with pytest.raises(KeyError):
        run("check", "model")


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    messages.show("a\x1b[2J\tb\r\n")
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n"


def test_chat_keeps_and_clears_the_conversation(run, checkpoint, engine):
    outcome = run("chat", checkpoint, "-n", 6, stdin="the\\\ncat\n\ndog\r\n/clear\ndog\n/exit\nunread\n")
    first = engine.chat([user("the\ncat")], max_new_tokens=6)
    second = engine.chat([user("the\ncat"), first.message, user("dog")], max_new_tokens=6)
    third = engine.chat([user("dog")], max_new_tokens=6)
    assert second.text != third.text
    assert outcome == (0, f"{first.text}\n{second.text}\n{third.text}\n", "")


def test_chat_goes_on_after_a_message_that_is_too_long(run, checkpoint, engine):
    outcome = run("chat", checkpoint, "-n", 4, "--max-length", 40, stdin="x" * 50 + "\ndog\n")
    assert (outcome.status, outcome.out) == (1, engine.chat([user("dog")], max_new_tokens=4).text + "\n")
    assert "/clear" in outcome.err


def test_chat_needs_a_template(refused, tmp_path):
    assert "no chat template" in refused("chat", save_checkpoint(tmp_path, template=None, num_hidden_layers=1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_prints_the_report_and_the_error(run, checkpoint, dtype):
    outcome = run("check", checkpoint, "--dtype", dtype)
    assert (outcome.status, outcome.err) == (0, "")
    assert re.search(rf"mode +paged.*error in {dtype} +mean .*matches transformers", outcome.out, re.DOTALL)
    assert ("transformers' own" in outcome.out) == (dtype == "bfloat16")


@pytest.mark.parametrize("kind", ["encoder", "classifier", "encoder-decoder"])
def test_check_takes_other_kinds_of_model(run, tmp_path, kind):
    torch.manual_seed(0)
    if kind != "encoder-decoder":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model_class = transformers.BertModel if kind == "encoder" else transformers.BertForSequenceClassification
        model = model_class(transformers.BertConfig(vocab_size=99, **sizes))
    else:
        sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=99, **sizes))
    model.save_pretrained(tmp_path)
    outcome = run("check", tmp_path)
    assert outcome.status == 0, outcome.err
    assert "matches transformers" in outcome.out


def test_check_fails_when_the_results_differ(run, checkpoint, monkeypatch):
    def damaged(name, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        model.lm_head.weight.data *= 1.05
        return regraft.wrap(model)

    monkeypatch.setattr("regraft.load", damaged)
    outcome = run("check", checkpoint)
    assert outcome.status == 1
    assert "differs from transformers" in outcome.err
    assert "matches" not in outcome.out


def test_bench_gives_both_sides_the_same_work(run, tmp_path, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=1)
    model.generation_config.eos_token_id = list(range(400))
    model.save_pretrained(tmp_path)
    work = []

    def count(generate, batch, new_tokens):
        result = generate(batch, new_tokens)
        if isinstance(result, torch.Tensor):
            work.append((batch, [result.shape[1] - max(map(len, batch))] * len(result)))
            return 3.0
        assert not any(dataclasses.asdict(each)["cached_tokens"] for each in result)
        work.append((batch, [len(each.token_ids) for each in result]))
        return 1.5

    monkeypatch.setattr("regraft.cli.bench._seconds", count)
    outcome = run("bench", tmp_path, "--prompts", 3, "--prompt-tokens", 40, "--new-tokens", 5)
    assert work[:2] == work[2:]
    assert outcome.out.splitlines()[-1].split() == ["3", "prompts", "10.0", "5.0", "2.0x"]


def test_check_shows_the_fused_step_on_request(run, checkpoint):
    shown = run("check", checkpoint, "--show")
    assert shown.status == 0
    assert "The fused instructions:\n0: " in shown.out
    assert "q_proj.weight" in shown.out
    assert "no recorded step" in run("check", checkpoint, "--show", "--backend", "torch").out
