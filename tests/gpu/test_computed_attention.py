import pytest

from tests.engine.harness import assert_matches, ids
from tests.gpu.harness import on_triton
from tests.zoo import tiny_model

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("deepseek_v32", {"mlp_layer_types": ["dense"], "layer_types": None})],
)
def test_chosen_keys_in_recorded_steps(model_type, options):
    model = tiny_model(model_type, **ONE_LAYER | options)
    with on_triton(model) as engine:
        assert engine.report.replayed
        assert_matches(engine, model, [ids(3), ids(13)], new_tokens=3)
