"""Importing this registers the model `regraft` with lm-evaluation-harness.

It tokenises, truncates and stops as the harness's `hf` model does, so that their scores can be compared.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import lm_eval.models  # noqa: F401  the harness lists its own models only while its registry is empty
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils
from lm_eval.models.utils import handle_stop_sequences, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from regraft.adapter.checkpoint.tokenizer import tokenizer_of, with_own_template
from regraft.api import load, wrap
from regraft.engine.engine import Engine
from regraft.errors import RequestError
from regraft.runtime.requests import ScoreRequest
from regraft.sampling.parameters import Sampling, per_prompt
from regraft.sampling.processors import FILTERS
from regraft.text.prompts import Prompt, refuse

_log = logging.getLogger("regraft")

_AT_ONCE = 4096  # requests, each of which holds copies of its tokens
_NEW_TOKENS = 256  # the harness's default
_TOP_K = 50  # transformers' default


class _HarnessScoring(ScoreRequest):
    """The harness never feeds the last token to the model, so it does not count towards the length."""

    def lengths(self) -> tuple[int, int]:
        return (len(self.prompt) + len(self.targets) - 1,) * 2


def _in_parts(order: list[int], title: str, hidden: bool) -> Iterator[tuple[list[int], Any]]:
    with tqdm(total=len(order), desc=title, disable=hidden) as bar:
        for start in range(0, len(order), _AT_ONCE):
            yield order[start : start + _AT_ONCE], bar


@register_model("regraft")
class RegraftLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. Arguments that the `hf` model has too mean the same.

    Args:
        pretrained: A Hub id, a folder, a live transformers model or an Engine.
        batch_size, max_batch_size: The harness always passes these. The engine forms its own batches.
        options: For `regraft.load`, or with a live model for `regraft.wrap`.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        tokenizer: Any = None,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        peft: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if max_length and not isinstance(pretrained, Engine):
            options["max_length"] = max_length
        if isinstance(pretrained, str | os.PathLike):
            if device == "cuda:0" and not torch.cuda.is_available():  # the harness's default on every machine
                device = None
            self.engine = load(pretrained, device=device or "auto", **options)
        elif not isinstance(pretrained, Engine):
            self.engine = wrap(pretrained, **options)
        elif options:
            raise TypeError(f"{', '.join(options)} cannot be set on an engine that exists. Pass its model instead.")
        else:
            self.engine = pretrained
        self._adapter = None if peft is None else str(peft)
        if self._adapter:
            self.engine.load_adapter(self._adapter, self._adapter)
        model = self.engine.model
        access: dict[str, Any] = {}
        if tokenizer is None and (self.engine.tokenizer is None or add_bos_token is not None):
            tokenizer = model.name_or_path
            if not tokenizer:
                raise TypeError("This model was not loaded from a checkpoint. Pass its tokenizer too.")
            access = {name: options[name] for name in ("revision", "token") if name in options}
        if isinstance(tokenizer, str):
            access |= {} if add_bos_token is None else {"add_bos_token": add_bos_token}
            trusted = options.get("trust_remote_code", False)
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trusted, **access)
        # `hf` knows no processors, and gives a template its messages as strings.
        self.tokenizer: Any = with_own_template(self.engine.tokenizer if tokenizer is None else tokenizer_of(tokenizer))
        if self.engine is not pretrained or self.engine.tokenizer is None:
            self.engine.tokenizer = self.tokenizer

        # Not engine.max_length, which also follows rope scaling and free memory, and so would cut other contexts.
        self._max_length = (
            max_length or self.engine.options.max_length or resolve_max_length(model.config, self.tokenizer)
        )
        self.backend = "seq2seq" if model.config.is_encoder_decoder else "causal"
        self._device, self._add_bos_token = model.device, add_bos_token
        prefixes = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._prefix = next((token for token in prefixes if token is not None), None)
        self._prefix_text = None if self._prefix is None else self.tokenizer.decode(self._prefix)
        self._think_end = int(think_end_token) if str(think_end_token).isdigit() else think_end_token  # type: ignore[arg-type]
        self._template_arguments = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, or the reasoning would be scored as the answer.")

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self._prefix

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        model = self.engine.model
        info = {"model_num_parameters": model.num_parameters(), "model_dtype": str(model.dtype)}
        return info | {"regraft_report": dict(self.engine.report.lines())}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        if add_special_tokens is None:
            is_templated = self._prefix_text is not None and string.startswith(self._prefix_text)
            add_special_tokens = not is_templated and self._add_bos_token is not False
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        options |= {"tokenize": False, **self._template_arguments}
        try:
            return self.tokenizer.apply_chat_template(chat_history, **options)
        except jinja2.TemplateError:
            _log.warning("The chat template refuses the conversation, so its system message is left out.")
            messages = [message for message in chat_history if message["role"] != "system"]
            return self.tokenizer.apply_chat_template(messages, **options)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False, **kwargs: Any) -> list[Any]:
        """Each request is (its key in the harness's cache, context, continuation)."""
        pairs = [self._fitted(context, continuation) for _, context, continuation in requests]
        for context, continuation in pairs:
            both = len(context) + len(continuation) - 1
            self._require_room(both if self.backend == "causal" else max(len(context), len(continuation)))
        self._note_cuts(sum(pair != tuple(request[1:]) for pair, request in zip(pairs, requests, strict=True)))
        answers: list[Any] = [None] * len(requests)
        # Sorted, requests that begin alike run together, and find each other's work in the prefix cache.
        order = sorted(range(len(pairs)), key=pairs.__getitem__)
        for part, bar in _in_parts(order, "Running loglikelihood requests", disable_tqdm):
            builder, scorings = self.engine.request_builder(), []
            builder.require_head()
            for index in part:
                context, continuation = pairs[index]
                if isinstance(cause := builder.reader.check(Prompt(context + continuation)), str) or not context:
                    refuse({index: cause if context else "its context has no tokens"})  # type: ignore[dict-item]
                scorings.append(_HarnessScoring(index, Prompt(context), continuation))
            with self.engine.submit(builder.adopt(scorings, self._adapter), look_for_changes=False) as submission:
                for scoring, _ in submission:
                    score = scoring.result()
                    answers[scoring.index] = answer = (sum(score.logprobs), score.is_greedy)
                    if (key := requests[scoring.index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", key, answer)
                    bar.update()
        return answers

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        limit = self.max_length
        if len(continuation) > limit:
            raise RequestError(f"A continuation has {len(continuation)} tokens. Raise max_length from {limit}.")
        room = limit if self.backend == "seq2seq" else min(limit + 1 - len(continuation), limit)
        return (context if len(context) <= room else context[-room:]), continuation

    def _require_room(self, length: int) -> None:
        if length > self.engine.max_length:
            raise RequestError(
                f"A request has {length} tokens, which max_length={self.max_length} allows, but the engine has room "
                f"for {self.engine.max_length}. Set max_length, to cut contexts to less or to ask the engine for more."
            )

    def _note_cuts(self, count: int) -> None:
        if count:
            _log.warning("%d contexts were cut at the left to fit max_length=%d.", count, self.max_length)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        answers, cuts = [""] * len(requests), 0
        order = sorted(range(len(requests)), key=lambda index: requests[index].args[0])
        for part, bar in _in_parts(order, "Running generate_until requests", disable_tqdm):
            prompts, samplings = [], []
            for index in part:
                context, options = requests[index].args
                tokens = self.tok_encode(context) or [self.prefix_token_id]
                sampling, room = self._sampling(options, len(tokens))
                cuts += len(tokens) > room
                prompts.append(tokens[-room:])
                samplings.append(sampling)
            for completion in self.engine.as_completed(prompts, samplings):
                index, stops = part[completion.index], samplings[completion.index].stop_strings
                answers[index] = self._answer(completion.token_ids, list(stops or ()))
                self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
                bar.update()
        self._note_cuts(cuts)
        return answers

    def _sampling(self, task_options: dict[str, Any], prompt_length: int) -> tuple[Sampling, int]:
        """And how many tokens that leaves for the context."""
        options = dict(utils.normalize_gen_kwargs(task_options, _NEW_TOKENS))
        new_tokens = options.pop("max_gen_toks")
        room = self.max_length - (new_tokens if self.backend == "causal" else 0)
        if room < 1:
            raise RequestError(f"max_gen_toks={new_tokens} leaves no room for a context. Lower it or raise max_length.")
        # `hf` limits the total, of which an encoder-decoder's input takes nothing and its start token one.
        context = min(prompt_length, room)
        total = options.pop("max_length", None) or context + new_tokens
        new_tokens = max(total - (context if self.backend == "causal" else 1), 1)
        self._require_room(min(total, self.max_length) if self.backend == "causal" else context)
        # Under `hf`, a stop sequence ends no beam until all have one, so its answers would differ.
        if options.setdefault("num_beams", self.engine.model.generation_config.num_beams or 1) != 1:
            raise RequestError(
                "This task or checkpoint asks for beam search, which stops otherwise here. Use --model hf."
            )
        stops = [stop for stop in handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token) if stop]
        if options["do_sample"]:
            options.setdefault("seed", int(torch.randint(1 << 62, ())))  # the harness seeds torch
            if self.engine.model.generation_config.top_k is None:
                options.setdefault("top_k", _TOP_K)
        else:  # `generate` does not read them, so a task may have any value there
            options = {name: value for name, value in options.items() if name not in FILTERS}
        options |= {"max_new_tokens": new_tokens, "stop_strings": stops or None, "adapter": self._adapter}
        (sampling,), _ = per_prompt(None, options, 1)
        return sampling, room

    def _answer(self, tokens: list[int], stops: list[str]) -> str:
        if not isinstance(self._think_end, int):
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            return utils.postprocess_generated_text(text, stops, self._think_end)
        start = max((at + 1 for at, token in enumerate(tokens) if token == self._think_end), default=0)
        text = self.tokenizer.decode(tokens[start:], skip_special_tokens=True)
        return utils.postprocess_generated_text(text.lstrip(), stops, None)
