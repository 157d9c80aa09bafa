import warnings

import pytest
import torch

from regraft import kernels
from regraft.kernels import choose_backend
from regraft.kernels.cpu import levels

CPU = torch.device("cpu")
native = pytest.mark.skipif(not levels.available(), reason="the native kernels are not built")


@pytest.fixture
def not_built(monkeypatch):
    monkeypatch.setattr(levels, "module", lambda level: None)
    kernels._warn_not_built.cache_clear()
    yield
    kernels._warn_not_built.cache_clear()


@native
@pytest.mark.parametrize(("intel", "widest"), [(False, ["avx512", "avx512f"]), (True, ["avx512f", "avx512"])])
def test_the_fastest_level_is_the_default(monkeypatch, intel, widest):
    monkeypatch.delenv(levels.SETTING, raising=False)
    monkeypatch.setattr(levels.module("portable"), "is_intel", lambda: intel)
    offered = levels.available()
    assert offered == [
        level for level in ["amx", *widest, "avxvnni", "avx2", "i8mm", "dotprod", "portable"] if level in offered
    ]
    assert choose_backend("auto", CPU).description == f"native {offered[0]}"


@pytest.mark.parametrize("level", levels.available())
def test_the_setting_forces_a_level(monkeypatch, level):
    monkeypatch.setenv(levels.SETTING, level)
    assert choose_backend("cpu", CPU).description == f"native {level}"


@native
def test_a_bad_setting_names_the_levels_on_offer(monkeypatch):
    monkeypatch.setenv(levels.SETTING, "sse9")
    with pytest.raises(ValueError, match=r"REGRAFT_CPU_LEVEL is 'sse9'.*portable"):
        choose_backend("auto", CPU)


@native
def test_a_level_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(levels.module("portable"), "can_run", lambda level: level == "portable")
    monkeypatch.setenv(levels.SETTING, "avx512")
    with pytest.raises(ValueError, match="offers only"):
        choose_backend("auto", CPU)


def test_bad_choices_of_backend():
    with pytest.raises(ValueError, match=r"must be one of.*not 'fast'"):
        choose_backend("fast", CPU)
    with pytest.raises(ValueError, match="on meta"):
        choose_backend("cpu", torch.device("meta"))
    with pytest.raises(ValueError, match=r'cannot run on mps.*device="cpu"'):
        choose_backend("auto", torch.device("mps"))


def test_without_a_native_build_there_is_one_warning(not_built):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [choose_backend(name, CPU).name for name in ("torch", "auto", "auto")]
    assert names == ["torch"] * 3
    assert len(caught) == 1
    assert "C++ compiler" in str(caught[0].message)


def test_without_a_native_build_asking_for_it_raises(not_built):
    with pytest.raises(RuntimeError, match="were not built"):
        choose_backend("cpu", CPU)
