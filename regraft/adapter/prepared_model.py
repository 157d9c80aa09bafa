"""Takes a transformers model as far as it can go: rewritten, then paged if it passes the self-check."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, Self

import torch

from regraft import progress
from regraft.adapter import compat, lengths
from regraft.adapter.changes.hooks import HookBridge, is_hooked
from regraft.adapter.changes.updates import Updates, followed_tensors
from regraft.adapter.changes.watch import Changes, ModelWatch
from regraft.adapter.check import faithfulness, own_model, verify
from regraft.adapter.check.comparison import MismatchError
from regraft.adapter.check.gathered import require_gathered
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.row_check import rows_to_check
from regraft.adapter.check.stock_code import restore_stock_code
from regraft.adapter.fallback import FallbackModel
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.lora.modules import add_adapters, with_saved_weights
from regraft.adapter.lora.names import Names
from regraft.adapter.media.encoder import MediaEncoder
from regraft.adapter.media.inputs import writes_text
from regraft.adapter.paged_model import PagedModel, rounds_inputs
from regraft.adapter.rewrite.calibration import calibrate, given_rows, sampled_rows
from regraft.adapter.rewrite.modules import Rewrite
from regraft.adapter.rewrite.peft_layers import expert_layers, keep_low_rank, settle_peft_layers
from regraft.adapter.rewrite.quantizing import require_quantized
from regraft.adapter.rewrite.twin import twin
from regraft.errors import CheckpointError, RequestError, UnsupportedModelError, describe, warn
from regraft.kernels import choose_backend
from regraft.kernels.backend import FLOAT_DTYPES, Backend
from regraft.kernels.derived import Derived
from regraft.layers.lora import selecting
from regraft.options import EngineOptions
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import pre_hooks_of

_DIVERGENCE, _CALIBRATION = "_divergence", "_calibration"  # on a model that was calibrated in place, for later builds
_TRIES = 16  # of the self-check, while another thread's optimizer may step between the two sides of a comparison


def _token_embedding(model: Any) -> Any:
    name = type(model).__name__
    reads_text = model.main_input_name == "input_ids"
    try:
        has_encoder = model.config.is_encoder_decoder and not reads_text and model.can_generate()
        embedding = (model.get_decoder() if has_encoder else model).get_input_embeddings()
    except NotImplementedError:  # custom code need not say which it is
        size = getattr(model.config, "vocab_size", None)
        embedding = next((each for each in model.modules() if getattr(each, "num_embeddings", 0) == size), None)
    if not (reads_text or writes_text(model)) or getattr(getattr(embedding, "weight", None), "ndim", 0) != 2:
        raise UnsupportedModelError(
            f'{name} does not read tokens, as the engine needs. Use model.set_attn_implementation("regraft") instead.'
        )
    if embedding.weight.is_meta and not any(compat.accelerate_hook.name in vars(module) for module in model.modules()):
        raise UnsupportedModelError(f"{name} is on the meta device, with no weights. Load them, or use regraft.load.")
    return embedding


def _refuse_to_save(*arguments: Any, **keywords: Any) -> NoReturn:
    raise UnsupportedModelError("This model's weights are packed for the kernels. Use engine.save_pretrained(folder).")


def _private_twin(model: Any, backend: Backend) -> Any:
    return faithfulness.keep_weights_private(twin(model), backend)


class PreparedModel:
    """A model as the engine runs it: rewritten, checked, paged if it can be, and watched for changes.

    With `owned`, nobody else needs the original weights, so the model is rewritten in place and they are freed.

    `watch` is given if `source` is a twin of the model that the user holds.
    """

    rewrite: Rewrite | None
    unpaged: Any  # an ordinary transformers model, on the same kernels
    _calibrated: tuple[set[int], Callable[[], float | None]] | None = None  # weights' ids, and how to do it again
    _media: MediaEncoder | None = None
    _updates: Updates | None = None  # None if any change takes a rebuild

    def __init__(
        self,
        source: Any,
        options: EngineOptions,
        owned: bool,
        adapters: Mapping[str, LoraFile] | None = None,
        checked: Collection[str] = (),
        watch: ModelWatch | None = None,
    ) -> None:
        require_gathered(source)
        devices = {parameter.device for parameter in source.parameters()}
        embedding = _token_embedding(source)
        device = torch.device("cpu") if embedding.weight.is_meta else embedding.weight.device
        self.vocabulary, self.embedding_width = embedding.weight.shape
        self.dtype, self.backend = source.dtype, choose_backend(options.backend, device)
        self.trained_length = lengths.trained_length(source)
        self.has_position_table = lengths.has_position_table(source)
        head = source.get_output_embeddings()
        self.logit_width = getattr(head, "out_features", self.vocabulary)
        del embedding, head  # so that packing frees their weights

        self.reason: str | None = None
        self._strict, quantization = options.strict, options.quantization
        self._quantized = bool(quantization)
        self._absorbed: dict[str, torch.nn.Module] = {}
        self._given_masks: dict[str, torch.nn.Module] = {}
        self._hooked_before: list[str] = []
        self.parameters = sum(parameter.numel() for parameter in source.parameters())
        self.adapters: dict[str, int] = {}
        self._source, self._owned = source, owned
        self.divergence: float | None = vars(source).get(_DIVERGENCE)
        self._followed: set[int] = set()  # the tensors whose new values need no rebuild
        watch = watch or (None if owned else ModelWatch(source))  # before any weight is read
        if watch and not owned and watch.has_users_code:
            differs = own_model.twin_differs(source, self.backend, self.probe_ids())
            self.watch = watch = ModelWatch(source)  # the model has run, and may have noted that down
            if differs:
                self._use_own_modules(source, bool(adapters or quantization))
                return
        model = source if owned else twin(source)
        if watch and not owned:
            self._followed = followed_tensors(model, watch)
            restore_stock_code(model, self.probe_ids())
        original = None if owned or quantization or devices != {device} else twin(model)
        self._derived = self._rewrite(model, quantization, devices == {device})
        if owned and any(isinstance(each, PackedTensor) for each in model.parameters()):
            model.save_pretrained = _refuse_to_save
        self.watch = watch or ModelWatch(source)
        # Recordings on a GPU read some tensors where they are, and the user may replace those during a stream.
        self._borrowed = [] if device.type == "cpu" else [tensor.detach() for tensor in self.watch.tensors]
        if quantization:
            require_quantized(model, self.rewrite.left if self.rewrite else None)
        if self.rewrite and self.rewrite.sources:
            self._calibrate(model, self.rewrite.sources, options)
        elif options.calibration and vars(source).get(_CALIBRATION) is not options.calibration:
            raise UnsupportedModelError("calibration has no use, as no weight is left to round. Leave it out.")
        progress.stage("checking")
        if original is not None and not self._is_faithful(original, model):
            model, self.rewrite = faithfulness.keep_weights_private(original, self.backend), None
        self._rewritten: tuple[Any, str | None] = model, self.reason
        self._finish(adapters or {}, checked, bool(quantization))
        if watch:
            watch.settle(functools.partial(self._try_out, self.unpaged))

    def _rewrite(self, model: Any, quantization: str | None, on_one_device: bool) -> list[Derived]:
        """Returns what it has made of a live model's tensors."""
        live = not self._owned
        on_experts = expert_layers(model) if live else {}
        derived = settle_peft_layers(model, on_experts)
        derived = derived if live else []  # it would keep the original weights from being freed
        self.rewrite = Rewrite(model, self.backend, quantization, live) if on_one_device else None
        derived += (self.rewrite.derived if self.rewrite else []) + keep_low_rank(on_experts, self.backend)
        self._unmerged_experts = bool(on_experts)
        if settle_peft_layers(model):  # experts that keep their own code, merged from an adapter that is packed by now
            self._followed = set()
        return derived

    def _calibrate(self, model: Any, sources: dict, options: EngineOptions) -> None:
        """A live model's sources are kept, so that it can be done again for new values."""
        progress.stage("calibrating")
        is_whole = options.ranks == 1 and not model.config.is_encoder_decoder
        try:
            if options.calibration and not is_whole:
                raise UnsupportedModelError("it is split over ranks, or is an encoder-decoder")
            if options.calibration:
                rows = given_rows(options.calibration, self.backend.device, self.trained_length, self.vocabulary)
            elif is_whole and model.can_generate():
                rows = sampled_rows(model, self.backend, self.vocabulary, self.trained_length)
            else:
                return
            again = functools.partial(calibrate, model, dict(sources), self.backend, rows)
            self.divergence = vars(model)[_DIVERGENCE] = again()
            vars(model)[_CALIBRATION] = options.calibration
            self._calibrated = None if self._owned else (set(map(id, sources)), again)
        except (MemoryError, torch.OutOfMemoryError, CheckpointError, RequestError):
            raise
        except Exception as error:  # the model's code may need other inputs
            cause = f"{type(model).__name__} cannot be calibrated: {describe(error)}."
            if options.calibration:
                raise UnsupportedModelError(f"{cause} Leave calibration out.") from error
            warn(f"{cause} Its weights are rounded to the nearest, which changes its answers more.")
        finally:
            sources.clear()

    def _finish(self, adapters: Mapping[str, LoraFile], checked: Collection[str], quantized: bool = False) -> None:
        """All that follows the rewrite. `checked` names the adapters that have passed their check on this model."""
        (model, self.reason), source = self._rewritten, self._source
        self.adapters, self._absorbed = {name: number for number, name in enumerate(adapters)}, {}
        if (quantized or adapters) and not self._owned:
            faithfulness.require_no_way_back(source, model, self.probe_ids())
        model = twin(model) if adapters else model
        fitted = list(map(Names(model).fit, adapters.values())) if adapters else []
        self.left_out = {name: each.left_out for name, each in zip(adapters, fitted, strict=True)}  # by each adapter
        reads_weights = fitted and add_adapters(model, fitted, self.backend, self.dtype)
        paged = None if self.reason else self._paged_if_possible(source, model)
        self.model: PagedModel | FallbackModel = paged or FallbackModel(model, source, self.backend.device)
        self.unpaged, self._media = model, None
        self.has_position_table |= bool(paged and paged.has_position_table)
        for name in (name for name in self.adapters if name not in checked and self.rewrite):
            self._check_adapter(model, name)
        self.hooks = HookBridge(source, self.model.module, can_replay=bool(paged))
        self._hooked_before, self._updates = self._hooked(), None
        if self._followed and self.rewrite and not reads_weights and (not paged or paged.takes_updates):
            stages = [self._derived, paged.derived] if paged else [self._derived]
            running = [self.model.module, *([paged.wide_module] if paged else [])]
            self._updates = self.hooks.updates = Updates(self._followed, stages, running, self.watch, self.backend)

    def with_adapters(self, adapters: Mapping[str, LoraFile], checked: Collection[str]) -> Self | None:
        """The same rewritten model, on the same weights, with other adapters. None if that takes a whole build."""
        if self.rewrite is None or self.watch.excused or self.hooks.have_written:
            return None
        (other := copy.copy(self))._finish(adapters, checked)  # noqa: SLF001
        return other

    @property
    def rewritten(self) -> Any:
        """The model on the kernels, with no adapter from `load_adapter`."""
        return self._rewritten[0]

    @property
    def media(self) -> MediaEncoder:
        """That of a paged model, which is made on first use. Only the holder of the loop's lock may use it."""
        assert isinstance(self.model, PagedModel)
        if self._media is None:
            own = self.unpaged if self._quantized or self.adapters else self._source
            stock = functools.partial(_private_twin, own, self.backend)
            self._media = MediaEncoder(self.model, self.unpaged, stock, self.decoder_vocabulary)
        return self._media

    @property
    def decoder_vocabulary(self) -> int:
        """The ids below this can be fed to the decoder, which may have fewer than an encoder."""
        return min(self.vocabulary, self.logit_width) if self._source.config.is_encoder_decoder else self.vocabulary

    def require_unhooked_media(self) -> None:
        """Media are encoded outside the steps, where no hook runs."""
        if self.hooks.active:
            encoder, modules = self.media, dict(self._source.named_modules())
            owners = [name for name in encoder.before_layers if f"{encoder.layers}.".startswith(name and f"{name}.")]
            inside = [name for name in modules for tower in encoder.towers if f"{name}.".startswith(f"{tower}.")]
            for name in (name for name in (*inside, *encoder.before_layers) if name in modules):
                if is_hooked(modules[name]) and (name not in owners or pre_hooks_of(modules[name])):
                    self._absorbed[name] = modules[name]
                    raise UnsupportedModelError(f"{name or 'the model'} has a hook, which would not see the media")

    def in_fallback_mode(self, error: Exception, adapters: Mapping[str, LoraFile]) -> Self:
        """The same rewritten model, for media that the paged steps cannot take. Raises if the engine is strict."""
        other = copy.copy(self)
        other._give_up_paging(self._source, error)  # noqa: SLF001
        other._rewritten = self._rewritten[0], other.reason  # noqa: SLF001
        other._finish(adapters, adapters)  # noqa: SLF001
        other._absorbed, other._hooked_before = self._absorbed, self._hooked()  # noqa: SLF001
        return other

    def length_limit(self, max_length: int | None) -> int:
        """The most tokens in a request, given the engine's option."""
        if (max_length or 0) > self.trained_length and self.has_position_table:
            raise ValueError(f"max_length={max_length} is past the model's {self.trained_length} positions; lower it")
        return max_length or self.trained_length

    def changes(self, frozen: bool = False) -> Changes | bool:
        """New values for `update`, or else whether the model must be prepared again. `frozen` looks only at hooks."""
        if self._hooked() != self._hooked_before or self.hooks.left_traces():
            return True
        changes = None if frozen else self.watch.changes(self.hooks.live_paths())
        if self.watch.excused and self.hooks.differ():
            return True
        self.hooks.note_changes(self.watch.excused)
        if changes and self._updates and not self.hooks.have_written and self._updates.suffice_for(changes):
            return changes
        return bool(changes)

    def update(self, changes: Changes) -> set[int]:
        """Takes up new values in place. Returns the ids of all tensors and weights that have them."""
        assert self._updates is not None
        changed = self._updates.take(changes.tensors)
        if self._calibrated and not changed.isdisjoint(self._calibrated[0]):
            self.divergence = self._calibrated[1]()
            changed |= self._calibrated[0]
        else:
            self.divergence = None  # it was measured on other values
        self.watch.accept(changes)
        self.hooks.note_update()
        if self._media:
            self._media.memory.clear()
        return changed

    @true_float32()
    def passes_again(self, rows_are_independent: bool) -> bool:
        """After an update. The old weights may have hidden foreign code from the self-check, as a tiny gain does."""
        if not (self.watch.has_foreign_code and isinstance(paged := self.model, PagedModel)):
            return True
        try:
            self._compare_with_unpaged(self.unpaged, None)
            if not rows_are_independent:
                self._require_independent_rows(paged)
        except UnsupportedModelError:
            return False
        return True

    def _use_own_modules(self, source: Any, needs_twin: bool) -> None:
        reason = "its code tells its modules from copies of them, or gives another result each time"
        if needs_twin:
            raise UnsupportedModelError(f"{type(source).__name__} cannot take adapters or quantization: {reason}.")
        self._give_up_paging(source, UnsupportedModelError(reason))
        self.rewrite, self.unpaged = None, own_model.leading_to(source)
        self.model = FallbackModel(self.unpaged, source, self.backend.device)
        self.hooks = HookBridge(source, None)
        self.watch.settle(functools.partial(self._try_out, source))

    def _hooked(self) -> list[str]:
        hooked = [name for name, module in self._absorbed.items() if is_hooked(module)]
        return hooked + [name for name, module in self._given_masks.items() if is_hooked(module, only_before=True)]

    def probe_ids(self, seed: int = 0) -> torch.Tensor:
        return verify.probe_ids(self.decoder_vocabulary, seed, self.backend.device)

    def _try_out(self, model: Any) -> None:
        with contextlib.suppress(Exception):  # a call that meets the error will report it
            faithfulness.unpaged_outputs(twin(model), self.probe_ids())

    def _give_up_paging(self, model: Any, error: Exception) -> None:
        self.reason = describe(error)
        if isinstance(error, MismatchError):  # new weights, as after NaN, deserve a new check
            self._followed = set()
        if self._strict:
            raise UnsupportedModelError(
                f"{type(model).__name__} cannot use the paged engine: {self.reason}. "
                "Without strict=True it runs on its own cache."
            ) from error

    def _is_faithful(self, original: Any, model: Any) -> bool:
        settle_peft_layers(original)
        try:
            # PEFT adds an adapter to experts in their own dtype, which rounds where we do not.
            rounded = rounds_inputs(model, self.backend, self.dtype) or (
                self._unmerged_experts and self.dtype.itemsize < 4
            )
            faithfulness.check_rewrite(original, model, self.backend, self.vocabulary, rounded)
        except UnsupportedModelError as error:
            self.watch.settle(functools.partial(self._try_out, model))
            if self.watch.changes():  # another thread's write may be the cause, so the next call rebuilds
                self._followed = set()
            else:
                self._give_up_paging(model, error)
        return self.reason is None

    def _paged_if_possible(self, source: Any, model: Any, tries: int = _TRIES) -> PagedModel | None:
        try:
            paged = self._paged(model)
            self._absorbed = {name: each for name, each in source.named_modules() if name in paged.absorbed}
            self._given_masks = {name: each for name, each in source.named_modules() if name in paged.given_masks}
            if hooked := self._hooked():
                raise UnsupportedModelError(f"{hooked[0]} has a hook, and a kernel would take that module's place")
            return paged
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the model's code may fail in any way on a packed row
            if tries > 1 and isinstance(error, MismatchError) and not self._owned and self.watch.is_being_trained():
                return self._paged_if_possible(source, model, tries - 1)
            self._give_up_paging(model, error)
            return None

    def _paged(self, model: Any) -> PagedModel:
        if self.rewrite is None:
            raise UnsupportedModelError("its weights are offloaded or on several devices")
        if model.config.is_encoder_decoder and not model.can_generate():
            raise UnsupportedModelError("it is an encoder-decoder model with no language-model head")
        if self.dtype not in FLOAT_DTYPES:
            raise UnsupportedModelError(f"its weights are {self.dtype}")
        faithfulness.require_stock_attention(model)
        paged = PagedModel.of(model, self.backend, self.dtype, self.decoder_vocabulary)
        if paged.layers and not paged.has_source:
            faithfulness.require_whole_cache(model, self.probe_ids(), paged.mask_specs)
        if self._may_mix_distant_rows() and paged.has_source:
            raise UnsupportedModelError(
                "it is an encoder-decoder model with code from outside Hugging Face's libraries"
            )
        if self._may_mix_distant_rows():
            self._require_independent_rows(paged)
        return paged

    def _require_independent_rows(self, paged: PagedModel) -> None:
        paged.require_independent_rows(self.vocabulary, rows_to_check(self.embedding_width, self.trained_length))

    def _may_mix_distant_rows(self) -> bool:
        return self.watch.has_foreign_code

    def _compare_with_unpaged(self, model: Any, adapter: int | None) -> None:
        """In the unpaged run, the adapter's saved weights are the modules' own."""
        rounded = rounds_inputs(model, self.backend, self.dtype)
        paged = self.model if isinstance(self.model, PagedModel) else None
        unpaged = model if adapter is None else with_saved_weights(model, adapter)

        def check(seed: int) -> None:
            ids = self.probe_ids(seed)
            with selecting(adapter):
                expected = faithfulness.wide_outputs(unpaged, self.backend, ids, with_encoder=not paged)
                actual = paged.wide_outputs(ids) if paged else faithfulness.wide_outputs(model, self.backend, ids)
            verify.require_same_outputs("the engine's output", actual, expected, rounded)

        verify.on_any_probe(check)

    def _check_adapter(self, model: Any, name: str) -> None:
        try:
            self._compare_with_unpaged(model, self.adapters[name])
        except UnsupportedModelError as error:
            remedy = "Load it with PEFT, and give that model to regraft.wrap."
            raise UnsupportedModelError(f"With the adapter {name!r}, {error}. {remedy}") from None
