from tests.kernels.test_checksum import tensors_of_every_form
from tests.kernels.triton.harness import DEVICE, REFERENCE, own_kernels


def test_the_kernel_gives_the_references_sums():
    tensors = tensors_of_every_form(DEVICE)
    assert own_kernels().checksums(tensors) == REFERENCE.checksums(tensors)
    assert own_kernels().checksums([]) == []
