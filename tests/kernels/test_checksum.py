import random

import pytest
import torch

from regraft.kernels import addresses
from tests.kernels.harness import REFERENCE, THREAD_COUNTS, every_level, noise, threads


def tensors_of_every_form(device="cpu"):
    matrix, flags = noise(301, 515).to(device), (noise(1001) > 0).to(device)
    views = [matrix.T, matrix[7:, 3::2], matrix[5].expand(9, -1), matrix.bfloat16().flatten()[1:], flags[3:]]
    return [matrix[:0], matrix, matrix[:0, ::2], matrix[3, 4], flags, matrix[:3].double(), *views, matrix[:0]]


@every_level
def test_the_kernel_gives_the_references_sums(backend):
    tensors = tensors_of_every_form()
    for count in THREAD_COUNTS:
        with threads(count):
            assert backend.checksums(tensors) == REFERENCE.checksums(tensors)
    assert backend.checksums([]) == REFERENCE.checksums([]) == []


@every_level
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_edits_change_the_sum(backend, dtype):
    tensor, choices = noise(70_001).to(dtype), random.Random(0)
    bits, sums = tensor.view(torch.uint8), backend.checksums([tensor])
    for at in (0, len(bits) - 1, *choices.sample(range(len(bits)), 20)):
        bits[at] ^= 1 << choices.randrange(8)
        sums += backend.checksums([tensor])
    for distance in (1, 2, 16, 32, 1 << 16):
        tensor[[0, distance]] = tensor[[distance, 0]]
        sums += backend.checksums([tensor])
        tensor[[0, distance]] *= -1  # in a plain sum, two signs cancel
        sums += backend.checksums([tensor])
    assert len(set(sums)) == len(sums)


def test_the_addresses_of_dictionaries_match_their_reference():
    first, second = {"a": [], 3: None}, {"b": 1.5}
    tables = [first, {}, second]
    assert addresses.addresses(tables) == addresses.reference(tables) != addresses.reference([first | second, {}, {}])
