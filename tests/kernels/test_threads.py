"""Many threads on few cores: the same bits, few barriers, work for all, and no more threads than a quota pays for."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import regraft
from regraft.kernels.cpu import CpuBackend, cores, levels
from tests.engine.harness import ids, outcome, paged
from tests.kernels.harness import noise, threads
from tests.zoo import tiny_model

QWEN3_0_6B = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen3", {}), ("jamba", {}), ("qwen3_moe", {"quantization": "int4", "cache_dtype": "int8"})],
)
def test_any_number_of_threads_gives_the_bits_of_two(model_type, options):
    model, results = tiny_model(model_type).bfloat16(), []
    settings = {"max_new_tokens": 3, "temperature": 1, "top_p": 0.9, "seed": 0, "logprobs": True, "progress": False}
    engine = paged(model, prefix_cache=False, frozen=True, **options)
    for count in (2, 8, 32, 96):
        with threads(count):
            assert engine.report.threads == count
            results.append([outcome(engine.generate(each, **settings)) for each in ([ids(270)], [ids(5), ids(40)])])
    assert results[1:] == results[:1] * 3


def all_stages(model_type, context, **sizes):
    """For each stage between two barriers of a decode step, how many of 32 threads have work."""
    config = AutoConfig.for_model(model_type, vocab_size=512, num_hidden_layers=3, head_dim=128, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.view(-1, 64).copy_(noise(64) / 64).mul_(noise(tensor.numel() // 64, 1))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    engine = regraft.wrap(model, strict=True, frozen=True)
    engine.generate(ids(context), max_new_tokens=2)
    with threads(32):
        return engine._loop.stepper.executor.replay(True).stages()


@pytest.mark.parametrize(
    ("model_type", "sizes", "context", "expected"),
    [
        ("qwen3", QWEN3_0_6B, 300, [32] * 5),
        ("qwen3", QWEN3_0_6B, 30, [32, 16, 32, 32, 32]),  # up to 256 keys, a query head is one task
        (
            "qwen3_moe",
            QWEN3_30B | {"num_experts": 16},
            30,
            [32, 32, 32, 1, 32, 32],
        ),  # a router has a task for 16 experts
    ],
)
def test_a_layer_has_few_barriers_and_work_for_32_threads(model_type, sizes, context, expected):
    """The first layer's attention has one more barrier, for the plan that all layers share."""
    stages = all_stages(model_type, context, **sizes)
    assert stages[2 + len(expected) :][: len(expected)] == expected


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            0.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            float("inf"),
        ),
        ({}, float("inf")),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, expected):
    assert cores.quota(write(tmp_path, files)) == expected


def test_threads_stay_within_the_quota(monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 1.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert CpuBackend(levels.chosen()).threads == 1
    with threads("many"), pytest.raises(ValueError, match="REGRAFT_CPU_THREADS must be a number"):
        _ = CpuBackend(levels.chosen()).threads


def test_only_the_nodes_of_this_processs_cores_count(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_allowed", lambda: {0, 5})
    files = {f"sys/devices/system/node/node{core // 2}/cpu{core}/online": "1" for core in range(6)}
    assert cores.memory_nodes(write(tmp_path, files)) == [0, 2]
