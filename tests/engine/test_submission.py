import asyncio
import re
from pathlib import Path

import pytest
import torch

import regraft
from tests.engine.harness import assert_idle, ids, shared_engine
from tests.zoo import tiny_model


def test_requests_of_all_kinds_share_a_submission_and_more_may_join():
    engine = shared_engine("llama")
    builder = engine.request_builder()
    (first,), _ = builder.generate(ids(5), max_new_tokens=3)
    (score,), _ = builder.score(ids(4))
    (late,) = builder.embed([ids(3)], "mean")
    ended = []
    with engine.submit([first, score]) as submission:
        for request, _ in submission:
            ended.append(request)
            if request is score:
                submission.add([late])
    assert set(ended) == {first, score, late}
    assert first.result().token_ids == engine.generate(ids(5), max_new_tokens=3).token_ids
    assert score.result().logprobs == pytest.approx(engine.score(ids(4)).logprobs, abs=1e-5)
    assert late.result().tolist() == pytest.approx(engine.embed([ids(3)], "mean")[0].tolist(), abs=1e-5)


def test_several_streams_in_one_submission_under_asyncio():
    engine = shared_engine("llama")
    streams = [engine.request_builder().stream(ids(4, seed), max_new_tokens=3 + seed) for seed in range(3)]
    tokens = {request: [] for request in streams}

    async def collect():
        with engine.submit(streams) as submission:
            async for request, piece in submission:
                tokens[request] += (piece or request.last_piece()).token_ids

    asyncio.run(collect())
    assert [len(each) for each in tokens.values()] == [3, 4, 5]
    assert all(each == request.result().token_ids for request, each in tokens.items())


def test_an_error_ends_only_its_own_request():
    def failing(input_ids, scores):
        raise KeyError("mine")

    engine = shared_engine("llama")
    samplings = [regraft.Sampling(logits_processor=failing), regraft.Sampling()]
    (bad, good), _ = engine.request_builder().generate([ids(3), ids(4)], samplings, max_new_tokens=2)
    with engine.submit([bad, good]) as submission:
        assert [update.request for update in submission] == [bad, good]
    assert len(good.result().token_ids) == 2
    with pytest.raises(KeyError, match="mine"):
        bad.result()


def test_cancelling_and_leaving_free_the_cache():
    engine = shared_engine("llama")
    (one, other), _ = engine.request_builder().generate([ids(3), ids(4)], max_new_tokens=50, ignore_eos=True)
    with engine.submit([one, other]) as submission:
        submission.wait(lambda: len(one.generation.token_ids) == 2)
        submission.cancel([one])
        submission.wait(lambda: len(other.generation.token_ids) == 5)
    assert len(one.generation.token_ids) == 2
    assert_idle(engine)
    with pytest.raises(RuntimeError, match="has not ended"):
        other.result()


def test_waiting_for_what_no_request_can_bring_about_raises():
    engine = shared_engine("llama")
    requests, _ = engine.request_builder().generate(ids(3), max_new_tokens=2)
    with engine.submit(requests) as submission, pytest.raises(RuntimeError, match="have ended"):
        submission.wait(lambda: False)


def test_a_request_is_submitted_once():
    engine = shared_engine("llama")
    requests, _ = engine.request_builder().generate(ids(3), max_new_tokens=2)
    with engine.submit(requests) as submission:
        with pytest.raises(regraft.RequestError, match="submitted before"):
            engine.submit(requests)
        assert len(list(submission)) == 1


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "request.md").read_text()
    (code,) = re.findall(r"```python\n(builder = .*?)```", page, re.S)
    printed = []
    exec(
        code, {"engine": shared_engine("llama"), "prompts": [ids(3), ids(4)], "print": lambda *x: printed.append(x[0])}
    )
    assert sorted(printed) == [0, 1]


@pytest.mark.parametrize("steps", [0, 1])
def test_the_other_samples_of_a_prompt_outlive_the_first(steps):
    engine, options = (
        shared_engine("jamba"),
        {"num_return_sequences": 3, "temperature": 1, "seed": 1, "max_new_tokens": 3},
    )
    requests, _ = engine.request_builder().generate(ids(60, seed=7 + steps), **options)
    with pytest.raises(regraft.RequestError, match="split up"):
        engine.submit(requests[1:])
    with engine.submit(requests) as submission:
        submission.wait(lambda: not steps or requests[0].sequence.computed)
        submission.cancel(requests[:1])
        actual = [request.result().token_ids for request, _ in submission]
    assert sorted(actual) == sorted(each.token_ids for each in engine.generate(ids(60, seed=7 + steps), **options)[1:])


def test_a_submission_keeps_its_own_list_of_any_iterable():
    engine = shared_engine("llama")
    listed, _ = engine.request_builder().generate([ids(3), ids(4)], sampling=regraft.Sampling(max_new_tokens=2))
    lazy, _ = engine.request_builder().generate(prompts=[ids(5)], max_new_tokens=2)
    with engine.submit(request for request in lazy) as submission:
        submission.add(listed)
        listed.clear()
        assert len(list(submission)) == 3


def test_only_its_own_submission_cancels_a_request():
    engine = shared_engine("llama")
    requests, _ = engine.request_builder().generate(ids(3), max_new_tokens=2, ignore_eos=True)
    with engine.submit() as own, engine.submit() as other:
        with pytest.raises(regraft.RequestError, match="not in this submission"):
            own.cancel(requests)
        own.add(requests)
        with pytest.raises(regraft.RequestError, match="not in this submission"):
            other.cancel(requests)
        assert [len(request.result().token_ids) for request, _ in own] == [2]


def test_samples_in_any_order_outlive_a_first_that_never_started():
    engine = shared_engine("llama")
    requests, _ = engine.request_builder().generate(ids(3), num_return_sequences=3, temperature=1, max_new_tokens=2)
    with engine.submit(requests[::-1]) as submission:
        submission.cancel(requests[:1])
        assert {request for request, _ in submission} == set(requests[1:])


def test_only_the_engines_own_requests_are_taken():
    engine = shared_engine("llama")
    built = shared_engine("jamba").request_builder().generate(ids(3))
    for wrong in (built[0], built, ["a prompt"]):
        with pytest.raises(regraft.RequestError, match="this engine's request_builder"):
            engine.submit(wrong)


def test_a_submission_takes_up_an_edit_made_after_its_requests():
    model = tiny_model("llama", num_hidden_layers=1)
    engine = regraft.wrap(model)
    (request,), _ = engine.request_builder().score(ids(4))
    model.lm_head.weight.data *= 3
    with engine.submit([request]) as submission:
        list(submission)
    expected = model(torch.tensor([ids(4)])).logits[0].log_softmax(-1)[range(3), ids(4)[1:]]
    assert request.result().logprobs == pytest.approx(expected.tolist(), abs=1e-4)
