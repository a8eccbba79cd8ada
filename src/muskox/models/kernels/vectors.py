"""The CPU's vector registers, for Numba, whose own vectoriser keeps no block of sums in them.

A kernel's values are short rows of vectors. Places in arrays are flat, and nothing checks them.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, event, types
from numba.extending import intrinsic, models, overload, register_model

from muskox.events import note

_FEATURES = numba.config.CPU_FEATURES or codegen.get_host_cpu_features()
LANES = 16 if "+avx512bw" in _FEATURES else 8 if "+avx2" in _FEATURES else 4
REGISTERS = 32 if LANES == 16 or "+neon" in _FEATURES else 16
HAS_INT16 = "+avx2" in _FEATURES  # which multiplies a pair of them as fast as one float

_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_FLOATS, _INTS, _SHORTS = (ir.VectorType(each, LANES) for each in (_FLOAT, _INT, _SHORT))
_PAIRS, _WIDE_PAIRS = (ir.VectorType(each, 2 * LANES) for each in (_SHORT, _INT))
_FUSED = ["contract", "nsz"]
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the last bits


class _Vectors(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"{count} vectors")


@register_model(_Vectors)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vectors) -> None:
        super().__init__(manager, kind, ir.ArrayType(_FLOATS, kind.count))


class _Announcer(event.Listener):
    def __init__(self) -> None:
        self._is_due = True

    def on_start(self, started: Any) -> None:
        if self._is_due and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self._is_due = False
            note("Compiling kernels for this CPU. It takes some seconds, the first time only.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def kernel(function: Callable[..., Any]) -> Any:
    """Kernels allocate nothing, so arrays pass between them with no counting of references."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, nogil=True, cache=True, forceinline=True, **options)


def _emit(count: int, build: Callable[..., Iterable[Any]], *kinds: Any) -> Any:
    """An intrinsic that gives `count` vectors. `build` gets lists of them, and pointers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def unwrap(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            return cgutils.unpack_tuple(builder, value) if isinstance(kind, _Vectors) else value

        return cgutils.pack_array(builder, list(build(builder, *map(unwrap, kinds, values))))

    return _Vectors(count)(*kinds), generate


def _shuffle(b: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(_INT, len(picks))(list(picks)))


def _spread(b: Any, number: Any) -> Any:
    one = b.insert_element(_FLOATS(None), number, _INT(0))
    return _shuffle(b, one, one, [0] * LANES)


def _places(b: Any, data: Any, at: Any, step: Any, count: int) -> list[Any]:
    first = b.gep(data, [at])
    return [b.gep(first, [b.mul(step, step.type(k))]) for k in range(count)]


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    return _emit(count.literal_value, lambda *_: [_FLOATS(None)] * count.literal_value, count)


def _reader(read: Callable[[Any, Any], Any]) -> Any:
    @intrinsic(prefer_literal=True)
    def gather(_: Any, array: Any, at: Any, step: Any, count: Any) -> Any:
        def build(b: Any, data: Any, at: Any, step: Any, _: Any) -> Iterable[Any]:
            return (read(b, place) for place in _places(b, data, at, step, count.literal_value))

        return _emit(count.literal_value, build, array, types.intp, types.intp, count)

    return gather


def _read_vector(b: Any, place: Any) -> Any:
    if place.type.pointee == _FLOAT:
        return b.load(b.bitcast(place, _FLOATS.as_pointer()), align=4)
    bits = b.load(b.bitcast(place, _SHORTS.as_pointer()), align=2)
    return b.bitcast(b.shl(b.zext(bits, _INTS), _INTS(16)), _FLOATS)


load = _reader(_read_vector)
"""`(array, at, step, count)`. An array of int16 holds the bits of bfloat16."""
broadcast = _reader(lambda b, place: _spread(b, b.load(place)))
"""As `load`, of single numbers, each into every lane of its vector."""


def _writer(write: Callable[[Any, Any, Any], None]) -> Any:
    @intrinsic
    def scatter(_: Any, array: Any, at: Any, step: Any, vectors: Any) -> Any:
        def build(b: Any, data: Any, at: Any, step: Any, values: list[Any]) -> list[Any]:
            for place, value in zip(_places(b, data, at, step, len(values)), values, strict=True):
                write(b, place, value)
            return values

        return _emit(vectors.count, build, array, types.intp, types.intp, vectors)

    return scatter


def _write_vector(b: Any, place: Any, value: Any) -> None:
    if place.type.pointee != _FLOAT:
        rounded = b.add(b.bitcast(value, _INTS), _INTS(0x8000))
        value = b.trunc(b.lshr(rounded, _INTS(16)), _SHORTS)
    b.store(value, b.bitcast(place, value.type.as_pointer()), align=2)


def _write_total(b: Any, place: Any, value: Any) -> None:
    while (half := value.type.count // 2) > 0:
        halves = (_shuffle(b, value, value, range(first, first + half)) for first in (0, half))
        value = b.fadd(*halves)
    b.store(b.extract_element(value, _INT(0)), place)


store = _writer(_write_vector)
store_totals = _writer(_write_total)
"""As `store`, of the sum of each vector's lanes."""


def _lanewise(build: Callable[..., Any], symbol: Any = None) -> Any:
    """Of two rows of vectors. A number, or a row of one, stands for as many as the other has."""

    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        kinds = [each if isinstance(each, _Vectors) else types.float32 for each in (first, second)]
        count = max(getattr(each, "count", 1) for each in kinds)

        def each(b: Any, *pair: Any) -> Iterable[Any]:
            rows = [side if isinstance(side, list) else [_spread(b, side)] for side in pair]
            return (build(b, *(row[k % len(row)] for row in rows)) for k in range(count))

        return _emit(count, each, *kinds)

    def choose(x, y):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda x, y: apply(x, y)) if isinstance(x, _Vectors) else None

    if symbol:
        overload(symbol)(choose)
    return apply


def _to_pairs(b: Any, x: Any, y: Any) -> Any:
    halves = (b.bitcast(b.fadd(v, _FLOATS(_ROUNDER), flags=_FUSED), _PAIRS) for v in (x, y))
    picks = [2 * lane + side for lane in range(LANES) for side in (0, 2 * LANES)]
    return b.bitcast(_shuffle(b, next(halves), next(halves), picks), _FLOATS)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.or_(b.fcmp_ordered(">", x, y), b.fcmp_unordered("uno", x, x)), x, y)


def _clamp(b: Any, x: Any, most: Any) -> Any:
    x = b.select(b.fcmp_ordered("<", x, most), x, most)
    return b.select(b.fcmp_ordered(">", x, least := b.fneg(most)), x, least)


_lanewise(lambda b, x, y: b.fadd(x, y, flags=_FUSED), operator.add)
_lanewise(lambda b, x, y: b.fmul(x, y, flags=_FUSED), operator.mul)
_lanewise(lambda b, x, y: b.uitofp(b.fcmp_ordered(">", x, y), _FLOATS), operator.gt)
_lanewise(lambda b, x, y: b.uitofp(b.fcmp_ordered("==", x, y), _FLOATS), operator.eq)
maximum = _lanewise(_larger)
"""NaN spreads, as in PyTorch."""
clamp = _lanewise(_clamp)
"""To within the second of zero, in two instructions. NaN does not spread."""
to_pairs = _lanewise(_to_pairs)
"""Rounds both to int16, and keeps each lane's two in the bits of one float."""
times_integers = _lanewise(lambda b, x, y: b.fmul(b.sitofp(b.bitcast(x, _INTS), _FLOATS), y))
"""For the first row, whose bits are the int32 sums of products of pairs."""


def _add_product(b: Any, total: Any, x: Any, y: Any) -> Any:
    return b.fadd(total, b.fmul(x, y, flags=_FUSED), flags=_FUSED)


def _add_pair_products(b: Any, total: Any, x: Any, y: Any) -> Any:
    both = b.mul(*(b.sext(b.bitcast(each, _PAIRS), _WIDE_PAIRS) for each in (x, y)))
    added = b.add(*(_shuffle(b, both, both, range(side, 2 * LANES, 2)) for side in (0, 1)))
    return b.bitcast(b.add(b.bitcast(total, _INTS), added), _FLOATS)


def products(terms: Sequence[tuple[int, int, int]], *, of_pairs: bool = False) -> Any:
    """Makes `f(sums, x, y)`, which adds `x[j] * y[k]` to `sums[i]` for each term (i, j, k)."""

    def build(b: Any, sums: list[Any], x: list[Any], y: list[Any]) -> list[Any]:
        for i, j, k in terms:
            sums[i] = (_add_pair_products if of_pairs else _add_product)(b, sums[i], x[j], y[k])
        return sums

    return intrinsic(lambda _, sums, x, y: _emit(sums.count, build, sums, x, y))


def linear(matrix: Sequence[Sequence[float]]) -> Any:
    """Makes `f(x)`, the product of a constant matrix and a row of vectors."""

    def build(b: Any, x: list[Any]) -> Iterable[Any]:
        for row in matrix:
            total = _FLOATS(None)
            for factor, value in zip(row, x, strict=True):
                total = _add_product(b, total, _FLOATS(factor), value) if factor else total
            yield total

    return intrinsic(lambda _, x: _emit(len(matrix), build, x))


def drop_small(share: float) -> Any:
    """Makes `f(x)`, which zeroes what is under that share of the sum of the row's sizes."""

    def build(b: Any, x: list[Any]) -> Iterable[Any]:
        sizes = [b.bitcast(b.and_(b.bitcast(v, _INTS), _INTS(2**31 - 1)), _FLOATS) for v in x]
        least = b.fmul(reduce(b.fadd, sizes), _FLOATS(share))
        for value, size in zip(x, sizes, strict=True):
            yield b.select(b.fcmp_ordered("<", size, least), _FLOATS(None), value)

    return intrinsic(lambda _, x: _emit(x.count, build, x))


def polynomial(factors: Sequence[float]) -> Any:
    """Makes `f(x)`, by Horner's rule. The highest power comes first."""

    def build(b: Any, x: list[Any]) -> Iterable[Any]:
        totals = [_FLOATS(factors[0])] * len(x)
        for factor in factors[1:]:
            totals = [
                _add_product(b, _FLOATS(factor), *each) for each in zip(totals, x, strict=True)
            ]
        return totals

    return intrinsic(lambda _, x: _emit(x.count, build, x))
