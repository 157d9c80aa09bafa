import pytest

import regraft
from tests.saved import save_checkpoint
from tests.server.harness import serving

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def tiny(checkpoint):
    with regraft.load(checkpoint) as engine:
        engine.model.generation_config.eos_token_id = engine.tokenizer.eos_token_id
        yield engine


@pytest.fixture(scope="module")
def served(tiny):
    with serving(tiny, name="tiny", pooling="mean") as served:
        yield served


@pytest.fixture(scope="module")
def smollm2():
    with regraft.load(SMOLLM2) as engine, serving(engine) as served:
        yield served
