"""Benchmarks one GPU with no network: `python -m benchmarks.gpu`. With `--short`, that takes five minutes.

Each engine runs each model in a process of its own. regraft goes first, so a slow peer can cost only its own figures.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_models import CONFIGS, config_of
from benchmarks.gpu_worker import ENGINES, Work

LONGEST_CELL = 150  # seconds
SHORT = {"models": list(CONFIGS)[:3], "engines": ["regraft"], "minutes": 5}


def bandwidth(device: str) -> float:
    """Bytes read per second: the best of ten sums over a tensor far larger than any cache."""
    data, times = torch.ones(1 << (29 if device == "cuda" else 24), device=device), []
    for _ in range(10):
        started = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - started)
    return data.nbytes / min(times)


def matmul_rate(device: str) -> float:
    """Operations per second in bfloat16: the best of ten products of random matrices."""
    size, times = 8192 if device == "cuda" else 256, []
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    for _ in range(10):
        started = time.perf_counter()
        [matrix @ matrix.T for _ in range(4)][-1][0, 0].item()
        times.append(time.perf_counter() - started)
    return 8 * size**3 / min(times)


def batch_limit(name: str, tiny: bool, bytes_per_second: float, operations_per_second: float) -> float | None:
    """The roofline of a dense model's batch, in tokens per second.

    Prompts take their arithmetic. A decode step takes its weights or its arithmetic, and then its keys and values.
    """
    work, weights = Work(name, tiny), bytes_per_token(name, tiny)
    config = work.config
    if config.model_type != "llama":
        return None
    cached = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    seconds = (
        sum(size for size, _ in work.mix)
        * (weights - 2 * config.vocab_size * config.hidden_size)
        / operations_per_second
    )
    for step in range(1, max(new for _, new in work.mix)):
        lengths = [size + step for size, new in work.mix if new > step]
        seconds += weights * max(1 / bytes_per_second, len(lengths) / operations_per_second)
        seconds += cached * sum(lengths) / bytes_per_second
    return sum(new for _, new in work.mix) / seconds


def bytes_per_token(name: str, tiny: bool) -> float:
    """The bfloat16 weights that one decoded token reads: not the embedding table, and only its share of experts."""
    config = config_of(name, tiny)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    total = model.get_output_embeddings().weight.numel()
    for path, parameter in model.named_parameters():
        if ".layers." in path:
            total += parameter.numel() * (config.num_experts_per_tok / len(parameter) if ".experts." in path else 1)
    return 2 * total


def run_cell(python: str, arguments: list[str], seconds: float, worker_module: str = "gpu_worker") -> dict:
    """What the worker measured before it ended or was stopped."""
    if seconds <= 0:
        return {"note": "no time left"}
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment = os.environ | offline | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        out = Path(folder) / "result.json"
        command = [python, "-m", f"benchmarks.{worker_module}", str(out), *arguments]
        root = Path(__file__).parents[1]
        worker = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = worker.wait(seconds)
            log.seek(0)
            note = {"note": "failed: " + log.read().strip().rpartition("\n")[2][:200]} if status else {}
        except subprocess.TimeoutExpired:
            note = {"note": f"stopped after {seconds:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # vLLM has processes of its own
            worker.wait()
        return (json.loads(out.read_text()) if out.exists() else {}) | note


def table(
    results: dict[tuple[str, str], dict], weights: dict[str, float], bytes_per_second: float, limits: dict
) -> str:
    lines = [
        "| Model | Engine | One request, tokens/s | Share of bandwidth "
        "| Batch, tokens/s | Share of roofline | Times `generate` | Note |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for (name, engine), result in sorted(results.items(), key=lambda item: list(weights).index(item[0][0])):
        solo, batch, stock = result.get("solo"), result.get("batch"), results.get((name, "generate"), {}).get("batch")
        cells = [f"{solo:.0f}", f"{solo * weights[name] / bytes_per_second:.0%}"] if solo else ["", ""]
        cells += [
            f"{batch:.0f}" if batch else "",
            f"{batch / limits[name]:.0%}" if batch and limits[name] else "",
            f"{batch / stock:.1f}" if batch and stock else "",
        ]
        lines.append("| " + " | ".join([name, engine, *cells, result.get("note", "").replace("|", "/")]) + " |")
    return "\n".join(lines)


def feature_table(features: dict[str, dict]) -> str:
    titles = dict.fromkeys(title for found in features.values() for title in found)
    rows = [["Times greedy's speed, or as named", *features], ["---"] * (len(features) + 1)]
    rows += [[title, *(found.get(title, "").replace("|", "/") for found in features.values())] for title in titles]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def main() -> None:
    started, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the benchmark itself without a GPU")
    parser.add_argument("--short", action="store_true", help="regraft alone, on three models")
    if parser.parse_args().short:
        parser.set_defaults(**SHORT)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.tiny:
        parser.error("PyTorch sees no GPU. To try the benchmark itself on a CPU, add --tiny.")
    vllm = os.environ.get("VLLM_PYTHON") or (importlib.util.find_spec("vllm") and sys.executable)
    rates, results, features, tiny = (bandwidth(device), matmul_rate(device)), {}, {}, ["tiny"] * args.tiny
    torch.cuda.empty_cache()

    def seconds() -> float:
        return min(LONGEST_CELL, started + 60 * args.minutes - 5 - time.monotonic())

    for engine in args.engines:
        python = vllm if engine == "vllm" else sys.executable
        for name in args.models:
            arguments = [engine, name, device, *tiny]
            results[name, engine] = run_cell(python, arguments, seconds()) if python else {"note": "not installed"}
            print(name, engine, json.dumps(results[name, engine]), file=sys.stderr, flush=True)
        for name in (name for name in args.models if engine == "regraft" and name.startswith("llama")):
            features[name] = run_cell(python, [name, device, *tiny], seconds(), "gpu_features")
            print(name, json.dumps(features[name]), file=sys.stderr, flush=True)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{card}, {rates[0] / 1e9:.0f} GB/s and {rates[1] / 1e12:.0f} TFLOP/s measured\n")
    limits = {name: batch_limit(name, args.tiny, *rates) for name in args.models}
    print(table(results, {name: bytes_per_token(name, args.tiny) for name in args.models}, rates[0], limits))
    if features:
        print(f"\n{feature_table(features)}")


if __name__ == "__main__":
    main()
