"""Media, sources and beams on the Triton kernels, with recorded steps and graphs."""

import pytest

from tests.engine.harness import ids
from tests.gpu.harness import executor_of, on_triton, reference, shared_engine
from tests.media.harness import assert_matches, request, shared_model
from tests.sampling.test_beams import assert_same


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3", "t5", "bart"])
def test_matches_the_models_own_forward_pass(model_type):
    engine = on_triton(model := shared_model(model_type))
    assert_matches(engine, model, [request(model_type), request(model_type, 1)], new_tokens=3)
    replays = executor_of(engine)._replays
    assert all(hasattr(replay, "run") for replay in replays.values()), replays
    assert executor_of(engine).replay(True).has_graphs


def test_beams():
    assert_same(shared_engine("llama"), reference("llama"), [ids(5)], num_beams=2, max_new_tokens=3)
