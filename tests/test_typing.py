"""What a type checker tells a user of the package."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import regraft
from regraft.engine.keywords import SamplingArgs
from regraft.options import EngineKeywords, EngineOptions

PROGRAM = """
from collections.abc import Iterator
from typing import assert_type

from torch import Tensor

import regraft
from regraft import Completion, Piece, Score

engine = regraft.load("folder", max_requests=4, speculation=regraft.Draft("small"))
hello = [{"role": "user", "content": "Hello"}]
assert_type(engine.generate("text", max_new_tokens=4), Completion)
assert_type(engine.generate([1, 2]), Completion)
assert_type(engine.generate(["one", "two"], regraft.Sampling(seed=1)), list[Completion])
assert_type(engine.generate([[1], [2]]), list[Completion])
assert_type(engine.generate("text", num_return_sequences=2), list[Completion])
assert_type(engine.chat(hello), Completion)
assert_type(engine.chat([hello, hello], tools=[]), list[Completion])
assert_type(engine.stream(hello, temperature=0.5), Iterator[Piece])
assert_type(engine.score("one", "two"), Score)
assert_type(engine.score("one", ["two", "three"]), list[Score])
assert_type(engine.embed(["one"], "mean"), Tensor)
assert_type(engine.embed(["one"], None), list[Tensor])
assert_type(engine.embed(["one"], normalize=True, truncation=True, prompt_name="query"), Tensor)
assert_type(engine.score("one", "two", truncation="only_first"), Score)
engine.classify([{"text": "one", "text_pair": "two"}], truncation="only_second")
engine.classify("one", truncation="end")  # type: ignore[arg-type]
engine.generate("text", max_tokens=4)  # type: ignore[call-overload]
regraft.load("folder", quantization="int3")  # type: ignore[arg-type]


async def main() -> None:
    assert_type(await engine.agenerate("text"), Completion)
    assert_type(await engine.agenerate(["text"]), list[Completion])
"""


def test_results_have_the_type_that_the_prompts_call_for(tmp_path):
    """The project's settings also make an `ignore` that is not needed an error."""
    (tmp_path / "program.py").write_text(PROGRAM)
    root = Path(regraft.__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "program.py"], cwd=root, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert (root / "regraft" / "py.typed").exists()


def test_the_keywords_are_the_fields():
    def names(kind):
        return {field.name for field in dataclasses.fields(kind)}

    assert names(regraft.Sampling) == {*SamplingArgs.__annotations__, "num_return_sequences"}
    assert names(EngineOptions) == {*EngineKeywords.__annotations__}
