"""The harness's `regraft` model against its `hf` model."""

import json

import pytest
import torch
import transformers

pytest.importorskip("lm_eval")

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import regraft
from benchmarks.harness import TASKS, write_tasks
from regraft.cli import main
from regraft.integrations.harness import RegraftLM
from tests.engine.harness import unpaged
from tests.saved import save_checkpoint
from tests.text.toy_tokenizers import byte_level

LONG = "the cat sat on the mat, and the dog didn't. Stop! " * 4


@pytest.fixture(autouse=True)
def _offline_datasets(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_tasks(folder, questions=5, shots=1)
    return str(folder)


def ask(model, method, arguments):
    return getattr(model, method)([Instance(method, {}, each, 0) for each in arguments], disable_tqdm=True)


def assert_same_answers(source, length=None, **options):
    ours, theirs = (get_model(name)(pretrained=source, device="cpu", **options) for name in ("regraft", "hf"))
    pairs = [("the cat", " sat"), ("the cat ", "sat"), ("", "the dog"), ("<s>the", " cat"), (LONG, " the mat")]
    actual, expected = (ask(model, "loglikelihood", pairs) for model in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    actual, expected = (ask(model, "loglikelihood_rolling", [("cat",), (LONG,)]) for model in (ours, theirs))
    assert actual == pytest.approx(expected, abs=2e-2)

    (free,) = ask(theirs, "generate_until", [("the cat", {"max_gen_toks": 12})])
    stops = [character for character in free[1:] if character.isascii()][:1]
    wishes = [{"until": stops}, {"repetition_penalty": 2.0, "num_beams": 1}]
    requests = [(text, {"max_gen_toks": 12, **wish, **(length or {})}) for text in ("the cat", LONG) for wish in wishes]
    assert ask(ours, "generate_until", requests) == ask(theirs, "generate_until", requests)


@pytest.mark.parametrize("chat", [False, True])
def test_local_tasks_get_the_same_responses_and_scores(checkpoint, tasks, chat):
    manager = TaskManager(include_path=tasks, include_defaults=False)
    options = {"tasks": list(TASKS), "task_manager": manager, "bootstrap_iters": 0, "apply_chat_template": chat}
    ours, theirs = (
        simple_evaluate(name, {"pretrained": checkpoint}, device="cpu", **options) for name in ("regraft", "hf")
    )
    assert ours["results"] == theirs["results"]
    actual, expected = (
        {task: [each["resps"] for each in run["samples"][task]] for task in TASKS} for run in (ours, theirs)
    )
    torch.testing.assert_close(actual["orchard_choice"], expected["orchard_choice"], atol=5e-3, rtol=0)
    assert actual["orchard_answer"] == expected["orchard_answer"]
    assert any(answer for ((answer,),) in actual["orchard_answer"])


@pytest.mark.parametrize("options", [{}, {"add_bos_token": False}, {"add_bos_token": True, "prefix_token_id": 9}])
def test_requests_at_the_limit_of_length(checkpoint, options):
    assert_same_answers(checkpoint, max_length=32, **options)


@pytest.mark.filterwarnings("ignore:regraft runs")
@pytest.mark.parametrize("model_type", ["gpt2", unpaged("gpt_neo")])
def test_every_position_of_a_table_is_used(tmp_path, model_type):
    name = "n_positions" if model_type == "gpt2" else "max_position_embeddings"
    assert_same_answers(save_checkpoint(tmp_path, model_type, **{name: 32}))


@pytest.mark.filterwarnings("ignore:regraft runs")
def test_an_encoder_decoder(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=285, **sizes)).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    assert_same_answers(str(tmp_path))
    assert_same_answers(str(tmp_path), {"max_length": 10}, max_length=32)


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, 32),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}, 32),
        ("mamba", {}, 2048),
    ],
)
def test_the_default_max_length_is_that_of_hf(tmp_path, model_type, fields, expected):
    lengths = {"max_position_embeddings": 32} if fields else {}
    source = save_checkpoint(tmp_path, model_type, num_hidden_layers=1, **lengths, **fields)
    ours, theirs = (get_model(name)(pretrained=source, device="cpu") for name in ("regraft", "hf"))
    assert ours.max_length == theirs.max_length == expected < ours.engine.max_length
    actual, wanted = (ask(model, "loglikelihood", [(LONG, " the mat")]) for model in (ours, theirs))
    torch.testing.assert_close(actual, wanted, atol=2e-3, rtol=0)


def test_a_small_cache_cuts_no_context_of_its_own_accord(checkpoint):
    small = RegraftLM(checkpoint, cache_tokens=64)
    assert small.max_length == 1024
    assert ask(small, "generate_until", [("the cat", {"max_gen_toks": 2, "top_k": -1})])
    for method, arguments in [("loglikelihood", (LONG, " the")), ("generate_until", (LONG, {"max_gen_toks": 2}))]:
        with pytest.raises(regraft.RequestError, match="Set max_length"):
            ask(small, method, [arguments])
    assert ask(RegraftLM(small.engine, max_length=32), "loglikelihood", [(LONG, " the")])


def test_an_adapter(checkpoint, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), config).save_pretrained(tmp_path)
    assert_same_answers(checkpoint, peft=str(tmp_path), max_length=32)


def test_a_live_model_an_engine_and_seeded_sampling(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    requests = [("the cat", {"max_gen_toks": 8, "temperature": 1.0})] * 3
    answers = []
    for source in (model, regraft.load(checkpoint)):
        torch.manual_seed(0)
        answers.append(ask(RegraftLM(source), "generate_until", requests))
    assert answers[0] == answers[1]
    assert len(set(answers[0])) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"num_beams": 4}, "--model hf"), ({"max_gen_toks": 5000}, "no room"), ({"typical": 1}, "Unknown sampling")],
)
def test_what_a_task_cannot_ask_for(checkpoint, options, cause):
    with pytest.raises(regraft.RequestError, match=cause):
        ask(RegraftLM(checkpoint), "generate_until", [("the cat", options)])


def test_the_command_line(checkpoint, tasks, tmp_path, monkeypatch):
    # Indexing the harness's own thousands of tasks takes longer than all the other tests.
    initialise = TaskManager.__init__
    monkeypatch.setattr(
        TaskManager, "__init__", lambda *args, **more: initialise(*args, **more, include_defaults=False)
    )
    arguments = ["--model", "regraft", "--model_args", f"pretrained={checkpoint},page_size=8", "--include_path", tasks]
    assert main(["eval", *arguments, "--tasks", "orchard_choice", "--output_path", str(tmp_path)]) == 0
    (saved,) = tmp_path.rglob("results_*.json")
    results = json.loads(saved.read_text())
    assert results["config"]["regraft_report"]["mode"] == "paged"
    assert results["n-samples"]["orchard_choice"]["effective"] == 5
