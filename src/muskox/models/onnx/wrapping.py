"""What an export has around its network: the resize, the screen and the choice of logits.

Programs unpack exactly two outputs, so the whole answer is asked for by an input with a default.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import onnx
from onnx import NodeProto, helper, parser, utils

from muskox.models.onnx.runtime import INPUT, OPEN_SET

PIXELS, FEATURES = "wrap_pixels", "features"
PLAIN, WHOLE, EXCESS = "wrap_plain", "wrap_whole", "wrap_excess"

# As `image_files.fit_inside` and `image_files.pad` do.
_PADDING = """
    one = Constant<value = double {1}>()
    shape = Shape<start = 2>(images)
    given = Cast<to = 11>(shape)
    wanted = Cast<to = 11>(size)
    scales = Div(wanted, given)
    scale = ReduceMin(scales)
    scaled = Mul(given, scale)
    rounded = Round(scaled)
    fitted = Max(rounded, one)
    borders = Sub(wanted, fitted)
    border = ReduceMax(borders)
    is_padded = Greater(border, one)
    counted = Cast<to = 7>(fitted)
    inner = Where(is_padded, counted, size)
    resized = Resize<mode = "linear", antialias = 1, axes = [2, 3]>(images, , , inner)
    pixels = CenterCropPad<axes = [2, 3]>(resized, size)
"""
_STRETCHING = 'pixels = Resize<mode = "linear", antialias = 1, axes = [2, 3]>(images, , , size)'
_CHOICE = """
    logits = If(open_set) <
        then_branch = whole () => (float[] chosen) { chosen = Identity(wrap_whole) },
        else_branch = plain () => (float[] chosen) { chosen = Identity(wrap_plain) }>
"""
# In integers the unknown check is over twice as fast, and too rough for a close call: on TrashNet
# it was up to 0.2 too high, and at most 0.06 too low. So it only clears the plain cases.
_SCREEN = """
    estimate = If(open_set) <
        then_branch = rough () => (float[] rough_excess) {},
        else_branch = none () => (float[] cleared) {
            count = Shape<end = 1>(wrap_pixels)
            cleared = ConstantOfShape<value = float[1] {-1}>(count) }>
    clear = Constant<value_float = -0.1>()
    is_clear = Less(estimate, clear)
    is_close = Not(is_clear)
    found = NonZero(is_close)
    flat = Constant<value_ints = [-1]>()
    places = Reshape(found, flat)
    rows = Gather(wrap_pixels, places)
    excess = ScatterElements(estimate, places, exact_excess)
"""
_INTEGER_PRODUCT = """
    steps, step, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(steps, weights, zero)
    floats = Cast<to = 1>(sums)
    units = Mul(step, scales)
    y = Mul(floats, units)
"""


def wrap(model: onnx.ModelProto, shape: tuple[int, int, int], *, pad: bool) -> None:
    """In place. `model` takes PIXELS of that shape, and gives PLAIN, WHOLE and FEATURES."""
    graph, (channels, *size) = model.graph, shape
    resize = f"size = Constant<value_ints = {size}>() {_PADDING if pad else _STRETCHING}"
    nodes = [*_rename(_parse(resize), "wrap_"), *graph.node, *_parse(_CHOICE)]
    ends = parser.parse_graph(
        f"ends (float[batch, {channels}, height, width] {INPUT}, bool {OPEN_SET} = {{0}})"
        "=> (float[batch, classes] logits) {}"
    )
    outputs = [*ends.output, *(each for each in graph.output if each.name == FEATURES)]
    values = (*graph.value_info, *graph.input, *graph.output)
    inner = [each for each in values if each not in outputs]
    weights = [*graph.initializer, *ends.initializer]
    graph.CopyFrom(helper.make_graph(nodes, "muskox", ends.input, outputs, weights, None, inner))


def unwrap(model: onnx.ModelProto) -> onnx.ModelProto:
    """The classifier alone, at its own size. Any other file is left as it is."""
    if not any(WHOLE in node.output for node in model.graph.node):
        return model
    inner = utils.Extractor(model).extract_model([PIXELS], [PLAIN, FEATURES])
    inner.metadata_props.extend(model.metadata_props)
    return inner


def add_screen(graph: onnx.GraphProto) -> None:
    """In place, for a check in int8. It is then run only on what its estimate does not clear."""
    check = find_sources(graph, EXCESS, given=PIXELS)
    packed = {node.output[0]: node.input for node in check if node.op_type == "DequantizeLinear"}
    if not packed:
        return
    # These are made as the file loads. ONNX Runtime fuses no product whose weights are shared.
    copies = [helper.make_node("Max", [n, n], [f"{n}/copy"]) for n in chain(*packed.values())]
    estimate, *choose, join = _rename(_parse(_SCREEN), "screen_", excess=EXCESS)
    rough = _rename([*_in_integers(check, packed)], "rough_", **{EXCESS: "rough_excess"})
    estimate.attribute[0].g.node.extend(rough)
    exact = _rename(check, "exact_", **{PIXELS: "screen_rows", EXCESS: "exact_excess"})
    place = next(n for n, node in enumerate(graph.node) if EXCESS in node.output)
    nodes = [*graph.node]
    nodes[place : place + 1] = [*copies, estimate, *choose, *exact, join]
    old = {node.output[0] for node in check} - {n.output[0] for n in find_sources(graph, PLAIN)}
    graph.ClearField("node")
    graph.node.extend(node for node in nodes if node is join or node.output[0] not in old)


def find_sources(graph: onnx.GraphProto, *results: str, given: str = "") -> list[NodeProto]:
    """The nodes that compute these results, in order."""
    wanted, nodes = set(results), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted |= set(node.input) - {given, ""}
            nodes.append(node)
    return nodes[::-1]


def _in_integers(nodes: list[NodeProto], packed: Mapping[str, Any]) -> Iterator[NodeProto]:
    for node in nodes:
        if node.op_type == "MatMul" and node.input[1] in packed:
            weights, scales = (f"{name}/copy" for name in packed[node.input[1]])
            names = {"x": node.input[0], "weights": weights, "scales": scales, "y": node.output[0]}
            yield from _rename(_parse(_INTEGER_PRODUCT), f"{node.output[0]}_", **names)
        elif node.output[0] not in packed:
            yield node


def _parse(text: str) -> list[NodeProto]:
    return [*parser.parse_graph(f"nodes () => () {{ {text} }}").node]


def _rename(nodes: list[NodeProto], prefix: str, /, **names: str) -> list[NodeProto]:
    """Copies, in which values have these `names`, and the nodes' other results have the prefix."""
    names = {name: prefix + name for node in nodes for name in node.output if name} | names
    copies = [NodeProto(op_type=n.op_type, domain=n.domain, attribute=n.attribute) for n in nodes]
    for node, copy in zip(nodes, copies, strict=True):
        copy.input.extend(names.get(name, name) for name in node.input)
        copy.output.extend(names.get(name, name) for name in node.output)
    return copies
