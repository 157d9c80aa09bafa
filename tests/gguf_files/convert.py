"""Runs llama.cpp's converter on each list of arguments in a JSON list. A process of its own, since it needs its own `gguf`.

    python convert.py SOURCE JOBS

The converter knows a tokenizer by a hash, and so none that is made for a test. The files get no vocabulary.
"""

import json
import logging
import sys

source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:1] = [source, f"{source}/gguf-py"]
sys.modules["mistral_common"] = None  # optional, and slow to import

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402


def without_vocabulary(*arguments, **options):
    found = conversion.get_model_class(*arguments, **options)
    found.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    return found


convert_hf_to_gguf.get_model_class = without_vocabulary
logging.disable(logging.WARNING)
for arguments in jobs:
    sys.argv = ["convert_hf_to_gguf.py", *arguments, "--no-lazy"]
    try:
        convert_hf_to_gguf.main()
    except Exception:  # the test of this file then fails, and the others still run
        logging.exception(arguments)
