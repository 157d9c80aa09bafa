import functools

from tests.conform import TOLERANCE
from tests.conform_media import GREEDY, deviation
from tests.engine.harness import assert_idle, paged
from tests.media_zoo import sample_inputs, tiny_model

shared_model = functools.cache(tiny_model)  # for tests that leave it as it is


@functools.cache
def shared_engine(model_type):
    return paged(shared_model(model_type), page_size=4, max_batch_tokens=7)


def request(model_type, seed=0, question=0):
    return sample_inputs(model_type, shared_model(model_type), seed, question=question)


def assert_matches(engine, model, requests, new_tokens=5, given=None, tolerance=TOLERANCE, **options):
    """`given` is what the engine gets in the place of the list of requests."""
    completions = engine.generate(requests if given is None else given, max_new_tokens=new_tokens, **GREEDY, **options)
    for inputs, completion in zip(requests, completions, strict=True):
        assert len(completion.token_ids) == new_tokens
        assert deviation(model, inputs, completion) < tolerance
    assert_idle(engine)
    return completions
