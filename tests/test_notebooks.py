"""Runs the notebooks of examples/ in a real kernel, with a tiny model in place of theirs, and two training steps."""

from pathlib import Path

import pytest

from tests.saved import save_checkpoint

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

MODEL = '"HuggingFaceTB/SmolLM2-135M-Instruct"'
NOTEBOOKS = [Path(__file__).parents[1] / "examples" / name for name in ("tour.ipynb", "training_loop.ipynb")]


def test_the_notebooks_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # more would spin against the other tests' threads
    checkpoint = save_checkpoint(tmp_path, num_hidden_layers=1)
    cells = ["import gc; gc.disable()"]  # the collector takes much of the imports' time
    for path in NOTEBOOKS:  # in one kernel, since starting it takes most of the time
        own = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
        assert "".join(own).count(MODEL) == 1
        own = [source.replace(MODEL, repr(checkpoint)).replace("max_steps=8", "max_steps=2") for source in own]
        cells += [*own, "%reset -f"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert all(title in html for title in ("regraft engine", "regraft report", "finish reason"))
    text = "".join(output.get("text", "") for output in outputs)
    assert all(line in text for line in ("step 2: reward", "temperature 0.7: ["))
