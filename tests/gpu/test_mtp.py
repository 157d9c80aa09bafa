from tests.engine.harness import assert_matches, ids
from tests.gpu.harness import SMALL, executor_of, on_triton
from tests.runtime.mtp_checkpoints import assert_stock_proposals, save_with_heads, stock_heads, watch_proposals


def test_prediction_heads_are_replayed_and_propose_what_transformers_does(tmp_path, monkeypatch):
    model = save_with_heads(tmp_path, "llama", 2, gain=0.01, num_mtp_layers=2, **SMALL["llama"])
    engine = on_triton(model, speculation="mtp")
    seen = watch_proposals(engine, monkeypatch)
    assert_matches(engine, model, [ids(6)], new_tokens=6)
    assert engine.stats.accepted_tokens
    assert_stock_proposals(model, stock_heads(model), seen)
    assert all(replay.has_graphs for replay in executor_of(engine)._replays.values())
    for head in engine._loop.stepper._proposer._heads:
        assert all(replay.has_graphs for replay in head.executor._replays.values())
