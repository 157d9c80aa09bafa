"""Runs each type of the media zoo on the engine, and compares it with the model's own uncached forward pass.

`python -m tests.conform_media [model_type ...]` prints a line for each.
"""

import sys
import warnings
from pathlib import Path

import torch
import transformers

import regraft
from tests.conform import TOLERANCE
from tests.media_zoo import sample_inputs, tiny_model, uncached_logprobs

USABLE = (Path(__file__).parent / "usable_media.txt").read_text().split()
GREEDY = {"temperature": 0, "logprobs": True, "ignore_eos": True, "progress": False}


def deviation(model, inputs, completion):
    tokens = torch.tensor(completion.token_ids)
    expected = uncached_logprobs(model, inputs, tokens.to(model.device)).cpu().gather(1, tokens[:, None])[:, 0]
    return (torch.tensor(completion.logprobs) - expected).abs().nan_to_num(torch.inf).max().item()


def conform(model_type):
    """The engine's report after two requests in chunks of five tokens, and their greatest deviation."""
    model = tiny_model(model_type)
    requests = [sample_inputs(model_type, model, seed, question=seed) for seed in (0, 1)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "regraft runs")
        with regraft.wrap(model, page_size=4, max_batch_tokens=5) as engine:
            completions = engine.generate(requests, max_new_tokens=4, **GREEDY)
            return engine.report, max(deviation(model, *each) for each in zip(requests, completions, strict=True))


def main():
    transformers.logging.set_verbosity_error()
    for model_type in sys.argv[1:] or USABLE:
        try:
            report, gap = conform(model_type)
            verdict = report.mode if gap < TOLERANCE else f"WRONG ({report.mode})"
            line = f"{verdict}\t{gap:.0e}\t{report.reason or report.replay_reason or ''}"
        except Exception as error:  # one broken type must not hide the rest
            line = "refused\t\t" + " ".join(f"{type(error).__name__}: {error}".split())[:300]
        print(f"{model_type}\t{line}", flush=True)


if __name__ == "__main__":
    main()
