"""Rounds a model's int4 weights again, so that their errors cancel on the inputs that they really get.

The model runs once on some tokens, with each matrix read from its source and multiplied in floats. So only one matrix
is held unquantised at a time. Rows that are kept back give the divergence of the result from the unquantised model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from regraft.adapter.check.probe import quiet_about_kernels
from regraft.adapter.checkpoint.stored import Scratch
from regraft.adapter.handover import without_sampling
from regraft.adapter.rewrite.quantizing import Source
from regraft.adapter.rewrite.twin import twin, wrap_outside
from regraft.errors import RequestError
from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend, recorder
from regraft.kernels.draws import DrawRow
from regraft.kernels.quantized import Feedback, QuantizedWeight

SAMPLES, SAMPLE_TOKENS = 48, 16  # of the text that a model writes itself
ROW_TOKENS = 128  # a caller's texts are cut into rows of so many
BLOCK, EXPERT_BLOCK = 128, 64  # inputs whose weights make up for each other. One expert sees few rows.
KEPT_BACK = 128  # tokens, about
_LOUDEST = 3  # times the median row


def sampled_rows(model: Any, backend: Backend, vocabulary: int, most_tokens: int) -> Tensor:
    """[rows, tokens] that the model writes at temperature 1, each from a random token. They are the same every time."""
    model, generator = twin(model, "eager"), torch.Generator().manual_seed(0)
    model.generation_config = without_sampling(None)
    ids = torch.randint(vocabulary // 64, vocabulary // 4 + 1, (SAMPLES, 1), generator=generator, device="cpu")
    start = getattr(model.config.get_text_config(), "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < vocabulary:
        ids[::2] = start

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        uniforms = torch.rand(len(scores), generator=generator, dtype=torch.float32, device="cpu")
        rows = [DrawRow(uniform) for uniform in uniforms.tolist()]
        tokens = [[int(numbers[0])] for numbers in backend.draw(scores[:, :vocabulary], rows).wait()]
        return scores.scatter_(1, torch.tensor(tokens, device=scores.device), torch.inf)

    ids, length = ids.to(backend.device), min(SAMPLE_TOKENS, most_tokens)
    with quiet_about_kernels():
        settings = {"max_length": length, "do_sample": False, "eos_token_id": None, "synced_gpus": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[draw], **settings)


def given_rows(texts: Sequence[Sequence[int]], device: torch.device, most_tokens: int, vocabulary: int) -> Tensor:
    """The texts end to end, as at least two rows. The last row reaches back if it would be short."""
    ids = [token for text in texts for token in text]
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise RequestError(f"calibration has the token {outside[0]}. Use ids from 0 to {vocabulary - 1}.")
    length = min(ROW_TOKENS, most_tokens, len(ids) // 2)
    starts = (min(at, len(ids) - length) for at in range(0, len(ids), length))
    return torch.tensor([ids[start : start + length] for start in starts], device=device)


def _on_kept_rows(original: Callable) -> Callable:
    return lambda self, hidden: original(self, hidden[: vars(self)["_kept_rows"]])


@torch.no_grad()
def calibrate(model: Any, sources: Mapping[ops.Weight, Source], backend: Backend, rows: Tensor) -> float | None:
    """Changes the weights in place. Returns the mean KL divergence of the next token, if the model predicts one."""
    kept = min(-(-KEPT_BACK // rows.shape[1]), len(rows) // 2) if model.can_generate() else 0
    model, calibrator = twin(model, "eager"), _Calibrator(sources, backend, rows.numel(), kept * rows.shape[1])
    if kept and (head := model.get_output_embeddings()) is not None:
        vars(head)["_kept_rows"] = kept
        wrap_outside(head, _on_kept_rows)
    token = recorder.set(calibrator.run)
    try:
        with quiet_about_kernels():
            exact = model(input_ids=rows, use_cache=False)
    finally:
        recorder.reset(token)
    if not kept:
        return None
    logits = exact.logits[:kept], model(input_ids=rows[:kept], use_cache=False).logits
    expected, actual = (each.flatten(0, 1).float().log_softmax(1) for each in logits)
    terms = (expected.exp() * (expected - actual)).masked_fill(expected == -torch.inf, 0)
    return float(terms.sum(1).mean().clamp(min=0))


class _Calibrator:
    """Takes each kernel call of a pass of `tokens`, of which the first `kept` are kept back."""

    def __init__(self, sources: Mapping[ops.Weight, Source], backend: Backend, tokens: int, kept: int) -> None:
        self._sources, self._backend, self._tokens, self._kept = sources, backend, tokens, kept
        self._scratch, self._floats = Scratch(), dict[tuple, ops.Weight]()
        self._last: tuple[Tensor, Feedback] | None = None  # queries, keys and values have the same inputs

    def run(self, operation: Any, execute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if (source := self._sources.get(weight := getattr(operation, "weight", None))) is None:  # type: ignore[arg-type]
            return execute(*inputs)
        assert isinstance(weight, QuantizedWeight)
        matrices = self._scratch.read(source.tensor).detach()
        matrices = matrices.mT if source.transposed else matrices
        if isinstance(operation, ops.Lookup):
            return matrices[inputs[0]].float()
        if weight.format.bits < 8:
            self._backend.requantize(weight, matrices, self._feedback(weight.groups, *inputs))
        return self._backend.execute(type(operation)(self._packed(matrices), operation.bias), *inputs)

    def _packed(self, matrices: Tensor) -> ops.Weight:
        """In the memory of the last of this shape, since fresh memory would cost more than the packing."""
        if (weight := self._floats.get(kind := (matrices.shape, matrices.dtype))) and weight.packed:
            self._backend.repack([(weight, matrices)])
        else:
            self._floats[kind] = self._backend.pack(matrices)
        return self._floats[kind]

    def _feedback(self, groups: int, x: Tensor, ids: Tensor | None = None) -> Feedback:
        if self._last and self._last[0].is_set_to(x):
            return self._last[1]
        used = slice(self._kept if len(x) == self._tokens else 0, None)
        rows = x[used].float()
        # A text's first token has huge activations, and in short rows it would count for far too much.
        norms = rows.norm(dim=-1, keepdim=True)
        rows = rows * (_LOUDEST * norms.median() / norms).nan_to_num(1).clamp(max=1)
        parts, block = [rows.flatten(0, -2)], BLOCK
        if ids is not None and x.shape[1] > 1:  # each expert has inputs of its own
            parts, block = [rows[ids[used] == group] for group in range(groups)], EXPERT_BLOCK
        samples = torch.tensor(list(map(len, parts)), device=x.device)
        self._last = x, Feedback.of(torch.stack([_moments(part, block) for part in parts]), samples)
        return self._last[1]


def _moments(x: Tensor, block: int) -> Tensor:
    """[rows, depth] -> the sums of the inputs' products [blocks, block, block]"""
    blocks = functional.pad(x, (0, -x.shape[1] % block)).unflatten(1, (-1, block)).transpose(0, 1)
    return blocks.mT @ blocks
