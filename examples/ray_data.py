"""A large offline job: Ray Data reads, shards and writes, and each of its workers runs an engine of its own.

pip install "ray[data]"
python examples/ray_data.py prompts.jsonl answers/ --workers 8 --gpus 1

Each input line has a "prompt". The output has the same fields, and "text" and "finish_reason".
"""

import argparse
import os
from typing import Any

import ray

import regraft


class Answerer:
    """Ray makes one in each worker, and shows it only the GPU that it was given."""

    def __init__(self, model: str, max_new_tokens: int) -> None:
        self.engine, self.max_new_tokens = regraft.load(model), max_new_tokens

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": str(prompt)}] for prompt in batch["prompt"]]
        answers = self.engine.chat(conversations, max_new_tokens=self.max_new_tokens, temperature=0, progress=False)
        texts, reasons = [each.text for each in answers], [each.finish_reason for each in answers]
        return batch | {"text": texts, "finish_reason": reasons}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSON Lines file, or a folder of them")
    parser.add_argument("answers", help="the folder to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker; Ray sets its threads to match")
    parser.add_argument("--gpus", type=int, default=0, choices=(0, 1), help="for each worker")
    parser.add_argument("--batch", type=int, default=1024, help="prompts in a call; several times what runs at once")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    # Reading and writing take no share of a CPU, so that the workers may have them all.
    free = {"num_cpus": 0}
    prompts = ray.data.read_json(os.path.abspath(args.prompts), **free)
    answers = prompts.map_batches(
        Answerer,
        fn_constructor_args=(args.model, args.max_new_tokens),
        batch_size=args.batch,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        num_cpus=args.cpus,
        num_gpus=args.gpus,
    )
    answers.write_json(os.path.abspath(args.answers), ray_remote_args=free)


if __name__ == "__main__":
    main()
