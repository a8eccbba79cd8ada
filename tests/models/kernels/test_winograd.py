import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.resnet import BasicBlock, downsample_conv
from torch import nn
from torch.nn import functional

from muskox import machine, rng
from muskox.models.classifier import Classifier, tune
from muskox.models.kernels import extension, resnet, winograd
from muskox.models.networks import graph, resnet9
from tests.support import parity

BUILDS = [(each,) for each in extension.libraries()]


def close(ours, theirs, within=1e-5):
    return (ours - theirs).norm() <= within * theirs.norm()


def block(inputs=32, outputs=32, stride=1, **options):
    shortcut = downsample_conv(inputs, outputs, 1, stride) if inputs != outputs else None
    with rng.fork(0):
        made = BasicBlock(inputs, outputs, stride, shortcut, **options)
        for norm in (made.bn1, made.bn2):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return made


def tuned(model):
    model = copy.deepcopy(model)
    resnet.tune(model)
    return model


def images(*shape):
    return torch.randn(shape, generator=rng.generator(0, "images"))


@pytest.mark.parametrize("libraries", BUILDS)
@given(
    count=st.integers(1, 9),
    channels=st.tuples(*[st.sampled_from([32, 64, 96, 192])] * 2),
    size=st.tuples(st.integers(1, 19), st.integers(1, 19)),
    threads=st.integers(1, 3),
)
def test_the_convolution_equals_pytorchs(monkeypatch, libraries, count, channels, size, threads):
    monkeypatch.setattr(extension, "libraries", lambda: libraries)
    x, weight = images(count, channels[1], *size), images(*channels, 3, 3)
    upstream = images(count, channels[0], *size)

    def results(convolve):
        inputs = [each.clone().requires_grad_() for each in (x, weight)]
        out = convolve(*inputs)
        return out, *torch.autograd.grad(out, inputs, upstream)

    with machine.threads(threads):
        ours = results(winograd.convolve)
    theirs = results(lambda x, weight: functional.conv2d(x.double(), weight.double(), padding=1))
    assert all(map(close, ours, theirs))


def test_threads_do_not_change_a_bit():
    x, weight, results = images(40, 32, 12, 12), images(64, 32, 3, 3), []
    for threads in (1, 2, 5):
        with machine.threads(threads):
            out = winograd.convolve(x, weight.requires_grad_())
            results.append((out, *torch.autograd.grad(out, weight, out)))
    assert all(all(map(torch.equal, each, results[0])) for each in results)


@pytest.mark.parametrize("shape", [(32, 32, 1), (32, 64, 2)])
@pytest.mark.parametrize("mode", ["training", "eval", "attack"])
def test_a_tuned_block_equals_timms(monkeypatch, shape, mode):
    plain = block(*shape).train(mode == "training").requires_grad_(mode != "attack")
    fast, x, calls, run = tuned(plain), images(6, 32, 11, 14), [], winograd._run
    monkeypatch.setattr(winograd, "_run", lambda *a, **k: calls.append(1) or run(*a, **k))

    def results(model):
        point = x.clone().requires_grad_()
        out = model(point)
        wanted = [point, *(p for p in model.parameters() if p.requires_grad)]
        return out, model.bn2.running_var, *torch.autograd.grad(out.square().sum(), wanted)

    # Batch statistics subtract sums that are nearly equal.
    assert parity.error(results(fast), results(plain)) < (1e-4 if mode == "training" else 1e-5)
    assert len(calls) == (4 if shape[2] == 1 else 2)


@pytest.mark.parametrize(("shape", "side"), [((32, 32, 1), 2), ((32, 64, 2), 4)])
def test_a_tuned_block_equals_timms_on_a_tiny_map(shape, side):
    plain, x = block(*shape), images(6, 32, side, side)
    assert close(tuned(plain)(x), plain(x))


def test_a_gradient_penalty_passes_through_a_tuned_block():
    def penalty_gradient(model):
        point = images(4, 32, 8, 8).requires_grad_()
        (slope,) = torch.autograd.grad(model(point).square().sum(), point, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.conv1.weight)[0]

    assert close(penalty_gradient(tuned(block())), penalty_gradient(block()), 2e-5)


def test_nan_stays_in_its_image():
    x = images(4, 32, 8, 8)
    x[1, 0, 0, 0] = torch.nan
    out = tuned(block()).eval().requires_grad_(False)(x)
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, False, False]


def test_a_copy_of_a_tuned_block_uses_its_own_weights():
    first, x = tuned(block()).eval(), images(4, 32, 8, 8)
    second = copy.deepcopy(first)
    nn.init.zeros_(second.conv2.weight)
    assert not close(second(x), first(x), 0.01)


def test_blocks_that_differ_from_the_plain_one_are_left_alone():
    hooked, x = block().eval(), images(4, 32, 8, 8)
    hooked.bn1.register_forward_hook(lambda layer, inputs, output: -output)
    others = [{"act_layer": nn.SiLU}, {"attn_layer": "se"}, {"dilation": 2}]
    for plain in (hooked, *(block(**options).eval() for options in others)):
        torch.testing.assert_close(tuned(plain)(x), plain(x))


@pytest.mark.parametrize("mode", ["training", "attacked"])
@pytest.mark.parametrize("shape", [(3, 48, 48), (1, 16, 37)])
def test_a_tuned_resnet9_equals_the_plain_one(monkeypatch, shape, mode):
    with rng.fork(0):
        plain = Classifier(resnet9.build(shape, 5), shape, list("abcde"))
        x = torch.rand(8, *shape)
    fast = copy.deepcopy(plain)
    fast.tune()
    calls, run = [], winograd._run
    monkeypatch.setattr(winograd, "_run", lambda *a, **k: calls.append(1) or run(*a, **k))

    for model in (plain, fast):
        model.train(mode == "training").requires_grad_(mode == "training")
    plain(x)
    assert not calls
    assert parity.resnet9_error(fast, plain, x) < (1e-4 if mode == "training" else 2e-5)
    assert calls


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
    network.load_values([images(*shape) for shape in shapes])

    def results(network):
        x = images(2, 3, *size).requires_grad_()
        out = network(x)
        return out, *torch.autograd.grad(out, [x, *network.weights], out)

    plain = results(network)
    tune(network, images(2, 3, *size))
    assert sum(getattr(layer, "tuned", False) for layer in network.modules()) == 2
    assert all(map(close, results(network), plain))
