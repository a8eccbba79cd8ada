"""timm's models. It is imported late, since it takes seconds."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from muskox.config import names
from muskox.config.resolved import ResolvedModel
from muskox.errors import MuskoxError, first_line, some, suggestion
from muskox.models import downloads, weight_files

STAGES = 4


def canonical_name(typed: str) -> str:
    import timm

    name = typed.lower().removeprefix("timm/")
    # timm reads a prefix such as "hf-hub:" as a place to fetch from, so allow plain names only.
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        hint = suggestion(name, [*names.BUILT_IN["model.name"], "wrn-28-10", *timm.list_models()])
        raise MuskoxError(
            f"model.name: '{typed}' is neither built in nor a timm model. {hint} Name one on "
            "huggingface.co as OWNER/NAME, or your own as module:attribute."
        )
    return name


def _pretrained_config(name: str) -> Any:
    import timm

    with suppress(RuntimeError):  # an unknown tag
        return timm.models.get_pretrained_cfg(name)
    return None


def normalisation(name: str) -> tuple[list[float], list[float]] | None:
    config = _pretrained_config(name)
    return (list(config.mean), list(config.std)) if config else None


def find_origin(name: str) -> tuple[str, str | None]:
    """Its repository on huggingface.co, and the licence that timm lists for its weights."""
    config = _pretrained_config(name)
    return (config and config.hf_hub_id) or name, config and config.license


@cache
def patch(name: str) -> int:
    import timm

    with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
        return patch_size(timm.create_model(name))
    return 1


def patch_size(network: nn.Module) -> int:
    first = next((each for each in network.modules() if isinstance(each, nn.Conv2d)), None)
    cuts = first and first.kernel_size == first.stride and first.padding == (0, 0)
    return math.lcm(*first.kernel_size) if first and cuts else 1


def weights(name: str, remedy: str = downloads.FROM_SCRATCH) -> str:
    if not (config := _pretrained_config(name)) or not config.hf_hub_id:
        raise downloads.unavailable(name, "timm lists none on huggingface.co", remedy)
    return downloads.download(name, config.hf_hub_id, remedy=remedy)


def build(model: ResolvedModel, shape: Sequence[int], classes: int, file: str | None) -> nn.Module:
    import timm

    name = model.name
    options: dict[str, Any] = {"num_classes": classes, "in_chans": shape[0]}
    if not model.zero_init:
        options["zero_init_last"] = False
    source = f" from {file}" * bool(file and not model.pretrained)
    what = f"{name}{source} for images of shape {list(shape)}"
    create = partial(_create, name, shape[1:], what, "model.name or image_size", **options)
    network = _load_pretrained(create, name, file) if file else create()
    if model.small_stem and not isinstance(network, timm.models.ResNet):
        raise MuskoxError(f"model.small_stem is for ResNets, and {name} is not one.")
    if model.stages < STAGES and not isinstance(network, timm.models.ResNet | timm.models.ConvNeXt):
        raise MuskoxError(f"model.stages is for ResNets and ConvNeXts, and {name} is neither.")
    if model.small_stem:
        width = len(network.get_parameter("bn1.weight"))
        network.add_module("conv1", nn.Conv2d(shape[0], width, 3, padding=1, bias=False))
        network.add_module("maxpool", nn.Identity())
    if model.stages < STAGES:
        _shorten(network, model.stages, model.blocks or None, classes)
    elif file and not model.pretrained:
        _load_head(network, file)
    return network


def build_backbone(name: str, size: Sequence[int], file: str | None) -> nn.Module:
    """For colour images, with no last layer."""
    options: dict[str, Any] = {"num_classes": 0}
    if file:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": file}}
    what = f"{name} for images of {size[0]}x{size[1]}"
    return _create(name, size, what, "model.adviser", **options)


def _create(name: str, size: Sequence[int], what: str, keys: str, **options: Any) -> nn.Module:
    """`what` and the `keys` to change go into the error message."""
    import timm

    if (config := _pretrained_config(name)) and config.fixed_input_size:
        options["img_size"] = tuple(size)
    try:
        return timm.create_model(name, **options)
    except (RuntimeError, ValueError, TypeError, AssertionError, SafetensorError) as error:
        fault = f"timm cannot build {what}: {first_line(error)}"
        raise MuskoxError(f"{fault}. Change {keys}.") from error


def _load_pretrained(create: Callable[..., nn.Module], name: str, file: str) -> nn.Module:
    """timm ignores weights that a file lacks, so we look for those that stayed random."""
    with torch.random.fork_rng(devices=[]):
        drawn = create().state_dict()
    source = {"state_dict": weight_files.read(file)}
    network: Any = create(pretrained=True, pretrained_cfg_overlay=source)
    for config in (network.pretrained_cfg, network.default_cfg):
        config.pop("state_dict", None)  # or each copy of the model would hold the whole file
    head = _head_parameters(network)
    lacking = [
        key
        for key, value in network.named_parameters()
        if id(value) not in head and value.ndim > 1 and value.std() > 0 and value.equal(drawn[key])
    ]
    if lacking:
        raise MuskoxError(f"{file} lacks {some(lacking, 3)}, so it is not for {name}.")
    loaded: nn.Module = network
    return loaded


def _load_head(network: Any, file: str) -> None:
    """timm keeps a file's last layer only where it has the published model's classes."""
    head = _head_parameters(network)
    saved = weight_files.read(file)
    with torch.no_grad():
        for key, value in network.named_parameters():
            theirs = saved.get(key) if id(value) in head else None
            if theirs is not None and theirs.shape == value.shape:
                value.copy_(theirs)


def _head_parameters(network: Any) -> set[int]:
    """Their ids. A distilled model has two heads."""
    heads = network.get_classifier()
    layers = nn.ModuleList(heads if isinstance(heads, tuple) else [heads])
    return {id(each) for each in layers.parameters()}


def _shorten(network: Any, stages: int, blocks: int | None, classes: int) -> None:
    """On small images the last stage has most of the weights, and a map of one or two cells."""
    from timm.layers.classifier import NormMlpClassifierHead

    if hasattr(network, "stages"):  # a ConvNeXt
        width = network.feature_info[stages - 1]["num_chs"]
        network.stages, network.norm_pre = network.stages[:stages], nn.Identity()
        network.stages[-1].blocks = network.stages[-1].blocks[:blocks]
        network.head = NormMlpClassifierHead(width, classes)
        for parameter in network.head.fc.parameters():  # so that it sends no noise into the body
            nn.init.zeros_(parameter)
        return
    for stage in range(stages + 1, STAGES + 1):
        network.add_module(f"layer{stage}", nn.Identity())
    network.add_module(f"layer{stages}", network.get_submodule(f"layer{stages}")[:blocks])
    network.fc = nn.Linear(network.feature_info[stages]["num_chs"], classes)
