"""Backbones of the transformers library, named as OWNER/NAME on huggingface.co.

A run keeps the architecture among its settings, so loading it needs no hub. Only the library's own
code for these architectures is run, never a repository's.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from muskox import extras, files
from muskox.errors import MuskoxError, first_line, some
from muskox.models import downloads, weight_files

_BY_TOKEN = ("deit", "dinov2", "vit")  # the first token stands for the image
_BY_POOLING = ("convnext", "convnextv2", "regnet", "resnet")
_KINDS = sorted(_BY_TOKEN + _BY_POOLING)


def is_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.lower().startswith("timm/")


def _read_json(
    name: str, start: str | None, file: str, remedy: str = downloads.FROM_SCRATCH
) -> Any:
    """From beside the user's own file of weights, or else from the hub."""
    if start and (beside := Path(start).with_name(file)).exists():
        return files.read_json(beside)
    return files.read_json(Path(downloads.download(name, name, file, remedy)))


def architecture(name: str, start: str | None) -> str:
    extras.require("hub")
    return json.dumps(_architecture_entries(_read_json(name, start, "config.json")), sort_keys=True)


def patch(described: str) -> int:
    with suppress(ValueError, LookupError, TypeError):  # building it says what is wrong
        return int(json.loads(described)["patch_size"])
    return 1


def normalisation(name: str, start: str | None) -> tuple[list[float], list[float]]:
    remedy = "set model.mean and model.std to what its weights expect"
    described = _read_json(name, start, "preprocessor_config.json", f"or {remedy}")
    try:
        is_plain = described.get("do_normalize") is False
        return ([0.0], [1.0]) if is_plain else (described["image_mean"], described["image_std"])
    except (KeyError, AttributeError):
        raise MuskoxError(f"{name} does not say how it scales pixels, so {remedy}.") from None


def _architecture_entries(config: Any) -> dict[str, Any]:
    kind = config.get("model_type") if isinstance(config, dict) else None
    if kind not in _KINDS:
        raise MuskoxError(
            f"This model is of the kind {kind!r}, and muskox takes {some(_KINDS, 9)} from the hub. "
            "Name its version in timm, or wrap it in a plug-in."
        )
    return own_entries(config)


def own_entries(config: Any) -> dict[str, Any]:
    """The architecture's own entries. The common ones can name code to fetch."""
    from transformers import AutoConfig, PretrainedConfig

    kind = config["model_type"]
    own = AutoConfig.for_model(kind).to_dict().keys() - PretrainedConfig().to_dict().keys()
    return {k: v for k, v in config.items() if k in own and k[0] != "_"} | {"model_type": kind}


class HubNetwork(nn.Module):
    def __init__(self, backbone: Any, classes: int) -> None:
        super().__init__()
        config = backbone.config
        self.backbone, self._kind, self._channels = backbone, config.model_type, config.num_channels
        width = config.hidden_size if self._kind in _BY_TOKEN else config.hidden_sizes[-1]
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(-1, self._channels, -1, -1)
        if self._kind in _BY_POOLING:
            features = self.backbone(x).pooler_output.flatten(1)
        else:
            any_size = {} if self._kind == "dinov2" else {"interpolate_pos_encoding": True}
            features = self.backbone(x, **any_size).last_hidden_state[:, 0]
        logits: Tensor = self.head(features)
        return logits


def build(described: str, shape: Sequence[int], classes: int, file: str | None) -> nn.Module:
    extras.require("hub")
    import transformers

    try:
        sizes = _architecture_entries(json.loads(described))
        config = transformers.AutoConfig.for_model(**sizes)
        kind: Any = transformers.MODEL_MAPPING[type(config)]
        options = {"add_pooling_layer": False} if sizes["model_type"] in {"deit", "vit"} else {}
        if file:
            backbone, lacking = from_weights(kind, config, weight_files.read(file), **options)
        else:
            backbone, lacking = kind(config, **options), []
    except MuskoxError:
        raise
    except Exception as error:  # the library checks a configuration with errors of its own
        raise MuskoxError(f"transformers cannot build the model: {first_line(error)}.") from error
    if lacking:
        raise MuskoxError(f"{file} lacks {some(lacking, 3)}, so it is not for this model.")
    return HubNetwork(backbone, classes)


def from_weights(
    kind: Any, config: Any, weights: dict[str, Tensor], **options: Any
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the weights that were not given."""
    from transformers.utils import logging

    # It would list the pretrained head, which is left out on purpose.
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        backbone, found = kind.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True, **options
        )
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
    lacking = sorted(k for k in found["missing_keys"] if "num_batches_tracked" not in k)
    return backbone.float(), lacking
