"""Sparse attention against fallback mode and transformers, on a tiny DeepSeek V3.2 with random weights."""

import argparse
import copy
import json
import random
import timeit
import warnings
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import regraft
from benchmarks.engines import generate
from benchmarks.workloads import Request

VOCABULARY, REQUESTS, NEW_TOKENS, RUNS = 2048, 8, 64, 3
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 64,
}


def stock(model: Any, batch: list[Request]) -> None:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(torch.tensor([each.prompt for each in batch]), do_sample=False, pad_token_id=0, **lengths)


def engines(model: Any) -> dict[str, regraft.Engine]:
    hooked = copy.deepcopy(model)
    hooked.model.layers[0].self_attn.indexer.register_forward_hook(lambda *_: None)  # only its own code can call this
    with warnings.catch_warnings(action="ignore"):
        both = [regraft.wrap(each, prefix_cache=False, frozen=True) for each in (model, hooked)]
    by_mode = {engine.report.mode: engine for engine in both}
    if len(by_mode) < 2:
        raise RuntimeError(f"both engines are in {both[0].report.mode} mode")
    return by_mode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", type=int, default=[128, 512], help="tokens; default: %(default)s")
    lengths, rng = parser.parse_args().prompts, random.Random(0)
    torch.manual_seed(0)
    config = AutoConfig.for_model("deepseek_v32", vocab_size=VOCABULARY, **SIZES)
    model = AutoModelForCausalLM.from_config(config).eval()
    sides = {mode: partial(generate, engine) for mode, engine in engines(model).items()}
    sides["transformers"] = partial(stock, model)
    for length in lengths:
        seconds = {mode: [] for mode in sides}
        for _ in range(1 + RUNS):
            batch = [Request(rng.choices(range(VOCABULARY), k=length), NEW_TOKENS) for _ in range(REQUESTS)]
            for mode, run in sides.items():
                seconds[mode].append(timeit.timeit(partial(run, batch), number=1))
        figures = {mode: median(times[1:]) for mode, times in seconds.items()}
        print(json.dumps({"prompt": length} | {key: round(value, 3) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
