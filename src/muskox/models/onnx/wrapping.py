"""What an export has around its network: the resize before it, and the choice of logits after it.

Programs unpack exactly two outputs, so the whole answer is asked for by an input with a default.
"""

import onnx
from onnx import helper, parser, utils

from muskox.models.onnx.runtime import INPUT, OPEN_SET

PIXELS, PLAIN, WHOLE, FEATURES = "wrap_pixels", "wrap_plain", "wrap_whole", "features"

# As `image_files.fit_inside` and `image_files.pad` do.
_PADDING = """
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
    wrap_pixels = CenterCropPad<axes = [2, 3]>(resized, size)
"""
_STRETCHING = """
    wrap_pixels = Resize<mode = "linear", antialias = 1, axes = [2, 3]>(images, , , size)
"""
_CHOICE = """
    both = Concat<axis = 1>(wrap_plain, wrap_whole)
    start = Where(open_set, middle, zero)
    end = Where(open_set, last, middle)
    logits = Slice(both, start, end, axis)
"""


def wrap(model: onnx.ModelProto, shape: tuple[int, int, int], classes: int, *, pad: bool) -> None:
    """In place. `model` takes PIXELS of that shape, and gives PLAIN, WHOLE and FEATURES."""
    graph, (channels, height, width) = model.graph, shape
    frame = parser.parse_graph(
        f"""frame (float[batch, {channels}, height, width] {INPUT}, bool {OPEN_SET} = {{0}})
        => (float[batch, classes] logits)
        <int64[2] size = {{{height}, {width}}}, double one = {{1}}, int64[1] axis = {{1}},
         int64[1] zero = {{0}}, int64[1] middle = {{{classes}}},
         int64[1] last = {{{2 * classes + 1}}}>
        {{ {_PADDING if pad else _STRETCHING} {_CHOICE} }}"""
    )
    kept = {INPUT, OPEN_SET, PIXELS, PLAIN, WHOLE, "logits", ""}
    used = {name for node in frame.node for name in node.input}
    constants = [each for each in frame.initializer if each.name in used]
    for node in frame.node:  # away from the network's own names
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"wrap_{name}" for name in names]
    for each in constants:
        each.name = each.name if each.name in kept else f"wrap_{each.name}"
    ending = len(_CHOICE.strip().splitlines())
    nodes = [*frame.node[:-ending], *graph.node, *frame.node[-ending:]]
    *inner, features = graph.output
    known = [*graph.value_info, *graph.input, *inner]
    outputs, weights = [*frame.output, features], [*graph.initializer, *constants]
    graph.CopyFrom(helper.make_graph(nodes, "muskox", frame.input, outputs, weights, None, known))


def unwrap(model: onnx.ModelProto) -> onnx.ModelProto:
    """The classifier alone, at its own size. Any other file is left as it is."""
    if not any(WHOLE in node.input for node in model.graph.node):
        return model
    inner = utils.Extractor(model).extract_model([PIXELS], [PLAIN, FEATURES])
    inner.metadata_props.extend(model.metadata_props)
    return inner
