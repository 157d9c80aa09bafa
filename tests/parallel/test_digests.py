import torch

from regraft.adapter.sharding.digests import CheckpointFiles, weights_digest
from tests.zoo import tiny_model


@torch.no_grad()
def test_one_element_changes_the_digest_of_weights():
    model = tiny_model("llama", num_hidden_layers=1)
    before = weights_digest(model)
    assert weights_digest(tiny_model("llama", num_hidden_layers=1)) == before
    model.model.layers[0].mlp.up_proj.weight[0, 1] += 1e-3
    assert weights_digest(model) != before


def test_one_byte_changes_the_digest_of_files(tmp_path):
    path, data = tmp_path / "model.safetensors", bytearray(1 << 20)
    path.write_bytes(data)
    before, data[700] = CheckpointFiles([path]).digest, 1
    path.write_bytes(data)
    assert CheckpointFiles([path]).digest != before
