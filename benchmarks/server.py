"""The server under 64 clients, against `engine.generate` on the same work: `python -m benchmarks.server`."""

import argparse
import json
import random
import subprocess
import sys
import threading
import time

import psutil

import regraft
from benchmarks import load
from benchmarks.models import CHECKPOINTS, model_path
from benchmarks.workloads import passage


def calls_for(engine: regraft.Engine, path: str, count: int, seed: int) -> list[tuple[str, dict]]:
    draws = random.Random(seed)

    def body() -> dict:
        messages = [{"role": "user", "content": engine.tokenizer.decode(passage(path, draws, draws.randint(16, 96)))}]
        return {"messages": messages, "max_tokens": draws.randint(16, 64), "temperature": 0, "ignore_eos": True}

    return [(manner, body()) for manner in load.manners(count)]


def direct(engine: regraft.Engine, calls: list[tuple[str, dict]]) -> tuple[float, list[str]]:
    """Only the requests that are answered, already tokenised, and all given at once."""
    bodies = [body for manner, body in calls if manner in load.ANSWERED]
    conversations = [body["messages"] for body in bodies]
    prompts = engine.tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    samplings = [regraft.Sampling(max_new_tokens=body["max_tokens"], temperature=0, ignore_eos=True) for body in bodies]
    started = time.perf_counter()
    completions = engine.generate(prompts, samplings, progress=False)
    return time.perf_counter() - started, [completion.text for completion in completions]


def served(server: regraft.Server, calls: list[tuple[str, dict]]) -> tuple[float, list, list[int]]:
    """The seconds, the answers, and the process's memory in MiB in each second."""
    memory, ended = [], threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            memory.append(psutil.Process().memory_info().rss >> 20)

    threading.Thread(target=watch, daemon=True).start()
    command = [sys.executable, "-m", "benchmarks.load", str(server.port)]
    run = subprocess.run(command, input=json.dumps(calls), stdout=subprocess.PIPE, text=True, check=True)
    ended.set()
    return *json.loads(run.stdout), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CHECKPOINTS, default=next(iter(CHECKPOINTS)))
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    path = model_path(options.model)
    # A cache that grows would hide a leak, or pass for one.
    with regraft.load(path, cache_tokens=1 << 15) as engine, regraft.serve(engine, port=0) as server:
        direct(engine, calls_for(engine, path, 400, seed=-1))
        for seed in range(options.rounds):
            calls = calls_for(engine, path, options.requests, seed)
            baseline, texts = direct(engine, calls)
            direct(engine, calls_for(engine, path, 400, seed=-2 - seed))  # other prompts take the cache's pages
            seconds, answers, memory = served(server, calls)
            wrong = sum(ours != right for ours, right in zip(answers, load.expected(calls, texts), strict=True))
            quarters = [memory[len(memory) * part // 4 - 1] for part in range(1, 5)]
            print(f"generate {baseline:.1f} s, server {seconds:.1f} s: {baseline / seconds:.1%} of the throughput")
            print(f"  {wrong} of {len(calls)} answers are wrong; MiB after each quarter: {quarters}", flush=True)


if __name__ == "__main__":
    main()
