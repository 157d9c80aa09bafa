"""Hides a number in a long text and asks the model for it.

python examples/pass_key.py --tokens 16000 --depths 0.1 0.5 0.9 --transformers
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import regraft

FILLER = "The river runs past the mill. The wheel turns all day. The miller sweeps the floor. "
QUESTION = "\n\nWhat is the pass key? Answer with the number only."
ANSWER_TOKENS = 16


def hide(tokenizer: Any, key: int, tokens: int, depth: float) -> list[int]:
    """A prompt of at most `tokens` tokens, with the key after the share `depth` of its text."""

    def prompt(repeats: int) -> list[int]:
        before = round(depth * repeats)
        text = f"{FILLER * before}The pass key is {key}. Remember it. {FILLER * (repeats - before)}{QUESTION}"
        if tokenizer.chat_template is None:
            return tokenizer.encode(f"{text}\nThe pass key is", verbose=False)
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    bare = len(prompt(0))
    if tokens < bare:
        raise SystemExit(f"The key and the question alone take {bare} tokens. Raise --tokens.")
    repeats = (tokens - bare) * 8 // (len(prompt(8)) - bare)
    while len(ids := prompt(repeats)) > tokens:
        repeats -= 1
    return ids


def ask(name: str, answer: Callable[[list[int]], str], cases: list[tuple[float, int, list[int]]]) -> None:
    for depth, key, prompt in cases:
        started = time.perf_counter()
        text = answer(prompt).strip()
        verdict = "found" if str(key) in text else "missed"
        seconds = time.perf_counter() - started
        print(
            f"{name:<12} {len(prompt)} tokens, depth {depth:.2f}: {verdict} {key} in {seconds:.1f} s: {text!r}",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=16000, help="the length of the prompt")
    parser.add_argument("--depths", type=float, nargs="+", default=[0.5], help="where to hide the key, from 0 to 1")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transformers", action="store_true", help="ask transformers' generate too")
    args = parser.parse_args(arguments)
    if not all(0 <= depth <= 1 for depth in args.depths):
        parser.error("--depths takes numbers from 0 to 1")

    # Without the prefix cache, each time is that of the whole prompt.
    with regraft.load(args.model, dtype=args.dtype, prefix_cache=False) as engine:
        if args.tokens + ANSWER_TOKENS > engine.max_length:
            parser.error(f"this model allows --tokens up to {engine.max_length - ANSWER_TOKENS}")
        tokenizer, device, keys = engine.tokenizer, engine.model.device, random.Random(args.seed)
        hidden = [(depth, keys.randrange(10_000, 100_000)) for depth in args.depths]
        cases = [(depth, key, hide(tokenizer, key, args.tokens, depth)) for depth, key in hidden]
        ask("regraft", lambda prompt: engine.generate(prompt, max_new_tokens=ANSWER_TOKENS, temperature=0).text, cases)

    if args.transformers:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(device)

        def stock(prompt: list[int]) -> str:
            ids = torch.tensor([prompt], device=device)
            out = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=ANSWER_TOKENS, do_sample=False
            )
            return tokenizer.decode(out[0, len(prompt) :], skip_special_tokens=True)

        ask("transformers", stock, cases)


if __name__ == "__main__":
    main()
