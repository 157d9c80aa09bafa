"""One model over several devices. Every rank runs this script, makes the same calls, and gets the same results.

torchrun --nproc-per-node 2 examples/parallel.py --tensor 2
torchrun --nproc-per-node 4 examples/parallel.py --tensor 2 --pipeline 2 --experts
"""

import argparse
import os

import regraft

QUESTIONS = ["What is the capital of Peru?", "Name three noble gases.", "Why do leaves turn red in autumn?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each layer")
    parser.add_argument("--pipeline", type=int, default=1, help="stages")
    parser.add_argument("--experts", action="store_true", help="deal out whole experts")
    args = parser.parse_args()
    split = {"tensor_parallel": args.tensor, "pipeline_parallel": args.pipeline, "expert_parallel": args.experts}
    is_first = os.environ.get("RANK", "0") == "0"

    with regraft.load(args.model, **split) as engine:
        conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
        answers = engine.chat(conversations, max_new_tokens=24, temperature=0.7, progress=is_first)
    if is_first:
        for question, answer in zip(QUESTIONS, answers, strict=True):
            print(f"{question}\n  {answer.text!r}")


if __name__ == "__main__":
    main()
