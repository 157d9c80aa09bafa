"""The conformance check on several ranks.

`python -m tests.parallel.conform [model_type ...]` prints a verdict per type, then the counts. It fails if any type is
wrong, or raises anything but a refusal.
"""

import argparse
import collections

import regraft
from tests import conform
from tests.conform import Verdict
from tests.parallel.ranks import Failed, World


def check(model_type, **options):
    try:
        return conform.check(model_type, **options)
    except regraft.UnsupportedModelError as error:
        return Verdict("refused", reason=str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--tensor", type=int, default=2)
    parser.add_argument("--pipeline", type=int, default=1)
    parser.add_argument("--experts", action="store_true")
    args = parser.parse_args()
    options = {"tensor_parallel": args.tensor, "pipeline_parallel": args.pipeline, "expert_parallel": args.experts}
    counts = collections.Counter()
    with World(args.tensor * args.pipeline) as world:
        for model_type in args.types or conform.MODEL_TYPES:
            try:
                verdicts = world(check, model_type, **options)
                verdict = verdicts[-1] if len({each.mode for each in verdicts}) == 1 else Verdict("wrong")
            except Failed as error:
                verdict = Verdict("raised", reason=str(error)[-1500:])
            counts.update([verdict.mode, *["replayed"] * verdict.replayed])
            replayed = "replayed" * verdict.replayed
            print(model_type, verdict.mode, f"{verdict.error:.1e}", replayed, verdict.reason, sep="\t", flush=True)
    print(", ".join(f"{count} {mode}" for mode, count in counts.items()))
    return int(any(fault in counts for fault in conform.FAULTS))


if __name__ == "__main__":
    raise SystemExit(main())
