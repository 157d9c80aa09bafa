"""Checkpoints, quantised weights and adapters on several ranks."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
from regraft.adapter.checkpoint import stored
from regraft.parallel_linear import PackedTensor
from tests.conform import TOLERANCE, deviation
from tests.zoo import tiny_model

PROMPT = list(range(20, 41))
GREEDY = {"max_new_tokens": 5, "temperature": 0, "logprobs": True}
TENSOR, STAGES = {"tensor_parallel": 2}, {"pipeline_parallel": 2}


def weight_bytes(model):
    tensors = (each.weight.data if isinstance(each, PackedTensor) else each for each in model.parameters())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def loaded(source, prompt=PROMPT, **options):
    """The completion, the bytes of weights that this rank holds, and those that it read."""
    read, read_into = [], stored.StoredTensor.read_into

    def counted(self, out):
        read.append(out.nbytes)
        return read_into(self, out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored.StoredTensor, "read_into", counted)
        engine = regraft.load(source, **options)
    with engine:
        with pytest.raises(RuntimeError, match="only one rank's part"):
            engine.model(torch.tensor([prompt]))
        assert engine.report.replayed
        return engine.generate(prompt, **GREEDY), weight_bytes(engine.model), sum(read)


@pytest.mark.parametrize(
    ("model_type", "overrides", "options"),
    [
        ("granitemoe", {"tie_word_embeddings": True, "vocab_size": 509}, TENSOR),
        ("jamba", {}, TENSOR),  # its experts are stored one by one
        ("mixtral", {}, TENSOR | {"expert_parallel": True}),
        ("falcon_h1", {}, TENSOR),  # it computes a buffer that is cut
        ("jamba", {}, STAGES),
        ("granitemoe", {"tie_word_embeddings": True}, STAGES),
    ],
)
def test_each_rank_reads_and_holds_its_part(two, tmp_path, model_type, overrides, options):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    for completion, held, read in two(loaded, tmp_path, **options):
        assert deviation(model, PROMPT, completion) < TOLERANCE
        assert held < 0.6 * weight_bytes(model)
        assert read < 0.6 * weight_bytes(model)


def from_own_folder(folders, **options):
    with pytest.raises(regraft.RankError) as caught:
        regraft.load(folders[torch.distributed.get_rank()], **options)
    return str(caught.value)


@pytest.mark.parametrize("options", [TENSOR, STAGES])
def test_checkpoints_that_differ_only_in_split_tensors_are_refused(two, tmp_path, options):
    model, folders = tiny_model("llama"), [tmp_path / "base", tmp_path / "tuned"]
    for folder in folders:
        model.save_pretrained(folder)
        for layer in model.model.layers:
            layer.self_attn.v_proj.weight.data += 0.01
    assert "different checkpoints" in two.same(from_own_folder, folders, **options)


def tokens_from_own_folder(folders, **options):
    with regraft.load(folders[torch.distributed.get_rank()], **options) as engine:
        return engine.generate([5, 6, 7], max_new_tokens=3, temperature=0).token_ids


def test_each_rank_may_read_a_copy_of_its_own(two, tmp_path):
    model, folders = tiny_model("llama"), [tmp_path / "one", tmp_path / "other"]
    for folder in folders:
        model.save_pretrained(folder)
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)[0, 3:].tolist()
    assert two.same(tokens_from_own_folder, folders, **TENSOR) == expected


def failure(folder, **options):
    with pytest.raises((regraft.CheckpointError, regraft.UnsupportedModelError, regraft.RankError)) as caught:
        regraft.load(folder, **options)
    return str(caught.value)


def test_a_misshapen_tensor_is_named_although_its_slices_would_fit(two, tmp_path):
    tiny_model("llama", num_hidden_layers=4).save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.3.mlp.up_proj.weight"
    save_file(tensors | {name: torch.zeros(100, 64)}, tmp_path / "model.safetensors")
    assert all(name in message and "[100, 64]" in message for message in two(failure, tmp_path, **TENSOR))
    first, last = two(failure, tmp_path, **STAGES)
    assert name in last
    assert "rank 1 is closing" in first or "has lost another rank" in first


@pytest.mark.parametrize(("model_type", "bits", "group"), [("llama", 8, -1), ("mixtral", 4, 32)])
def test_a_quantised_checkpoint_is_sliced_as_codes(two, tmp_path, model_type, bits, group):
    from tests.adapter.packers import gptq, save_packed

    model = tiny_model(model_type, num_hidden_layers=1, intermediate_size=128)
    packed, plain = save_packed(model, tmp_path, gptq(bits, group, False, False), len)
    for completion, held, _ in two(loaded, packed, **TENSOR):
        assert deviation(AutoModelForCausalLM.from_pretrained(plain), PROMPT, completion) < 0.2  # inputs are rounded
        assert held < 0.4 * weight_bytes(model)


@pytest.mark.parametrize("options", [TENSOR, STAGES])
def test_a_gguf_file_is_sliced_as_codes(two, tmp_path, options):
    from tests.gguf_files.writing import load, tensors_of, write

    layer = tensors_of(["Q4_K", "Q4_K", "Q6_K", "Q5_0", "IQ3_S"])
    tensors = layer | {name.replace("blk.0", "blk.1"): tensor for name, tensor in layer.items()}
    path = write(tmp_path / "model.gguf", tensors, {"llama.block_count": 2})
    for completion, _, _ in two(loaded, path, dtype="float32", **options):
        assert deviation(load(path, keep_codes=False)[0], PROMPT, completion) < 0.1


def quantized(**options):
    """Each rank's inputs are whole groups of 64."""
    model = tiny_model("granitemoe", hidden_size=128, head_dim=32, intermediate_size=128, num_hidden_layers=2)
    with regraft.wrap(model, quantization="int8", backend="torch", **options) as engine:
        assert engine.report.replaced["int8 weights"]
        return engine.score(PROMPT).logprobs


@pytest.mark.parametrize("options", [TENSOR, TENSOR | {"expert_parallel": True}, STAGES])
def test_quantised_parts_are_the_parts_of_the_quantised_whole(two, options):
    assert two.same(quantized, **options) == pytest.approx(quantized(), abs=TOLERANCE)


def prepared(model_type, folder, **options):
    with regraft.wrap(tiny_model(model_type), **options) as engine:
        try:
            engine.load_adapter(folder, "a")
        except regraft.UnsupportedModelError as error:
            return str(error), engine.generate(PROMPT, **GREEDY)
        samplings = [regraft.Sampling(adapter="a"), regraft.Sampling()]
        return engine.generate([PROMPT] * 2, samplings, progress=False, **GREEDY)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {"target_modules": r".*(proj|embed_tokens)", "modules_to_save": ["lm_head"]}, TENSOR),
        ("granitemoe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, TENSOR),
        ("llama", {"target_modules": "all-linear"}, STAGES),
        ("llama", {"use_dora": True}, TENSOR),
        ("llama", {"trainable_token_indices": [300, 22, 25]}, TENSOR),
    ],
)
def test_adapters_match_peft(two, tmp_path, model_type, config, options):
    from tests.adapter.test_lora import trained

    model = tiny_model(model_type)
    reference = trained(model, tmp_path, **config)
    with_adapter, without = two.same(prepared, model_type, tmp_path, **options)
    assert deviation(model, PROMPT, without) < TOLERANCE
    if "use_dora" in config:
        assert "uses DoRA on model.layers.0.self_attn.o_proj" in with_adapter
    else:
        assert deviation(reference, PROMPT, with_adapter) < TOLERANCE


def test_an_adapter_with_the_names_of_transformers_4_is_sliced(two, tmp_path):
    from tests.adapter.test_published_adapters import save_as_transformers_4

    reference = save_as_transformers_4(tiny_model("mixtral"), tmp_path, lambda name: "layers" in name)
    with_adapter, _ = two.same(prepared, "mixtral", tmp_path, **TENSOR)
    assert deviation(reference, PROMPT, with_adapter) < TOLERANCE


def speculating(folder, **options):
    with regraft.load(folder, speculation=regraft.Medusa(folder), **options) as engine:
        proposer, drafts = engine._loop.stepper._proposer, []
        proposer.judge = lambda request, *counts: drafts.append(request.draft)
        return engine.generate(PROMPT, **GREEDY).token_ids, drafts


def test_medusa_heads_share_a_head_that_is_split(two, tmp_path):
    save_file({"0.0.linear.weight": torch.randn(64, 64)}, tmp_path / "medusa_lm_head.safetensors")
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    expected = speculating(tmp_path)
    assert expected[1]
    assert two.same(speculating, tmp_path, **TENSOR) == expected
