"""Benchmarks one GPU within ten minutes and with no network: `python -m benchmarks.gpu`.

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
from benchmarks.gpu_worker import ENGINES

LONGEST_CELL = 150  # seconds


def bandwidth(device: str) -> float:
    """Bytes read per second: the best of ten sums over a tensor far larger than any cache."""
    data, times = torch.ones(1 << (29 if device == "cuda" else 24), device=device), []
    for _ in range(10):
        started = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - started)
    return data.nbytes / min(times)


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


def run_cell(python: str, arguments: list[str], seconds: float) -> dict:
    """What the worker measured before it ended or was stopped."""
    if seconds <= 0:
        return {"note": "no time left"}
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment = os.environ | offline | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        out = Path(folder) / "result.json"
        command = [python, "-m", "benchmarks.gpu_worker", str(out), *arguments]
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


def table(results: dict[tuple[str, str], dict], weights: dict[str, float], bytes_per_second: float) -> str:
    lines = [
        "| Model | Engine | One request, tokens/s | Share of bandwidth | Batch, tokens/s | Times `generate` | Note |",
        "|---|---|---|---|---|---|---|",
    ]
    for (name, engine), result in sorted(results.items(), key=lambda item: list(weights).index(item[0][0])):
        solo, batch, stock = result.get("solo"), result.get("batch"), results.get((name, "generate"), {}).get("batch")
        cells = [f"{solo:.0f}", f"{solo * weights[name] / bytes_per_second:.0%}"] if solo else ["", ""]
        cells += [f"{batch:.0f}" if batch else "", f"{batch / stock:.1f}" if batch and stock else ""]
        lines.append("| " + " | ".join([name, engine, *cells, result.get("note", "").replace("|", "/")]) + " |")
    return "\n".join(lines)


def main() -> None:
    started, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the benchmark itself without a GPU")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.tiny:
        parser.error("PyTorch sees no GPU. To try the benchmark itself on a CPU, add --tiny.")
    vllm = os.environ.get("VLLM_PYTHON") or (importlib.util.find_spec("vllm") and sys.executable)
    bytes_per_second, results = bandwidth(device), {}
    torch.cuda.empty_cache()
    for engine in args.engines:
        python = vllm if engine == "vllm" else sys.executable
        for name in args.models:
            seconds = min(LONGEST_CELL, started + 60 * args.minutes - 5 - time.monotonic())
            arguments = [engine, name, device, *["tiny"] * args.tiny]
            results[name, engine] = run_cell(python, arguments, seconds) if python else {"note": "not installed"}
            print(name, engine, json.dumps(results[name, engine]), file=sys.stderr, flush=True)
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {bytes_per_second / 1e9:.0f} GB/s measured\n"
    )
    print(table(results, {name: bytes_per_token(name, args.tiny) for name in args.models}, bytes_per_second))


if __name__ == "__main__":
    main()
