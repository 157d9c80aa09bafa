"""Checks, as whole modules, the attention for which a model computes a mask or a bias.

A real budget leaves no key out of a short text, and a long one would take minutes. So both sides run with small
budgets. Each checked module hands on what the model's own gave, so that a near tie spoils one row and no later layer.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.check import verify
from regraft.adapter.check.comparison import EXACT, INTEGERS, MismatchError
from regraft.adapter.check.probe import Probe
from regraft.adapter.rewrite.twin import own_code, twin
from regraft.cache.storage import ProbeStorage
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend

_GROUP_SIZES = ("compress_ratio", "index_kpool", "compression")  # of budgets that count tokens
_BUDGETS = ("index_topk", "token_budget", "pool_size", "keep_window_size", "rel_extent")
_SMALL = {"topk": 4, "num_local_tokens": 2, "num_sink_tokens": 2, "topk_blocks": 3, "block_size": 4}
_AGREEING_ROWS = 0.9
_LAST_CHUNK = 5


class _Enough(Exception):
    pass


def _with_small_budgets(model: nn.Module, names: Sequence[str]) -> Any:
    model = twin(model)
    for name in set(names):
        has_budget = False
        for module in model.get_submodule(name).modules():
            fields = vars(module)
            budget = 2 * max(4, *(fields.get(size, 0) for size in _GROUP_SIZES))
            for key, most in (dict.fromkeys(_BUDGETS, budget) | _SMALL).items():
                if isinstance(fields.get(key), int):
                    fields[key], has_budget = min(fields[key], most), True
        if not has_budget and any(part.endswith("indexer") for part, _ in model.get_submodule(name).named_modules()):
            raise UnsupportedModelError(f"the indexer of {name} has a budget that the self-check cannot find")
    return model


@contextlib.contextmanager
def _first_calls(
    model: nn.Module, names: Sequence[str], replace: Callable[[int, Tensor], Tensor | None]
) -> Iterator[None]:
    """Gives `replace` the number and the output of each of these calls, and ends the forward pass after the last."""
    numbers = iter(range(len(names)))

    def hook(module: nn.Module, args: tuple, result: tuple) -> tuple | None:
        other = replace(number := next(numbers), result[0])
        if number == len(names) - 1:
            raise _Enough
        return None if other is None else (other, *result[1:])

    with contextlib.ExitStack() as stack, contextlib.suppress(_Enough):
        for name in set(names):
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield


def _code_and_numbers(module: nn.Module) -> tuple:
    return own_code(module), *(value for value in vars(module).values() if type(value) is float)


def _calls_to_check(probe: Probe) -> list[str]:
    """Up to the second of each kind, which may reuse what the first chose."""
    computed, counts, end = [seen for seen in probe.attention if seen.is_computed], collections.Counter[tuple](), 0
    for number, seen in enumerate(computed):
        counts[kind := (seen.mask_spec, *map(_code_and_numbers, seen.module.modules()))] += 1
        end = number + 1 if counts[kind] <= 2 else end
    return [seen.name for seen in computed[:end]]


def check_choices(
    probe: Probe, forward: Callable[..., Tensor], paged: nn.Module, backend: Backend, vocabulary: int, rounded: bool
) -> Iterator[float]:
    """`forward` takes the arguments of `PagedModel.forward`, and `paged` is its module in float32."""
    if not (names := _calls_to_check(probe)):
        return
    stock, paged = Probe(_with_small_budgets(probe.model, names)), _with_small_budgets(paged, names)
    sizes = [vars(module).get(size, 0) for module in paged.modules() for size in (*_GROUP_SIZES, "compress_rate")]
    length = 36 + 3 * max(size for size in sizes if isinstance(size, int))
    ids = verify.probe_ids(vocabulary, 0, backend.device, length, distinct=True)  # equal tokens may have equal scores
    stock.tokens, expected = length, list[Tensor]()
    with _first_calls(stock.model, names, lambda _, out: expected.append(out)):
        stock.watch(lambda model: model(input_ids=ids[None], use_cache=False))

    storage, errors = ProbeStorage(backend, 1, length), [list[Tensor]() for _ in names]

    def compare(positions: Tensor, number: int, actual: Tensor) -> Tensor:
        own = expected[number][:, positions]
        errors[number].append(verify.row_errors(actual[0], own[0], torch.ones_like(own[0], dtype=torch.bool)))
        return own

    for start, count in ((0, length - _LAST_CHUNK), (length - _LAST_CHUNK, _LAST_CHUNK)):
        _, positions = verify.fill(storage, [(0, start, count)], backend.device)
        with _first_calls(paged, names, functools.partial(compare, positions)):
            forward(storage, verify.probe_inputs(ids, positions) | {"logit_rows": positions[:1] * 0}, module=paged)
    for name, rows in zip(names, errors, strict=True):
        error = torch.cat(rows).quantile(_AGREEING_ROWS).item()
        if not error <= (INTEGERS if rounded else EXACT):
            raise MismatchError(f"{name} differs from the model's own by {error:.2g} of its spread when keys are far")
        yield error
