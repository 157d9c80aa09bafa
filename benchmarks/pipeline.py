"""`pipeline("text-generation")` before and after `regraft.patch`: `python -m benchmarks.pipeline`."""

import argparse
import random
import time

import transformers

import regraft
from benchmarks.models import CHECKPOINTS, model_path
from benchmarks.workloads import passage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dense", choices=CHECKPOINTS)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], choices=["bfloat16", "float32"])
    parser.add_argument("--prompts", type=int, default=32, help="they run as one batch")
    parser.add_argument("--longest", type=int, default=48, help="tokens; lengths are uniform from 8 to this")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    path, draws = model_path(args.model), random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    texts = [tokenizer.decode(passage(path, draws, draws.randint(8, args.longest))) for _ in range(args.prompts)]

    def measure(pipeline: transformers.Pipeline) -> tuple[float, list]:
        pipeline(["Warm", "up, please"], max_new_tokens=2, do_sample=False, batch_size=2)
        started = time.perf_counter()
        results = pipeline(texts, max_new_tokens=args.new_tokens, do_sample=False, batch_size=len(texts))
        return time.perf_counter() - started, results

    print("| dtype | Stock (s) | Patched (s) | Speed-up | Same text |\n" + "|---" * 5 + "|")
    for dtype in args.dtypes:
        pipeline = transformers.pipeline("text-generation", path, tokenizer=tokenizer, dtype=dtype)
        stock, expected = measure(pipeline)
        with regraft.patch(pipeline.model):
            patched, actual = measure(pipeline)
        same = sum(ours == theirs for ours, theirs in zip(actual, expected, strict=True))
        print(f"| {dtype} | {stock:.1f} | {patched:.2f} | {stock / patched:.1f} | {same} of {len(texts)} |", flush=True)


if __name__ == "__main__":
    main()
