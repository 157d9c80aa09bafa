"""The three modules of the `gguf` package that reading needs.

Its `__init__` also imports mistral-common where that is installed, which takes a second and 35 MB. So this module
stands in for the package, and `import gguf` elsewhere is not affected.
"""

import importlib
import importlib.util

if (_found := importlib.util.find_spec("gguf")) is None:
    raise ModuleNotFoundError("GGUF files need the gguf package: pip install gguf", name="gguf")
__path__ = list(_found.submodule_search_locations or ())

constants = importlib.import_module(f"{__name__}.constants")
quants = importlib.import_module(f"{__name__}.quants")
tensor_mapping = importlib.import_module(f"{__name__}.tensor_mapping")
