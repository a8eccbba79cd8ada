import copy
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnet import BasicBlock, Bottleneck, ResNet, downsample_conv
from timm.models.vision_transformer import Block
from torch import nn

from muskox import rng
from muskox.evaluation.target import Target
from muskox.models.classifier import Classifier, tune
from muskox.models.kernels import launch, layers, vectors, winograd
from muskox.models.kernels.fixed import FixedWeights
from muskox.models.networks import graph, preact, resnet9
from tests.support import parity
from tests.support.parity import draw, error


def build(make, *given, **options):
    with rng.fork(0):
        made = make(*given, **options)
        for norm in (each for each in made.modules() if isinstance(each, nn.BatchNorm2d)):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return made


def tuned(model):
    layers.tune(model := copy.deepcopy(model))
    return model


@pytest.fixture
def launches(monkeypatch):
    calls, run = [], launch.run

    def count(kernel, *given):
        calls.extend([kernel] * (kernel not in {winograd._transform, winograd._find_points}))
        run(kernel, *given)

    monkeypatch.setattr(launch, "run", count)
    return calls


BLOCKS = {  # and how many kernels a pass there and back launches, when trained and when attacked
    "basic": (lambda: BasicBlock(32, 32), 4, 4),
    "strided": (lambda: BasicBlock(32, 64, 2, downsample_conv(32, 64, 1, 2)), 2, 2),
    "bottleneck": (lambda: Bottleneck(32, 32, 1, downsample_conv(32, 128, 1, 1)), 2, 2),
    "preact": (lambda: preact.PreActBlock(32, 32, 1), 4, 4),
    "torchvision": (lambda: torchvision.models.resnet.BasicBlock(32, 32), 4, 4),
    "unknown": (lambda: nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.Linear(32, 32)), 2, 4),
    "convnext": (lambda: ConvNeXtBlock(32, ls_init_value=1), 3, 6),
    "transformer": (lambda: nn.Sequential(nn.Flatten(1, 2), Block(32, 2)), 0, 8),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("mode", ["training", "eval", "attack"])
def test_a_tuned_block_equals_the_plain_one(launches, name, mode):
    (make, *counts), is_attacked = BLOCKS[name], mode == "attack"
    plain = build(make).train(mode == "training").requires_grad_(not is_attacked)
    fast, x = tuned(plain), draw(8, 32, 11, 32)
    with FixedWeights().use() if is_attacked else nullcontext():
        ours = parity.results(fast, x)
    theirs = parity.results(plain, x)
    # Batch statistics subtract sums that are nearly equal, and GELU is a polynomial.
    assert error([*ours, *fast.buffers()], [*theirs, *(b.double() for b in plain.buffers())]) < 2e-4
    assert len(launches) == counts[is_attacked]


@pytest.mark.skipif(not vectors.HAS_INT16, reason="this CPU gains nothing by int16")
@pytest.mark.parametrize("name", ["basic", "strided", "bottleneck", "convnext"])
def test_a_rough_pass_rounds_a_little(name):
    plain, x = build(BLOCKS[name][0]).eval(), draw(3, 32, 11, 14)
    with FixedWeights(is_rough=True).use():
        assert 1e-5 < error([tuned(plain)(x)], [plain(x)]) < 1e-2


def test_a_gradient_penalty_passes_through_a_tuned_block(launches):
    def penalty_gradient(model):
        point = draw(9, 32, 8, 8).requires_grad_()
        (slope,) = torch.autograd.grad(model(point).square().sum(), point, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.conv1.weight)

    plain = build(BasicBlock, 32, 32)
    assert error(penalty_gradient(tuned(plain)), penalty_gradient(plain)) < 2e-5
    assert launches


@pytest.mark.parametrize("is_rough", [False, True])
@pytest.mark.parametrize("name", ["basic", "convnext"])
def test_nan_stays_in_its_image(name, is_rough):
    x = draw(4, 32, 8, 8)
    x[1, 0, 0, 0] = torch.nan
    with FixedWeights(is_rough=is_rough).use():
        out = tuned(build(BLOCKS[name][0])).eval()(x)
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, False, False]


def test_a_copy_of_a_tuned_block_uses_its_own_weights():
    first, x = tuned(build(BasicBlock, 32, 32)).eval(), draw(4, 32, 8, 8)
    second = copy.deepcopy(first)
    nn.init.zeros_(second.bn2.weight)
    assert error([second(x)], [first(x)]) > 0.01


def test_blocks_that_differ_from_the_plain_one_are_the_same_function():
    hooked, x = build(BasicBlock, 32, 32), draw(4, 32, 8, 8)
    hooked.bn1.register_forward_hook(lambda layer, inputs, output: -output)
    others = [{"act_layer": nn.SiLU}, {"attn_layer": "se"}, {"dilation": 2}]
    others += [{"norm_layer": lambda width, **_: nn.GroupNorm(2, width)}]
    for plain in (hooked, *(build(BasicBlock, 32, 32, **options) for options in others)):
        with FixedWeights().use():
            assert error([tuned(plain).eval()(x)], [plain.eval()(x)]) < 1e-5


class GELU(nn.Module):
    def forward(self, x):
        return x.tanh()


class Viewing(nn.Sequential):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


def retyped_stride():
    conv = nn.Conv2d(32, 32, 3, 2, 1)
    conv.stride = 1
    return conv


def shared_activation():
    block = BasicBlock(32, 32)
    block.act2 = block.act1
    return block


@pytest.mark.parametrize(
    "make",
    [
        shared_activation,
        retyped_stride,
        lambda: ConvNeXtBlock(32, act_layer=GELU, ls_init_value=1),
        lambda: Viewing(BasicBlock(32, 32), nn.Conv2d(32, 32, 7, padding=3, groups=32)),
    ],
)
def test_a_users_variations_are_the_same_function_when_tuned(make):
    plain, x = build(make).eval(), draw(4, 32, 8, 8)
    tune(fast := copy.deepcopy(plain), x)
    with FixedWeights().use():
        assert error([fast(x)], [plain(x)]) < 1e-5


def test_a_model_with_gradient_checkpointing_is_attacked_with_its_gradient():
    plain, x = build(ResNet, BasicBlock, (1, 1, 1, 1), 3, channels=(32,) * 4), draw(2, 3, 64, 64)
    expected = parity.differentiate(Target(plain, x), x)
    plain.set_grad_checkpointing()
    assert error(parity.differentiate(Target(plain, x), x), expected) < 1e-5


class Redrawing(nn.Sequential):
    def forward(self, x):
        self[0].weight.data = torch.randn(32, 32, 3, 3)
        return super().forward(x).mean((2, 3))


def test_a_model_that_redraws_its_weights_is_seen_to_be_random():
    assert Target(Redrawing(nn.Conv2d(32, 32, 3, padding=1)), draw(4, 32, 8, 8)).is_random


class Purifying(nn.Sequential):
    def forward(self, x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
        return super().forward(x - slope / 9).mean((2, 3))


class Flattening(nn.Sequential):
    def forward(self, x):
        return super().forward(x.contiguous()).view(len(x), -1)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (Purifying, lambda: nn.Conv2d(32, 32, 3, padding=1)),
        (Purifying, lambda: nn.Conv2d(32, 32, 2, 2)),
        (Purifying, lambda: ConvNeXtBlock(32, ls_init_value=1)),
        (Purifying, lambda: nn.Linear(32, 32)),
        (Flattening, lambda: nn.Conv2d(32, 32, 1)),
    ],
)
def test_an_unusual_model_is_attacked_with_its_own_gradient(kind, make):
    plain, x = kind(build(make)), draw(4, 32, 8, 32)
    ours = parity.differentiate(Target(plain, x).roughen(), x)
    assert error(ours, parity.differentiate(plain, x)) < 1e-2


def test_without_numba_the_plain_layers_run(monkeypatch, launches):
    monkeypatch.setattr(layers, "_load", lambda name: None)
    for make, *_ in BLOCKS.values():
        plain, x = build(make).eval(), draw(8, 32, 11, 32)
        with FixedWeights(is_rough=True).use():
            assert error([tuned(plain)(x)], [plain(x)]) < 1e-5
    assert not launches


@pytest.mark.parametrize("mode", ["training", "attacked"])
@pytest.mark.parametrize("shape", [(3, 48, 48), (1, 16, 37)])
def test_a_tuned_resnet9_equals_the_plain_one(launches, shape, mode):
    with rng.fork(0):
        plain = Classifier(resnet9.build(shape, 5), shape, list("abcde"))
        x = torch.rand(8, *shape)
    fast = copy.deepcopy(plain)
    fast.tune()
    for model in (plain, fast):
        model.train(mode == "training").requires_grad_(mode == "training")
    launches.clear()
    with FixedWeights().use() if mode == "attacked" else nullcontext():
        assert parity.resnet9_error(fast, plain, x) < (1e-4 if mode == "training" else 2e-5)
    assert launches


@given(
    size=st.tuples(st.integers(30, 37), st.integers(30, 37)),
    stem_padding=st.integers(0, 3),
    padding=st.integers(0, 1),
)
def test_a_face_models_graph_is_the_same_function_when_tuned(size, stem_padding, padding):
    shapes = [[32, 3, 7, 7], [32], [64, 32, 3, 3], [64]]
    first = {"strides": [2, 2], "pads": [stem_padding] * 4}
    nodes = [
        graph.Operation(operation="Conv", inputs=[0, 1, 2], attributes=first),
        graph.Operation(operation="Conv", inputs=[5, 3, 4], attributes={"pads": [padding] * 4}),
    ]
    weights = [graph.Weight(shape=shape, learnt=True) for shape in shapes]
    network = graph.Graph(graph.Description(constants=[], weights=weights, nodes=nodes, output=6))
    network.load_values([draw(*shape) / 9 for shape in shapes])
    plain = parity.results(network, x := draw(4, 3, *size))
    tune(network, x)
    assert sum(getattr(layer, "tuned", False) for layer in network.modules()) == 2
    assert error(parity.results(network, x), plain) < 1e-4


FIRST_RUN = """
import torch
from muskox import events
from muskox.models.kernels import dense, fixed, vectors, winograd, winograd
x, weight = torch.randn(3, 32, 7, 9), torch.randn(64, 32, 3, 3)
with events.shown(True):
    out = fixed.Pass.apply(x, winograd.Weights(weight, None, is_rough=True), False)
exact = torch.nn.functional.conv2d(x, weight, padding=1)
print(vectors.LANES, bool((out - exact).norm() < 0.01 * exact.norm()))
"""


@pytest.mark.skipif(not vectors.HAS_INT16, reason="this CPU lacks AVX2")
def test_a_first_run_on_narrower_vectors_says_that_it_compiles(tmp_path):
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    variables = os.environ | narrow | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FIRST_RUN]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.count("Compiling")) == ("8 True\n", 1)
    assert list(tmp_path.rglob("*.nbc"))
