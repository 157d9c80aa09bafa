"""The tokenizer of a GGUF file, and the settings for generating that go with it."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend
from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

from regraft.adapter.checkpoint.gguf.reader import GgufFile
from regraft.errors import warn

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of token
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# `tokenizer.ggml.pre` names the way in which text is split. transformers takes any that it does not know for GPT-2's.
# llama.cpp also splits the digits of smollm, starcoder and refact; transformers does not, even from their checkpoints.
_SPLIT_AS_GPT2 = "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo refact smollm starcoder granite-docling trillion".split()
_SPLITS = mapping.GGUF_PRE_TOKENIZER_SPLITS | {
    "stablelm2": mapping.GGUF_PRE_TOKENIZER_SPLITS["qwen2"],
    "pixtral": mapping.GGUF_PRE_TOKENIZER_SPLITS["tekken"],
    "bloom": r" ?[^(\s|[.,!?…。，、।۔،])]+",  # noqa: RUF001
}
# These take a word whole if the vocabulary has it, and add BOS unless the file says otherwise.
_LIKE_LLAMA3 = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 tekken pixtral".split()
_COMPOSED = "qwen2 qwen35 deepseek-r1-qwen mpt olmo".split()  # NFC, which only new files state
# A file has one EOS token, where a checkpoint may list several. These end a reply if the chat template uses them.
_REPLY_ENDS = "<|eot_id|> <|eom_id|> <|im_end|> <end_of_turn> <turn|> <|tool_response> <|return|> <|call|>".split()
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _under(file: GgufFile, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerBase | None:
    """None if the file has no vocabulary."""
    fields = _under(file, "tokenizer.ggml.")
    if (kind := fields.get("model", "none")) in ("none", "no_vocab"):
        return None
    if kind not in mapping.GGUF_TOKENIZER_TYPES:
        raise file.unsupported(f"a tokenizer of the kind {kind!r}")
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "dna_auto_tags"):
        if fields.get(key):
            raise file.unsupported(f"tokenizer.ggml.{key}")
    if fields.get("remove_extra_whitespaces", kind == "t5") != (kind == "t5"):
        raise file.unsupported(f"tokenizer.ggml.remove_extra_whitespaces = {kind != 't5'}")
    tokens = fields["tokens"]
    backend = _byte_level(file, fields) if kind == "gpt2" else _sentencepiece(file, fields)
    if fields.get("normalizer.nfc", fields.get("pre") in _COMPOSED):
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
    ids = {name: fields.get(f"{key}_token_id", -1) for name, key in _SPECIAL.items()}
    if kind == "llama":  # SentencePiece's own
        ids |= {name: usual for name, usual in (("bos_token", 1), ("eos_token", 2)) if ids[name] < 0}
    special = {name: tokens[token] if 0 <= token < len(tokens) else None for name, token in ids.items()}
    # Gemma 4's template writes BOS, and its own tokenizer adds none, though the file says so.
    adds_bos = kind != "gemma4" and fields.get("add_bos_token", kind == "llama" or fields.get("pre") in _LIKE_LLAMA3)
    tokenizer = TokenizersBackend(
        tokenizer_object=_Uncopied(backend),
        chat_template=_chat_template(file),
        add_bos_token=bool(adds_bos and special["bos_token"]),
        add_eos_token=bool(fields.get("add_eos_token", kind == "t5") and special["eos_token"]),
        **special,
    )
    tokenizer.name_or_path = str(file.path)
    return tokenizer


class _Uncopied:
    """transformers copies the tokenizer that it is given, through JSON, which costs more than building it."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def __deepcopy__(self, memo: dict) -> Tokenizer:
        return self._backend


def _byte_level(file: GgufFile, fields: dict[str, Any]) -> Tokenizer:
    """transformers' own builder loses the special tokens with letters outside Latin-1, such as DeepSeek's."""
    tokens, pre = fields["tokens"], fields.get("pre") or "default"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, mapping.get_merges(fields), ignore_merges=pre in _LIKE_LLAMA3))
    steps: list[Any] = [pre_tokenizers.ByteLevel(fields.get("add_space_prefix", False), use_regex=pre not in _SPLITS)]
    if pre in _SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(_SPLITS[pre]), "isolated"))
    elif pre == "falcon":
        triples = pre_tokenizers.Split(Regex("[0-9]{3}"), "isolated")
        steps = [pre_tokenizers.Punctuation("contiguous"), *steps, pre_tokenizers.Digits(), triples]
    elif pre == "default":
        warn(f"{file.path} does not say how its tokenizer splits text, so GPT-2's way is used. A newer file would.")
    elif pre not in _SPLIT_AS_GPT2:
        raise file.unsupported(f"the pre-tokenizer {pre!r}")
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_tokens([
        AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
        for token, kind in zip(tokens, fields.get("token_type", ()), strict=False)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ])  # fmt: skip
    return backend


def _sentencepiece(file: GgufFile, fields: dict[str, Any]) -> Tokenizer:
    architecture, names = file.metadata["general.architecture"], mapping.GGUF_TOKENIZER_MAPPING["tokenizer"]
    renamed = {name: fields[key[5:]] for key, name in names.items() if key[5:] in fields}  # past "ggml."
    builder = mapping.select_tokenizer_builder(architecture, fields["model"])
    backend = builder(renamed).backend_tokenizer
    if charsmap := fields.get("precompiled_charsmap"):
        backend.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in charsmap))
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        scheme = fields.get("metaspace.prepend_scheme", "first") if fields.get("add_space_prefix", True) else "never"
        backend.pre_tokenizer.prepend_scheme = scheme
        if scheme == "never":
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    # The classes bring special tokens of their own, which this vocabulary may lack.
    bare = Tokenizer(backend.model)
    bare.normalizer, bare.pre_tokenizer, bare.decoder = backend.normalizer, backend.pre_tokenizer, backend.decoder
    kinds = enumerate(fields.get("token_type", ()))
    added = {bare.id_to_token(token): kind for token, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    if fields["model"] == "t5":  # its blanks, to which transformers has given their names back
        added |= {name: _CONTROL for blank in range(100) if bare.token_to_id(name := f"<extra_id_{blank}>")}
    # Phi-3's tags swallow the whitespace after them.
    strips = set(added) - {"<unk>", "<s>", "<|endoftext|>"} if architecture == "phi3" else ()
    bare.add_tokens([
        AddedToken(token, normalized=False, special=kind != _USER_DEFINED, rstrip=token in strips)
        for token, kind in added.items()
        if token
    ])  # fmt: skip
    return bare


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    default, named = file.metadata.get("tokenizer.chat_template"), _under(file, "tokenizer.chat_template.")
    return named | ({"default": default} if default else {}) if named else default


def read_generation_config(file: GgufFile, config: PreTrainedConfig) -> GenerationConfig:
    fields, sampling = _under(file, "tokenizer.ggml."), _under(file, "general.sampling.")
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    ends, tokens = [*own, fields.get("eot_token_id"), fields.get("eom_token_id")], fields.get("tokens", [])
    template = str(_chat_template(file))
    # Phi ends a reply with <|end|>. gpt-oss ends only a message with it, and has <|return|> for the reply.
    names = _REPLY_ENDS if "<|return|>" in tokens else [*_REPLY_ENDS, "<|end|>"]
    ends += [tokens.index(name) for name in names if name in template and name in tokens]
    ends = [token for token in dict.fromkeys(ends) if token is not None and 0 <= token < config.vocab_size]
    # A file has no `do_sample`. llama.cpp samples, and so does a checkpoint that states these.
    chosen = {name: sampling.pop(key) for key, name in _SAMPLING.items() if key in sampling}
    if chosen.get("top_k", 0) < 0:  # llama.cpp's other way to say "off"
        chosen["top_k"] = 0
    chosen = chosen | {"do_sample": True} if chosen and chosen.get("temperature", 1) > 0 else {}
    chosen["repetition_penalty"] = sampling.pop("penalty_repeat", None)
    if sampling:
        warn(f"regraft does not apply llama.cpp's sampling defaults {', '.join(sampling)}, which {file.path} has.")
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        pad_token_id=config.pad_token_id,
        decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        eos_token_id=ends[0] if len(ends) == 1 else ends or None,
        suppress_tokens=fields.get("suppress_tokens"),
        **chosen,
    )
