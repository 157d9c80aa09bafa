"""A patched model under DDP and FSDP. The functions without `test_` run on every rank."""

import logging.handlers

import pytest
import torch
from torch import distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import regraft
from tests.engine.harness import assert_scores_match, ids
from tests.zoo import tiny_model

SHARDED = "parameters are sharded"


class Run:
    """A model and its plain copy. Each rank has a prompt of its own."""

    def __init__(self):
        self.model, self.plain = tiny_model("llama"), tiny_model("llama")
        self.prompt = torch.tensor([ids(5, dist.get_rank())])

    def generate(self, engine, refusal=None, **options):
        before, log = engine.stats.generated_tokens, logging.handlers.BufferingHandler(100)
        logging.getLogger("regraft").addHandler(log)
        output = self.model.generate(self.prompt, max_new_tokens=3, synced_gpus=True, **options)
        logging.getLogger("regraft").removeHandler(log)
        assert output.tolist() == self.plain.generate(self.prompt, max_new_tokens=3, **options).tolist()
        assert engine.stats.generated_tokens - before == (0 if refusal else 3)
        if refusal:
            assert refusal in log.buffer[0].getMessage()
        else:
            assert engine.report.replayed
            assert_scores_match(engine, self.plain, ids(9))


def ddp_and_compile():
    run = Run()
    wrapped = torch.compile(DistributedDataParallel(torch.compile(run.model, backend="eager")), backend="eager")
    run.generate(engine := regraft.patch(wrapped))
    assert regraft.patch(run.model) is engine
    regraft.unpatch(wrapped)
    assert "generate" not in vars(run.model)
    with wrapped.module.register_forward_hook(print), pytest.raises(regraft.UnsupportedModelError, match="has a hook"):
        regraft.wrap(wrapped)


def test_ddp_and_compile(two):
    two(ddp_and_compile)


def fsdp1(use_orig_params):
    run, unit = Run(), fsdp.FullyShardedDataParallel
    layers = ModuleWrapPolicy([type(run.model.model.layers[0])])
    wrapped = unit(run.model, auto_wrap_policy=layers, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    engine = regraft.patch(wrapped)
    assert "not built" in repr(engine)
    wrapped(run.prompt).logits.sum().backward()
    with unit.summon_full_params(wrapped, recurse=False):  # as TRL does
        run.generate(engine, SHARDED)
    with unit.summon_full_params(wrapped):
        run.generate(engine)
    with pytest.raises(regraft.UnsupportedModelError, match="is sharded"):
        engine.generate([5])
    wrapped(run.prompt).logits.sum().backward()


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(two, use_orig_params):
    two(fsdp1, use_orig_params)


def fsdp2():
    run, mesh = Run(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    engine = regraft.patch(run.model)
    units = [fsdp.fully_shard(module, mesh=mesh) for module in (*run.model.model.layers, run.model)]
    fsdp.register_fsdp_forward_method(run.model, "generate")  # as transformers' Trainer does
    run.generate(engine, SHARDED)
    for unit in units:
        unit.unshard()
    run.generate(engine)
    if dist.get_rank():
        run.generate(engine, "another rank")
    else:
        run.generate(engine, "position_ids", position_ids=torch.arange(1, 6)[None])
    regraft.unpatch(run.model)
    assert engine.model is None


def test_fsdp2(two):
    two(fsdp2)
