"""Hold the engine against each architecture's own uncached forward pass.

`python -m tests.conform [model_type ...]` prints a verdict per type, then the counts. It fails if any type is wrong
or raises. With `--write`, it also rewrites the table of docs/models.md.
"""

import argparse
import collections
import copy
import random
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import regraft
from regraft.errors import describe
from tests.zoo import VOCAB, tiny_model

TOLERANCE = 2e-3  # nats, in float32; a dropped feature costs 0.1 or more
NEW_TOKENS = 12
FLAGS, FAULTS = ("replayed", "batch_invariant"), ("wrong", "raised")
MODEL_TYPES = Path(__file__).with_name("usable.txt").read_text().split()

TABLE_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARKERS = TABLE_START, TABLE_END = "<!-- conformance table: start -->", "<!-- conformance table: end -->"


@dataclass(frozen=True)
class Verdict:
    mode: str  # the report's, or "refused" with a reason, "wrong" or "raised"
    replayed: bool = False
    batch_invariant: bool = False
    reason: str = ""
    error: float = torch.nan


@torch.no_grad()
def deviation(reference, prompt, completion, greedy=True):
    """The largest gap between a completion's log-probabilities and the reference's."""
    tokens = torch.tensor(list(completion.token_ids))
    logits = reference(torch.tensor([prompt + tokens.tolist()]), use_cache=False).logits
    expected = logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    chosen = expected.gather(1, tokens[:, None])[:, 0]
    gaps = (chosen - torch.tensor(list(completion.logprobs))).abs()
    if greedy:
        gaps = torch.maximum(gaps, expected.max(-1).values - chosen)
    return gaps.nan_to_num(nan=torch.inf).max().item()


def check(model_type, seed=0, device="cpu", **options):
    """Mixed lengths in one batch, prompts cut into chunks, then a second call on a warm cache."""
    model = tiny_model(model_type, seed)
    reference = copy.deepcopy(model)
    rng = random.Random(seed)

    def text(length):
        return [rng.randrange(3, VOCAB - 16) for _ in range(length)]

    shared = text(70)
    calls = [[text(2), text(7), text(21), shared + text(3)], [shared + text(9), text(13)]]
    worst = 0.0
    with regraft.wrap(model.to(device), max_batch_tokens=24, **options) as engine:
        for prompts in calls:
            outputs = engine.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0, logprobs=True, progress=False)
            for prompt, completion in zip(prompts, outputs, strict=True):
                if len(completion.token_ids) != NEW_TOKENS:
                    raise RuntimeError(f"asked for {NEW_TOKENS} tokens, got {len(completion.token_ids)}")
                worst = max(worst, deviation(reference, prompt, completion))
        report = engine.report
    mode = report.mode if worst < TOLERANCE else "wrong"
    return Verdict(mode, report.replayed, report.batch_invariant, report.reason or "", worst)


def summary(verdicts):
    modes = collections.Counter(verdict.mode for verdict in verdicts.values())
    replayed, invariant = (sum(getattr(verdict, flag) for verdict in verdicts.values()) for flag in FLAGS)
    text = f"Of {len(verdicts)} types, {modes['paged']} are paged and {modes['fallback']} fall back; "
    text += f"{replayed} are replayed and {invariant} batch-invariant."
    text += f" {modes['refused']} are refused." if modes["refused"] else ""
    return text + (f" {modes['wrong']} are wrong and {modes['raised']} raise." if modes.keys() & FAULTS else "")


def write_table(verdicts, page=TABLE_PAGE, markers=MARKERS):
    """Replace what lies between the page's two markers."""
    before, start, rest = page.read_text(encoding="utf-8").partition(markers[0])
    _, end, after = rest.partition(markers[1])
    if not end:
        raise ValueError(f"{page} must hold the lines {markers[0]} and {markers[1]}")
    lines = [
        summary(verdicts),
        "",
        "| Type | Mode | Replayed | Batch-invariant | Reason for fallback |",
        "|---|---|---|---|---|",
    ]
    for model_type, verdict in verdicts.items():
        flags = ("yes" if getattr(verdict, flag) else "no" for flag in FLAGS)
        reason = re.sub(r"[|<*]", r"\\\g<0>", " ".join(verdict.reason.split()))
        lines.append(f"| `{model_type}` | {verdict.mode} | {' | '.join(flags)} | {reason} |")
    page.write_text("\n".join([before + start, "", *lines, "", end + after]), encoding="utf-8")


def read_table(page=TABLE_PAGE, markers=MARKERS):
    table = page.read_text(encoding="utf-8").partition(markers[0])[2].partition(markers[1])[0]
    rows = re.findall(r"^\| `(\S+)` \| (\w+) \| (yes|no) \| (yes|no) \|", table, re.MULTILINE)
    return {name: Verdict(mode, replayed == "yes", invariant == "yes") for name, mode, replayed, invariant in rows}


def main(check=check, model_types=MODEL_TYPES, markers=MARKERS):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--paged", type=int, default=0, help="fail with fewer paged types than this")
    parser.add_argument("--write", action="store_true", help="rewrite the table of docs/models.md")
    args = parser.parse_args()
    if args.write and args.types:
        parser.error("--write needs every type: name none")
    transformers.logging.set_verbosity_error()

    verdicts = {}
    for model_type in args.types or model_types:
        try:
            verdict = check(model_type, args.seed, args.device, backend=args.backend)
        except Exception as error:  # one broken type must not hide the rest
            verdict = Verdict("raised", reason=describe(error))
        verdicts[model_type] = verdict
        flags = " ".join(flag for flag in FLAGS if getattr(verdict, flag))
        print(model_type, verdict.mode, f"{verdict.error:.1e}", flags, verdict.reason, sep="\t", flush=True)
    print(summary(verdicts))
    if args.write:
        write_table(verdicts, markers=markers)
    modes = [verdict.mode for verdict in verdicts.values()]
    return int(any(fault in modes for fault in FAULTS) or modes.count("paged") < args.paged)


if __name__ == "__main__":
    raise SystemExit(main())
