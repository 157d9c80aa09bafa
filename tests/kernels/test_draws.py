from tests.kernels.draws import assert_references_tokens, every_size
from tests.kernels.harness import every_level, threads


@every_level
@every_size
def test_rows_of_every_kind_get_the_references_tokens(backend, size, dtype):
    with threads(3):
        assert_references_tokens(backend, size, dtype, 96)
