"""Hold the engine against the uncached forward pass of each architecture that reads a picture, a sound or a source.

`python -m tests.conform_media [model_type ...]` takes the options of `tests.conform`.
"""

import warnings
from pathlib import Path

import torch

import regraft
from regraft.errors import describe
from tests.conform import NEW_TOKENS, TOLERANCE, Verdict, main
from tests.engine.harness import gap
from tests.media_zoo import sample_inputs, tiny_model, uncached_logprobs

MODEL_TYPES = Path(__file__).with_name("usable_media.txt").read_text().split()
MARKERS = "<!-- media table: start -->", "<!-- media table: end -->"
GREEDY = {"temperature": 0, "logprobs": True, "ignore_eos": True, "progress": False}


def deviation(model, inputs, completion):
    """The largest gap between a completion's log-probabilities and the model's."""
    tokens = torch.tensor(completion.token_ids)
    expected = uncached_logprobs(model, inputs, tokens).gather(1, tokens[:, None])[:, 0]
    return gap(completion.logprobs, expected)


def check(model_type, seed=0, device="cpu", **options):
    """Two requests with other media and other lengths, in chunks of five tokens. The outputs pass any window."""
    model = tiny_model(model_type, seed)
    requests = [sample_inputs(model_type, model, seed + number, question=number) for number in (0, 1)]
    try:
        with warnings.catch_warnings(action="ignore"):
            engine = regraft.wrap(model.to(device), page_size=4, max_batch_tokens=5, **options)
            completions = engine.generate(requests, max_new_tokens=NEW_TOKENS, **GREEDY)
    except (regraft.RequestError, regraft.UnsupportedModelError) as error:
        return Verdict("refused", reason=describe(error).removeprefix("RequestError: Prompts 0, 1: "), error=0)
    report = engine.report
    engine.close()
    worst = max(deviation(model.cpu(), *each) for each in zip(requests, completions, strict=True))
    mode = report.mode if worst < TOLERANCE else "wrong"
    return Verdict(mode, report.replayed, report.batch_invariant, report.reason or "", worst)


if __name__ == "__main__":
    raise SystemExit(main(check, MODEL_TYPES, MARKERS))
