"""Times one engine on one model for `benchmarks.gpu`. Each engine imports its own libraries."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines import Run, generate
from benchmarks.gpu_models import config_of
from benchmarks.workloads import Request

BATCH = 256


def random_model(config: Any, device: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextmanager
def regraft(config: Any, device: str) -> Iterator[Run]:
    from regraft import wrap

    with wrap(random_model(config, device), strict=True, max_requests=BATCH, max_length=1024) as engine:
        yield partial(generate, engine)
        # The figures of a step that is not replayed say little about the engine.
        if not engine.report.replayed:
            raise RuntimeError(f"its steps were not replayed: {engine.report.replay_reason}")


@contextmanager
def stock_generate(config: Any, device: str) -> Iterator[Run]:
    import torch

    model = random_model(config, device)

    def run(batch: list[Request]) -> list[list[int]]:
        width, steps = max(len(r.prompt) for r in batch), max(r.new_tokens for r in batch)
        ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in batch], device=device)
        out = model.generate(ids, attention_mask=(ids != 0).long(), do_sample=False, max_new_tokens=steps).tolist()
        return [row[width : width + r.new_tokens] for row, r in zip(out, batch, strict=True)]

    yield run


@contextmanager
def generate_batch(config: Any, device: str) -> Iterator[Run]:
    """The manager behind `generate_batch`, which alone takes a length for each request and stays warm."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    small = {} if device == "cuda" else {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 64}
    settings = GenerationConfig(do_sample=False, eos_token_id=-1), ContinuousBatchingConfig(**small)
    with random_model(config, device).continuous_batching_context_manager(
        generation_config=settings[0], continuous_batching_config=settings[1]
    ) as manager:

        def run(batch: list[Request]) -> list[list[int]]:
            names, outputs = [manager.add_request(r.prompt, max_new_tokens=r.new_tokens) for r in batch], {}
            while len(outputs) < len(batch):
                result = manager.get_result(timeout=1)
                if (result and result.error) or not (result or manager.is_running()):
                    raise RuntimeError(result.error if result else "its thread has ended")
                if result and result.is_finished():
                    outputs[result.request_id] = result.generated_tokens
            return [outputs[name] for name in names]

        yield run


@contextmanager
def vllm(config: Any, device: str) -> Iterator[Run]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import LLM, SamplingParams

    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        limits = {"max_model_len": 1024, "max_num_seqs": BATCH}
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16", **limits)

        def run(batch: list[Request]) -> list[list[int]]:
            sampling = [SamplingParams(max_tokens=r.new_tokens, temperature=0, detokenize=False) for r in batch]
            outputs = llm.generate([{"prompt_token_ids": r.prompt} for r in batch], sampling, use_tqdm=False)
            return [list(output.outputs[0].token_ids) for output in outputs]

        yield run


ENGINES = {"regraft": regraft, "generate": stock_generate, "generate_batch": generate_batch, "vllm": vllm}


class Work:
    """The requests for one model. Every run has other ids, so no prefix is reused."""

    def __init__(self, name: str, tiny: bool) -> None:
        self.config, self.shrink, self._choices, lengths = (
            config_of(name, tiny),
            16 if tiny else 1,
            random.Random(0),
            random.Random(0),
        )
        self.solo = 128 // self.shrink
        sizes = ((lengths.randint(16, 384), lengths.randint(16, 192)) for _ in range(BATCH // self.shrink))
        self.mix = [(size // self.shrink, new // self.shrink) for size, new in sizes]

    def requests(self, shapes: list[tuple[int, int]]) -> list[Request]:
        return [Request(self._choices.choices(range(1, self.config.vocab_size), k=size), new) for size, new in shapes]

    def seconds(self, run: Run, shapes: list[tuple[int, int]]) -> float:
        batch, started = self.requests(shapes), time.perf_counter()
        outputs = run(batch)
        elapsed = time.perf_counter() - started
        if list(map(len, outputs)) != [new for _, new in shapes]:
            raise RuntimeError("it did not generate the lengths that were asked for")
        return elapsed

    def solo_rate(self, run: Run) -> float | None:
        """Tokens per second after the first. On tiny shapes, noise can leave none."""
        self.seconds(run, [(self.solo, 4)])
        whole, prompt = (min(self.seconds(run, [(self.solo, new)]) for _ in range(2)) for new in (self.solo + 1, 1))
        return self.solo / (whole - prompt) if whole > prompt else None

    def batch_rate(self, run: Run) -> float:
        return sum(new for _, new in self.mix) / self.seconds(run, self.mix)


def measure(engine: str, name: str, device: str, tiny: bool, report: Callable[[dict], Any]) -> None:
    """Reports tokens per second as soon as it has each figure."""
    work = Work(name, tiny)
    with ENGINES[engine](work.config, device) as run:
        report(result := {"solo": work.solo_rate(run)})
        # An engine that batches continuously meets each batch size as requests end, and may compile for it.
        work.seconds(run, [(size, 2) for size, _ in work.mix] if engine == "generate" else work.mix)
        report(result | {"batch": work.batch_rate(run)})


if __name__ == "__main__":
    out, engine, name, device, *tiny = sys.argv[1:]
    measure(engine, name, device, bool(tiny), lambda result: Path(out).write_text(json.dumps(result)))
