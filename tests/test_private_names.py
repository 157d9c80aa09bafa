import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import regraft
from regraft import private_names

DECLARED = list(private_names.DECLARED)


@pytest.mark.parametrize(("owner", "name"), DECLARED)
def test_the_name_exists(owner, name):
    """One that is only ever set on instances shows in its owner's source."""
    found = pkgutil.resolve_name(owner)
    assert hasattr(found, name) or re.search(rf"\b{name}\b", inspect.getsource(found))


def test_a_missing_name_is_named_when_it_is_used(monkeypatch):
    monkeypatch.setattr(private_names, "DECLARED", [])
    uses = private_names.find("torch.gone", "_function"), private_names.Attribute("torch.nn:Module", "_field")
    for use, name in zip(uses, ("torch.gone._function", "torch.nn.Module._field"), strict=True):
        with pytest.raises(RuntimeError, match=rf"regraft needs {name}, which torch \d"):
            use(object())


def test_regraft_imports_without_a_name_that_a_later_call_needs():
    script = """
import transformers.distributed.parallel_utils as utils
import transformers.modeling_utils
del utils._get_parameter_plan
import regraft
from regraft.adapter import compat
compat.get_parameter_plan("weight", {})
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RuntimeError: regraft needs transformers.distributed.parallel_utils._get_parameter_plan" in run.stderr


def test_no_other_module_spells_them():
    """Ruff finds private attributes. This finds names in strings and imports."""
    names = "|".join({name for _, name in DECLARED})
    pattern = re.compile(rf"""["']({names})["']|[(,] ?({names})=|^from (torch|transformers)\S*(\._| import _)""", re.M)
    files = [path for path in Path(regraft.__file__).parent.rglob("*.py") if not path.name.endswith("compat.py")]
    assert [path.name for path in files if pattern.search(path.read_text())] == []
