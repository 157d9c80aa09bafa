"""Convert the race's models to GGUF with the converter in llama.cpp's source tree, and quantise two of them."""

import argparse
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.models import GGUF_MODELS, RACE_MODELS, gguf_path, model_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    source = parser.parse_args().source
    converter = source / "convert_hf_to_gguf.py"
    if not converter.is_file():
        parser.error(f"{source} holds no {converter.name}; name llama.cpp's source folder")
    if not (
        quantize := shutil.which("llama-quantize", path=source / "build" / "bin") or shutil.which("llama-quantize")
    ):
        parser.error(f"llama-quantize is neither in {source / 'build' / 'bin'} nor on the PATH; build that target")
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.jamba import JambaModel

    # The converter expects Jamba's own SentencePiece vocabulary, and the random Jamba has SmolLM2's.
    JambaModel.set_vocab = JambaModel._set_vocab_gpt2
    for model in RACE_MODELS:
        gguf_path(model).parent.mkdir(parents=True, exist_ok=True)
        sys.argv = [str(converter), model_path(model), "--outtype", "bf16", "--outfile", str(gguf_path(model))]
        runpy.run_path(str(converter), run_name="__main__")
    for model, kind in [*GGUF_MODELS.values(), ("dense", "Q4_0"), ("moe", "Q4_0")]:
        subprocess.run([quantize, gguf_path(model), gguf_path(f"{model}-{kind}"), kind], check=True)


if __name__ == "__main__":
    main()
