"""Libraries that serve one kind of model, each behind the call that it stands in for. All run in float32."""

import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import huggingface_hub
import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

Specialist = tuple[str, Callable[..., Any]]  # the library's name, and the call


def _converted(name: str, kind: str) -> Any:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        load = getattr(ctranslate2, kind, None) or getattr(ctranslate2.models, kind)
        return load(folder, compute_type="float32", intra_threads=torch.get_num_threads())


def ctranslate2_text(name: str) -> Specialist:
    translator, tokenizer = _converted(name, "Translator"), AutoTokenizer.from_pretrained(name)
    start = GenerationConfig.from_pretrained(name).decoder_start_token_id

    def generate(
        input_ids: Tensor, attention_mask: Tensor, max_new_tokens: int, min_new_tokens: int, **_: Any
    ) -> Tensor:
        rows = zip(input_ids, attention_mask.bool(), strict=True)
        sources = [tokenizer.convert_ids_to_tokens(row[kept].tolist()) for row, kept in rows]
        lengths = {"max_decoding_length": max_new_tokens, "min_decoding_length": min_new_tokens}
        results = translator.translate_batch(sources, beam_size=1, **lengths)
        return torch.tensor([[start, *tokenizer.convert_tokens_to_ids(each.hypotheses[0])] for each in results])

    return "CTranslate2", generate


def ctranslate2_speech(name: str) -> Specialist:
    import ctranslate2

    whisper, config = _converted(name, "Whisper"), GenerationConfig.from_pretrained(name)

    def generate(input_features: Tensor, language: str, max_new_tokens: int, **_: Any) -> Tensor:
        prompt = [config.decoder_start_token_id, config.lang_to_id[f"<|{language}|>"], config.task_to_id["transcribe"]]
        results = whisper.generate(
            ctranslate2.StorageView.from_array(input_features.contiguous().numpy()),
            [[*prompt, config.no_timestamps_token_id]] * len(input_features),
            beam_size=1,
            max_length=2 * max_new_tokens,  # it writes at most half of this
            suppress_tokens=[*config.suppress_tokens, config.eos_token_id],
        )
        return torch.tensor([each.sequences_ids[0] for each in results])

    return "CTranslate2", generate


def onnx_runtime(name: str) -> Specialist:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"), options)

    def forward(**inputs: Tensor) -> Any:
        (states,) = session.run(["last_hidden_state"], {name: each.numpy() for name, each in inputs.items()})
        return SimpleNamespace(last_hidden_state=torch.from_numpy(states))

    return "ONNX Runtime", forward
