"""A conversation with media gives what the processor gives, or a cause."""

import base64
import functools
import http.server
import io
import re
import threading
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from regraft.adapter.checkpoint.processor import MissingProcessor
from regraft.adapter.checkpoint.tokenizer import tokenizer_of
from regraft.text import media, media_chat
from regraft.text.chat import render
from tests.text.toy_processors import RATE, TEMPLATE, picture_processor, sound_processor

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS)
INTEGERS = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, RATE, dtype=np.int16)
SAMPLES = INTEGERS.astype(np.float32) / (1 << 15)
WORDS = {"type": "text", "text": "the cat"}
needs_no_decoder = pytest.mark.skipif(
    transformers.utils.is_soundfile_available() or transformers.utils.is_torchcodec_available(),
    reason="a library decodes sound here",
)


@pytest.fixture(scope="module")
def pictures():
    return picture_processor()


@pytest.fixture(scope="module")
def sounds():
    return sound_processor()


def saved(picture=PICTURE, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def wav(data=None, rate=RATE, channels=1, width=2):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(INTEGERS.tobytes() if data is None else data)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def image(source, **others):
    return {"type": "image", "image": source, **others}


def audio(source, **others):
    return {"type": "audio", "audio": source, **others}


def ask(*parts):
    return [{"role": "user", "content": [*parts, WORDS]}]


def checked(processor, messages, **arguments):
    """The function that gives the prompt, or a cause that needed no decoding."""
    options = {"chat_template_kwargs": arguments, "processor": processor, "max_length": 2000}
    (result,), _ = render(tokenizer_of(processor), messages, **options)
    return result


def require_same(processor, messages, plain, **arguments):
    prompt = checked(processor, messages, **arguments)()
    form = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    expected = processor.apply_chat_template(plain, **form, **arguments)
    assert not isinstance(prompt, str), prompt
    torch.testing.assert_close(prompt.inputs.batch, dict(expected), rtol=0, atol=0)
    assert (prompt.token_ids, prompt.turn) == (expected["input_ids"][0].tolist(), "new")
    assert (prompt.inputs.row, prompt.inputs.rows) == (0, 1)


def test_every_form_of_a_picture(pictures, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(data := saved())
    url = f"data:image/png;base64,{encoded(data)}"
    sources = [PICTURE, Image.open(path), PIXELS, torch.tensor(PIXELS).permute(2, 0, 1), path, str(path), data, url]
    parts = [
        *map(image, [*sources, encoded(data), {"bytes": data, "path": "cat.png"}]),
        {"type": "image", "path": str(path), "text": None, "url": None},
        {"type": "image", "url": url},
        {"type": "image", "base64": base64.encodebytes(data).decode()},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": url},
    ]
    for part in parts:
        require_same(pictures, ask(part), ask(image(PICTURE)))


@pytest.mark.parametrize("form", ["rotated", "P", "RGBA", "CMYK", "I;16", "1"])
def test_pictures_as_people_save_them(pictures, tmp_path, form):
    if form == "rotated":
        (exif := Image.Exif())[0x0112] = 6
        data = saved(format="JPEG", exif=exif)
    elif form == "I;16":
        data = saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 2))
    else:
        data = saved(PICTURE.convert(form), "JPEG" if form == "CMYK" else "PNG")
    (path := tmp_path / "cat").write_bytes(data)
    for source in (str(path), data):
        require_same(pictures, ask(image(source)), ask(image(str(path))))


def test_several_turns_in_mixed_forms_leave_the_callers_messages_alone(pictures):
    other, text = PICTURE.rotate(90), {"type": "text", "text": "dog"}
    messages = [
        {"role": "system", "content": "dog"},
        {"role": "user", "content": np.array([image(PICTURE), "dog", image(other)])},
        {"role": "assistant", "content": [{"type": "output_text", "text": "dog"}]},
        {"role": "user", "content": image(other)},
    ]
    contents = [[text], [image(PICTURE), text, image(other)], [text], [image(other)]]
    before = repr(messages)
    require_same(
        pictures, messages, [each | {"content": parts} for each, parts in zip(messages, contents, strict=True)]
    )
    assert repr(messages) == before


def test_a_reply_is_continued(pictures):
    prompt = checked(pictures, [*ask(image(PICTURE)), {"role": "assistant", "content": "the"}])()
    assert pictures.decode(prompt.token_ids).endswith("the cat;assistant:the")
    assert (prompt.turn, prompt.reply) == ("continued", ";assistant:the")


def test_options_for_pictures_leave_a_text_in_the_same_call_alone(pictures):
    arguments = {"processor_kwargs": {"do_normalize": False}}
    require_same(pictures, ask(image(PICTURE)), ask(image(PICTURE)), **arguments)
    tokenizer = tokenizer_of(pictures)
    (text, _), _ = render(tokenizer, [ask(), ask(image(PICTURE))], chat_template_kwargs=arguments, processor=pictures)
    assert (text.token_ids, text.inputs) == (render(tokenizer, ask())[0][0].token_ids, None)
    assert "ignores chat_template_kwargs['processor_kwargs']" in checked(pictures, ask(), **arguments)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image"}, "the image in message 0, part 0 has no source"),
        (image(PICTURE, url="cat.png"), "both 'image' and 'url'"),
        (image("missing.png"), "'missing.png', and there is no such file"),
        (image("/no/file"), "'/no/file', which is neither a file nor"),
        ({"type": "image", "base64": __file__}, "is not valid base64"),
        (image(b"cat"), "is damaged"),
        (image(__file__), "is damaged"),
        (image([PICTURE, PICTURE]), "of type list"),
        (image(PIXELS[None]), "of shape [1, 24, 40, 3]"),
        (image(PIXELS[:0]), "is empty"),
        (image(PICTURE, max_pixels=9), "the key 'max_pixels'"),
        ({"type": "image_url", "image_url": {"url": saved(), "detail": "low"}}, "the key 'detail'"),
        ({"type": "image_embeds", "image": PIXELS}, "the type 'image_embeds'"),
        (audio(SAMPLES), "LlavaProcessor, which takes no audio"),
        ({"type": "video", "video": "cat.mp4"}, "the video in message 0"),
        ({"image": PICTURE}, "the key 'image'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_is_found_before_anything_is_decoded(pictures, part, cause):
    assert cause in checked(pictures, ask(part))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_faults_that_only_decoding_shows(pictures):
    for format in ("PNG", "JPEG"):
        data = saved(format=format)[:-200]
        for source in (data, Image.open(io.BytesIO(data))):
            assert "the image in message 0, part 1 cannot be read" in checked(pictures, ask(WORDS, image(source)))()
    assert isinstance(checked(pictures, ask(image(np.full((8, 8, 3), np.nan))))(), str)


def test_sizes_are_checked_from_the_header(pictures, monkeypatch):
    for side in (9000, 14000):  # Pillow has a higher limit of its own
        assert "limit" in checked(pictures, ask(image(f"P6 {side} {side} 255 ".encode())))
    monkeypatch.setitem(media_chat.MAX_TOTALS, "image", (1000, "pixels"))
    assert "1,000 pixels in all" in checked(pictures, ask(image(saved()), image(PICTURE)))
    monkeypatch.setattr(media, "MAX_BYTES", 100)
    for source in (saved(), encoded(saved()), __file__):
        assert "more than 100 bytes" in checked(pictures, ask(image(source)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<image>", "", "ignores a part of type 'image'"),
        ("<image>", "{% if loop.first %}<image>{% else %}?{% endif %}", "part 1 is left out"),
        ("<image>", "{{ part }}", "prints a medium's part as text"),
        ("{{ part.text }}", "", "ignores text in message 0"),
    ],
)
def test_what_a_template_would_lose(pictures, old, new, cause):
    assert cause in checked(pictures, ask(image(PICTURE), image(PICTURE)), chat_template=TEMPLATE.replace(old, new))


def test_a_picture_in_a_tools_result_is_used_or_refused(pictures):
    messages = [*ask(), {"role": "tool", "content": [image(PICTURE)]}]
    require_same(pictures, messages, messages)
    template = TEMPLATE.replace("== 'image'", "== 'image' and m.role == 'user'")
    assert "message 1, part 0 is left out" in checked(pictures, messages, chat_template=template)


def test_arguments_are_used_or_refused(pictures):
    messages = ask(image(PICTURE))
    require_same(pictures, messages, messages, chat_template="{{ note }}" + TEMPLATE, note="!")
    assert checked(pictures, messages, enable_thinking=False)().token_ids == checked(pictures, messages)().token_ids
    for name, value in {"note": "!", "truncation": True, "documents": [{"text": "a"}]}.items():
        assert f"ignores chat_template_kwargs[{name!r}]" in checked(pictures, messages, **{name: value})
    assert "has do_resise, truncation" in checked(
        pictures, messages, processor_kwargs={"do_resise": 0, "truncation": 1}
    )
    assert "engine.max_length is 2000" in checked(pictures, ask(image(PICTURE), "x y " * 20000))


def test_a_placeholder_in_the_users_words(pictures):
    messages = ask(image(PICTURE), {"type": "text", "text": "an <image> tag"})
    assert "holds '<image>'" in checked(pictures, messages)
    require_same(picture_processor("<s>" + TEMPLATE), messages, messages, sanitize_control_tokens=True)


def test_without_a_processor(pictures):
    causes = {None: "give one to regraft.wrap", MissingProcessor("install it"): "no processor: install it"}
    for processor, cause in causes.items():
        assert cause in render(tokenizer_of(pictures), ask(image(PICTURE)), processor=processor)[0][0]


def test_a_processor_with_no_template_uses_its_tokenizers():
    processor = picture_processor(None)
    processor.tokenizer.chat_template = TEMPLATE
    assert processor.decode(checked(processor, ask(image(PICTURE)))().token_ids).count("<image>") == 4


def test_a_url_is_fetched_once_and_only_when_the_prompt_is_wanted(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "cat.png").write_bytes(saved())
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            root = f"http://127.0.0.1:{server.server_port}"
            missing = checked(pictures, ask(image(f"{root}/dog.png")))
            require_same(pictures, ask({"type": "image", "url": f"{root}/cat.png"}), ask(image(PICTURE)))
            assert requests == ["/cat.png"]
            assert "the server answers 404" in missing()
            monkeypatch.setattr(media, "MAX_BYTES", 100)
            assert "more than 100 bytes" in checked(pictures, ask(image(f"{root}/cat.png")))()
        finally:
            server.shutdown()


def test_every_form_of_a_sound(sounds, tmp_path):
    (path := tmp_path / "cat.wav").write_bytes(data := wav())
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    stereo, wide = wav(INTEGERS.repeat(2).tobytes(), channels=2), INTEGERS.astype("<i4") << 16
    deep = [wav(wide.tobytes(), width=4), wav(wide.view(np.uint8).reshape(-1, 4)[:, 1:].tobytes(), width=3)]
    sources = [SAMPLES, torch.tensor(SAMPLES), SAMPLES.tolist(), path, str(path), data, piped, stereo, *deep]
    parts = [
        *map(audio, [*sources, {"array": SAMPLES, "sampling_rate": RATE, "path": "a.wav"}]),
        audio(SAMPLES, sampling_rate=RATE),
        {"type": "audio", "url": f"data:audio/wav;base64,{encoded(data)}"},
        {"type": "input_audio", "input_audio": {"data": encoded(data), "format": "wav"}},
    ]
    for part in parts:
        require_same(sounds, ask(part), ask(audio(SAMPLES)))
    coarse = INTEGERS >> 8
    narrow = wav((coarse + 128).astype(np.uint8).tobytes(), width=1)
    require_same(sounds, ask(audio(narrow)), ask(audio(coarse.astype(np.float32) / 128)))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (audio({"array": SAMPLES, "sampling_rate": 8000}), "sampling rate 8000, and the processor takes 16000"),
        (audio(SAMPLES, sampling_rate=44100), "sampling rate 44100"),
        (audio(wav()[:-100]), "is truncated: it holds 15,950 of its 16,000"),
        (audio(wav(rate=1)), "the limit is 3,600"),
        (audio("missing.wav"), "no such file"),
        (audio(INTEGERS), "int16; give floats"),
        (audio(SAMPLES.reshape(2, -1)), "give one channel"),
        (audio(SAMPLES[:0]), "is empty"),
        (audio(SAMPLES[:160]), "the least is 0.1"),
        (audio(SAMPLES * np.nan), "NaN"),
        (audio(np.resize(SAMPLES, int(2.1 * RATE))), "lasts 2.1 seconds, and the processor would cut"),
        (audio(wav(INTEGERS.tobytes() * 3)), "lasts 3.0 seconds"),
        (image(PICTURE), "takes no image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sound_is_found_before_it_is_decoded(sounds, part, cause):
    assert cause in checked(sounds, ask(part))


def test_a_sound_that_just_fits_or_is_split_is_not_refused(sounds):
    messages = ask(audio(SAMPLES.repeat(2)), audio(SAMPLES))
    require_same(sounds, messages, messages)
    splitting = transformers.GlmAsrProcessor(
        sounds.feature_extractor, sounds.tokenizer, chat_template=TEMPLATE, audio_token="<|AUDIO|>"
    )
    require_same(splitting, ask(audio(SAMPLES.repeat(5))), ask(audio(SAMPLES.repeat(5))))


@needs_no_decoder
@pytest.mark.parametrize(
    ("data", "cause"),
    [(wav(rate=22050), "sampling rate 22050.*pip install"), (b"fLaC", "flac.*pip install"), (b"cat", "is damaged")],
    ids=["resampling", "flac", "damaged"],
)
def test_a_sound_that_needs_a_library_names_it(sounds, data, cause):
    assert re.search(cause, checked(sounds, ask(audio(data)))())


@pytest.mark.checkpoint
def test_smolvlm(tmp_path):
    processor = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    (path := tmp_path / "cat.png").write_bytes(saved(PICTURE.convert("RGBA")))
    messages = [{"role": "system", "content": "Be brief."}, *ask(image(str(path)), image(PICTURE))]
    require_same(processor, messages, messages, processor_kwargs={"do_image_splitting": False})
    require_same(processor, ask(image(path)), ask(image(str(path))))
    assert "holds '<image>'" in checked(processor, ask(image(PICTURE), "<image>"))
