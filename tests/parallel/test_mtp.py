import regraft
from tests.runtime.mtp_checkpoints import save_with_heads


def speculating(folder, **options):
    with regraft.load(folder, speculation="mtp", **options) as engine:
        return engine.generate(list(range(20, 41)), max_new_tokens=8).token_ids, engine.stats.accepted_tokens


def test_prediction_heads_share_an_embedding_and_a_head_that_are_split(two, tmp_path):
    save_with_heads(tmp_path, "llama", gain=0.001, num_hidden_layers=1)
    expected = speculating(tmp_path)
    assert expected[1] == 3
    assert two.same(speculating, tmp_path, tensor_parallel=2) == expected
