"""What a training loop pays on SmolLM2: for an update of the weights, for a hook, and for a whole step of GRPO."""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

import regraft
from benchmarks.features import QUESTIONS, timed
from benchmarks.measure import Figures
from benchmarks.models import model_path
from benchmarks.workloads import passage

WEIGHTS = ("full weights", "LoRA")
GREEDY = {"temperature": 0, "ignore_eos": True}


def pretrained(args: argparse.Namespace) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(model_path("dense"), dtype=args.dtype)


def lora() -> peft.LoraConfig:
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def call_and_step(engine: regraft.Engine, prompts: list[list[int]], steps: int) -> tuple[float, float]:
    """The seconds of a one-token call, and of each decode step that a longer call adds."""
    short, long = (timed(engine.generate, prompts, max_new_tokens=count, **GREEDY)[0] for count in (1, 1 + steps))
    return short, (long - short) / steps


def answer(engine: regraft.Engine) -> list[float] | None:
    """Numbers that differ once an update or a hook has reached the engine."""
    return engine.generate([5], max_new_tokens=2, logprobs=True, **GREEDY).logprobs


def updates(args: argparse.Namespace) -> Figures:
    """What an update in place costs the next call, in decode steps of one request."""
    figures = {}
    for weights in WEIGHTS:
        model = pretrained(args)
        if weights == "LoRA":
            model = peft.get_peft_model(model, lora())
            for parameter in (each for each in model.parameters() if each.requires_grad):
                nn.init.normal_(parameter, std=0.01)
        trained, runs = [each.detach() for each in model.parameters() if each.requires_grad], []
        with regraft.wrap(model) as engine:
            for run in range(1 + args.runs):
                before = answer(engine)
                quiet, step = call_and_step(engine, [[5]], args.tokens)
                for tensor in trained:
                    tensor.mul_(0.99 if run % 2 else 1.01)  # enough to change every element in bfloat16
                runs.append((quiet, step, timed(engine.generate, [[5]], max_new_tokens=1, **GREEDY)[0]))
                if answer(engine) == before:
                    raise RuntimeError("the engine missed the update")
        quiet, step, updated = map(median, zip(*runs[1:], strict=True))
        figures |= {
            f"{weights}, decode step, ms": 1000 * step,
            f"{weights}, over a call with no update, decode steps": (updated - quiet) / step,
            f"{weights}, with the check for changes, decode steps": (updated - step) / step,
        }
    return figures


def hooks(args: argparse.Namespace) -> Figures:
    """A decode step with a hook that steers the middle layer's output in proportion to its norm, and without."""
    models = pretrained(args), pretrained(args)  # one each, so that no turn pays for adding or removing the hook
    direction = (0.002 * torch.randn(models[1].config.hidden_size)).to(models[1].dtype)

    def steer(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output + output.norm(dim=-1, keepdim=True) * direction

    layers = models[1].model.layers
    layers[len(layers) // 2].register_forward_hook(steer)
    engines, figures = [regraft.wrap(model, prefix_cache=False) for model in models], {}
    if answer(engines[0]) == answer(engines[1]):
        raise RuntimeError("the hook had no effect")
    for name, count in (("1 request", 1), ("8 requests", 8)):
        prompts = [passage(model_path("dense"), random.Random(seed), 16) for seed in range(count)]
        runs = [[call_and_step(engine, prompts, args.tokens)[1] for engine in engines] for _ in range(1 + args.runs)]
        plain, hooked = map(median, zip(*runs[1:], strict=True))
        figures |= {
            f"{name}, no hook, ms": 1000 * plain,
            f"{name}, hook, ms": 1000 * hooked,
            f"{name}, time added, %": 100 * hooked / plain - 100,
        }
    return figures


def train(args: argparse.Namespace, weights: str, patched: bool, parent: Connection) -> None:
    """One side of `grpo`. After each step it sends the seconds of the step and of its generation, and waits."""
    import datasets
    import trl

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
            before, started = engine.stats.generated_tokens if engine else 0, time.perf_counter()
            result = super()._generate_single_turn(*arguments, **keywords)
            self.generating = time.perf_counter() - started
            if engine and engine.stats.generated_tokens - before < args.rollouts * args.tokens:
                raise RuntimeError("the engine did not generate the rollouts")
            return result

    class Turns(TrainerCallback):
        started = time.perf_counter()

        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            parent.send((time.perf_counter() - self.started, trainer.generating))
            parent.recv()
            self.started = time.perf_counter()

    def reward(completions: list, **columns: Any) -> list[float]:
        """Rewards that never tie, since a step with equal ones changes no weight and spares the engine its update."""
        return [float(place) for place in range(len(completions))]

    model = pretrained(args)
    engine = regraft.patch(model) if patched else None
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=1 + args.runs,
            num_generations=args.rollouts,
            per_device_train_batch_size=args.rollouts,
            max_completion_length=args.tokens,
            generation_kwargs={"min_new_tokens": args.tokens},  # the sides draw other tokens, but do the same work
            use_cpu=True,
            bf16=args.dtype == "bfloat16",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            reward,
            config,
            datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in QUESTIONS]),
            processing_class=AutoTokenizer.from_pretrained(model_path("dense")),
            callbacks=[Turns()],
            peft_config=lora() if weights == "LoRA" else None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def grpo(args: argparse.Namespace) -> Figures:
    """A step of TRL's GRPOTrainer, without and with `regraft.patch`.

    Each side has a process of its own, since accelerate keeps global state.
    """
    context, figures = multiprocessing.get_context("spawn"), {}
    for weights in WEIGHTS:
        sides = []
        for patched in (False, True):
            ours, theirs = context.Pipe()
            process = context.Process(target=train, args=(args, weights, patched, theirs), daemon=True)
            process.start()
            theirs.close()  # so that `recv` raises if the process fails
            ours.recv()  # the first step is the warm-up
            sides.append((process, ours, []))
        for _ in range(args.runs):
            for _, pipe, times in sides:
                pipe.send(None)
                times.append(pipe.recv())
        for process, pipe, _ in sides:
            pipe.send(None)
            process.join()
        medians = [map(median, zip(*times, strict=True)) for _, _, times in sides]
        for part, stock, fast in zip(("step", "generation"), *medians, strict=True):
            figures |= {
                f"{weights}, {part}, transformers, seconds": stock,
                f"{weights}, {part}, regraft, seconds": fast,
                f"{weights}, {part}, speed-up": stock / fast,
            }
    return figures


MEASURES = {"updates": (updates, 9), "hooks": (hooks, 5), "grpo": (grpo, 3)}  # each with its default number of runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; default: all")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--runs", type=int, help="timed runs of each side, after one to warm up")
    parser.add_argument("--tokens", type=int, default=64, help="decode steps in a run, and the length of a rollout")
    parser.add_argument("--rollouts", type=int, default=8, help="in a step of grpo")
    args = parser.parse_args()
    if not set(args.measures) <= set(MEASURES):
        parser.error(f"the measures are {', '.join(MEASURES)}")
    torch.manual_seed(0)
    for name in args.measures or MEASURES:
        measure, runs = MEASURES[name]
        figures = measure(argparse.Namespace(**vars(args) | {"runs": args.runs or runs}))
        rounded = {key: round(value, 2) for key, value in figures.items()}
        print(json.dumps({"measure": name, "dtype": args.dtype} | rounded), flush=True)


if __name__ == "__main__":
    main()
