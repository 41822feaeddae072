"""SIMD registers for Numba, and vector geometry on them. Four float32 lanes hold a point, a colour or 4 samples.

A block is 16 lanes: four lanes for each of four neighbouring pixels. `+ - * /` and the functions here work lane by
lane. They broadcast a number over all lanes, and repeat four lanes over a block. `lanes[i]` reads one. Loads and stores
take C-contiguous arrays, count in pixels, and check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from vla_rl_sims.numba_cache import cached_jit

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}}  # NaN stays NaN

inlined: Any = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)  # counts no references to arrays
kernel: Any = cached_jit(**_OPTIONS)


_BYTE, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes{count}")


@register_model(_Lanes)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.count))


_FOUR, _BLOCK, _WIDEST, _ARRAY, _INDEX = _Lanes(4), _Lanes(16), "widest", "array", types.intp


def _widest(kinds: Any) -> _Lanes:
    return _BLOCK if _BLOCK in kinds else _FOUR


def _generator(emit: Callable[..., Any], *takes: Any) -> Callable[..., Any]:
    """Return Numba's code generator for `emit(builder, *arguments)`, with the arguments converted to `takes`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def convert(value: Any, given: Any, wanted: Any) -> Any:
            if wanted is _ARRAY:
                return context.make_array(given)(context, builder, value).data
            if wanted is not _WIDEST:
                return context.cast(builder, value, given, wanted)
            if not isinstance(given, _Lanes):
                value = _vector(builder, context.cast(builder, value, given, types.float32))
            return _shuffle(builder, value, [i % value.type.count for i in range(_widest(signature.args).count)])

        value = emit(builder, *map(convert, values, signature.args, takes))
        return context.get_dummy_value() if signature.return_type is types.void else value

    return generate


def _function(result: Any, emit: Callable[..., Any], *takes: Any) -> Any:
    """Return a Numba intrinsic that runs `emit` on arguments of the types `takes`, and gives the type `result`."""

    def typed(*given: Any) -> Any:
        if any(isinstance(kind, types.Array) and kind.layout != "C" for kind in given):
            return None
        return (_widest(given) if result is _WIDEST else result)(*given), _generator(emit, *takes)

    by_arity = (  # Numba reads the parameters
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    )
    return intrinsic(by_arity[len(takes) - 1])


def _vector(builder: Any, *values: Any) -> Any:
    vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INT(lane))
    return vector


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(order))(order))


def _address(builder: Any, data: Any, pixel: Any, stride: int, kind: Any) -> Any:
    start = builder.bitcast(data, _BYTE.as_pointer())
    return builder.bitcast(builder.gep(start, [builder.mul(pixel, pixel.type(stride))]), kind.as_pointer())


def _load(builder: Any, data: Any, pixel: Any, stride: int, kind: Any) -> Any:
    return builder.load(_address(builder, data, pixel, stride, kind), align=1, typ=kind)


def _store(builder: Any, data: Any, pixel: Any, value: Any, stride: int = 16) -> None:
    builder.store(value, _address(builder, data, pixel, stride, value.type), align=1)


def _floats(builder: Any, packed: Any, order: list[int]) -> Any:
    wide = builder.zext(_shuffle(builder, packed, order), ir.VectorType(_INT, len(order)))
    return builder.sitofp(wide, ir.VectorType(_FLOAT, len(order)))


def _load_rgb(builder: Any, data: Any, pixel: Any) -> Any:
    packed = _load(builder, data, pixel, 3, ir.VectorType(_BYTE, 12))
    return _floats(builder, packed, [i // 4 * 3 + i % 4 % 3 for i in range(16)])


def _store_rgb(builder: Any, data: Any, pixel: Any, block: Any) -> None:
    packed = builder.trunc(builder.fptosi(block, ir.VectorType(_INT, 16)), ir.VectorType(_BYTE, 16))
    _store(builder, data, pixel, _shuffle(builder, packed, [i for i in range(16) if i % 4 < 3]), 3)


def _texels(side: int) -> Any:
    def emit(builder: Any, data: Any, start: Any, offsets: Any) -> Any:
        count = offsets.type.count
        whole = builder.fptosi(offsets, ir.VectorType(_INT, count))
        indices = [builder.zext(builder.extract_element(whole, _INT(i)), start.type) for i in range(0, count, 4)]
        row = _address(builder, data, start, 4, _BYTE)
        pairs = _vector(builder, *[_load(builder, row, index, 4, _LONG) for index in indices])  # shared by both sides
        packed = builder.bitcast(pairs, ir.VectorType(_BYTE, 2 * count))
        return _floats(builder, packed, [i // 4 * 8 + 4 * side + i % 4 for i in range(count)])

    return _function(_WIDEST, emit, _ARRAY, _INDEX, _WIDEST)


def _swizzle(*order: int) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return _shuffle(builder, value, [first + i for first in range(0, value.type.count, 4) for i in order])

    return _function(_WIDEST, emit, _WIDEST)


def _select(relation: str) -> Callable[..., Any]:
    return lambda builder, a, b, *either: builder.select(builder.fcmp_ordered(relation, a, b), *(either or (a, b)))


def _all_equal(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("==", a, b), ir.IntType(a.type.count))
    return builder.icmp_signed("==", mask, mask.type(-1))


def _floor(builder: Any, value: Any) -> Any:
    name, kind = f"llvm.floor.v{value.type.count}f32", ir.FunctionType(value.type, [value.type])
    return builder.call(builder.module.declare_intrinsic(name, (), kind), [value])


def _rough_log2(builder: Any, value: Any) -> Any:
    bits = builder.sub(builder.bitcast(value, _INT), _INT(127 << 23))
    return builder.fmul(builder.sitofp(bits, _FLOAT), _FLOAT(2.0**-23))


def _define_operator(symbol: Any, name: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: _widest((a, b)) if _Lanes in (type(a), type(b)) else None)
    generate = _generator(lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"]), _WIDEST, _WIDEST)
    for operands in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(symbol, *operands)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
type_callable(operator.getitem)(lambda _: lambda four, lane: types.float32 if four == _FOUR else None)
lower_builtin(operator.getitem, _Lanes, types.Integer)(_generator(ir.IRBuilder.extract_element, _FOUR, types.int32))

lanes = _function(_FOUR, _vector, *[types.float32] * 4)
broadcast = _function(_FOUR, lambda _, value: value, _WIDEST)
per_pixel = _function(_BLOCK, lambda builder, four: _shuffle(builder, four, [i // 4 for i in range(16)]), _FOUR)
"""A block whose pixel i has `four[i]` in all its lanes."""
xxxx, yyyy, zzzz, wwww, xyxy = (*(_swizzle(i, i, i, i) for i in range(4)), _swizzle(0, 1, 0, 1))
"""Each pixel's lanes, rearranged."""

load = _function(
    _FOUR, lambda builder, data, pixel: _load(builder, data, pixel, 16, ir.VectorType(_FLOAT, 4)), _ARRAY, _INDEX
)
load_block = _function(
    _BLOCK, lambda builder, data, pixel: _load(builder, data, pixel, 16, ir.VectorType(_FLOAT, 16)), _ARRAY, _INDEX
)
store = _function(types.void, _store, _ARRAY, _INDEX, _WIDEST)
load_rgb = _function(_BLOCK, _load_rgb, _ARRAY, _INDEX)
"""Four uint8 RGB pixels. The fourth lanes mean nothing."""
store_rgb = _function(types.void, _store_rgb, _ARRAY, _INDEX, _BLOCK)
texel, next_texel = _texels(0), _texels(1)
"""`texel(array, start, offsets)`: for each pixel, the uint8 RGBA at `start` plus the offset in its first lane."""

minimum = _function(_WIDEST, _select("<"), _WIDEST, _WIDEST)
"""Lane by lane. Where either is NaN it gives the second, as `maximum` does."""
maximum = _function(_WIDEST, _select(">"), _WIDEST, _WIDEST)
where_at_least = _function(_WIDEST, _select(">="), *[_WIDEST] * 4)
"""`where_at_least(a, b, yes, no)`: `yes` where a >= b."""
all_equal = _function(types.boolean, _all_equal, _WIDEST, _WIDEST)
floor = _function(_WIDEST, _floor, _WIDEST)
rough_log2 = _function(types.float32, _rough_log2, types.float32)
"""The logarithm of a number: exact at powers of two, and linear between them."""


@inlined
def dot(a: Any, b: Any) -> Any:
    """Return the dot product of the first three lanes."""
    product = a * b
    return product[0] + product[1] + product[2]


@inlined
def cross(a: Any, b: Any) -> Any:
    turned = a * lanes(b[1], b[2], b[0], b[3]) - lanes(a[1], a[2], a[0], a[3]) * b
    return lanes(turned[1], turned[2], turned[0], 0)


@inlined
def unit(a: Any) -> Any:
    return a / maximum(math.sqrt(dot(a, a)), 1e-30)


@inlined
def magnitude(a: Any) -> Any:
    return maximum(a, 0 - a)


@inlined
def clamp(a: Any, low: Any, high: Any) -> Any:
    """Limit each lane to the range from `low` to `high`. NaN becomes `low`."""
    return minimum(maximum(a, low), high)


@inlined
def rows_of(matrices: Any, index: int) -> Any:
    """Return the rows of one of `matrices` `[N, 4, 4]`: the images of the three axes and of the origin."""
    first = 4 * index
    return load(matrices, first), load(matrices, first + 1), load(matrices, first + 2), load(matrices, first + 3)


@inlined
def turn(rows: Any, vector: Any) -> Any:
    return rows[0] * vector[0] + rows[1] * vector[1] + rows[2] * vector[2]


@inlined
def move(rows: Any, point: Any) -> Any:
    return rows[3] + turn(rows, point)
