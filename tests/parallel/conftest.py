import pytest

from tests.parallel.ranks import World


@pytest.fixture(scope="session")
def two():
    with World(2) as world:
        yield world


@pytest.fixture(scope="session")
def four():
    with World(4) as world:
        yield world
