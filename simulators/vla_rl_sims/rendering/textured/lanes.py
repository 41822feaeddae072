"""Four float32 values in one SIMD register, for Numba: a point, a colour, or the four samples of a pixel.

`+ - * /` work lane by lane, and spread a plain number over the lanes. `lanes[i]` reads one. Loads and stores take
C-contiguous arrays and check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}}  # NaN stays NaN
kernel: Any = njit(cache=True, **_OPTIONS)
inlined: Any = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)  # counts no references to arrays

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), 4)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes()


def _instruction(result: Any, emit: Callable[..., Any], *takes: Any) -> Callable[..., Any]:
    """Numba's code generator for `emit(builder, *arguments)`, with the arguments converted to `takes`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def convert(value: Any, given: Any, wanted: Any) -> Any:
            if wanted is types.Array:
                return context.make_array(given)(context, builder, value).data
            if wanted is _LANES and given != _LANES:
                return _gather(builder, *[context.cast(builder, value, given, types.float32)] * 4)
            return context.cast(builder, value, given, wanted)

        value = emit(builder, *map(convert, values, signature.args, takes))
        return context.get_dummy_value() if result is types.void else value

    return generate


def _function(result: Any, emit: Callable[..., Any], *takes: Any) -> Any:
    def typed(*given: Any) -> Any:
        if any(isinstance(kind, types.Array) and kind.layout != "C" for kind in given):
            return None
        return result(*given), _instruction(result, emit, *takes)

    by_arity = (  # Numba reads the parameters
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    )
    return intrinsic(by_arity[len(takes) - 1])


def _gather(builder: Any, *values: Any) -> Any:
    vector = _VECTOR(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INT(lane))
    return vector


def _address(builder: Any, data: Any, index: Any, element: Any = _VECTOR) -> Any:
    return builder.gep(builder.bitcast(data, element.as_pointer()), [index], source_etype=element)


def _load_bytes(builder: Any, data: Any, index: Any) -> Any:
    packed = builder.load(_address(builder, data, index, _INT), align=1, typ=_INT)
    wide = builder.zext(builder.bitcast(packed, ir.VectorType(ir.IntType(8), 4)), ir.VectorType(_INT, 4))
    return builder.sitofp(wide, _VECTOR)


def _rough_log2(builder: Any, value: Any) -> Any:
    bits = builder.sub(builder.bitcast(value, _INT), _INT(127 << 23))
    return builder.fmul(builder.sitofp(bits, ir.FloatType()), ir.FloatType()(2.0**-23))


def _all_equal(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("==", a, b), ir.IntType(4))
    return builder.icmp_unsigned("==", mask, mask.type(15))


def _floor(builder: Any, value: Any) -> Any:
    function = builder.module.declare_intrinsic("llvm.floor.v4f32", (), ir.FunctionType(_VECTOR, [_VECTOR]))
    return builder.call(function, [value])


def _define_operator(symbol: Any, name: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: _LANES if _LANES in (a, b) else None)
    generate = _instruction(_LANES, lambda ir, a, b: getattr(ir, name)(a, b, flags=["contract"]), _LANES, _LANES)
    for operands in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(symbol, *operands)(generate)


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), f"f{_name}")
_define_operator(operator.truediv, "fdiv")
type_callable(operator.getitem)(lambda _: lambda lanes, lane: types.float32 if lanes == _LANES else None)
lower_builtin(operator.getitem, _Lanes, types.Integer)(
    _instruction(types.float32, lambda ir, lanes, lane: ir.extract_element(lanes, lane), _LANES, types.int32)
)

lanes = _function(_LANES, _gather, *[types.float32] * 4)
spread = _function(_LANES, lambda _, value: value, _LANES)
load = _function(_LANES, lambda ir, *at: ir.load(_address(ir, *at), align=4, typ=_VECTOR), types.Array, types.intp)
"""`load(array, i)`: the i-th four values of a float32 array."""
load_bytes = _function(_LANES, _load_bytes, types.Array, types.intp)
"""Likewise for uint8."""
store = _function(
    types.void, lambda ir, data, i, v: ir.store(v, _address(ir, data, i), align=4), types.Array, types.intp, _LANES
)
least = _function(_LANES, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b), _LANES, _LANES)
"""The second where either is NaN, as in `most`."""
most = _function(_LANES, lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b), _LANES, _LANES)
where_at_least = _function(_LANES, lambda ir, a, b, *c: ir.select(ir.fcmp_ordered(">=", a, b), *c), *[_LANES] * 4)
"""`where_at_least(a, b, yes, no)`: `yes` where a >= b."""
all_equal = _function(types.boolean, _all_equal, _LANES, _LANES)
floor = _function(_LANES, _floor, _LANES)
rough_log2 = _function(types.float32, _rough_log2, types.float32)
"""Of a number: exact at powers of two, and linear between them."""


@inlined
def dot(a: Any, b: Any) -> Any:
    """Of the first three lanes, as is `cross`."""
    product = a * b
    return product[0] + product[1] + product[2]


@inlined
def cross(a: Any, b: Any) -> Any:
    turned = a * lanes(b[1], b[2], b[0], b[3]) - lanes(a[1], a[2], a[0], a[3]) * b
    return lanes(turned[1], turned[2], turned[0], 0)


@inlined
def unit(a: Any) -> Any:
    return a / most(math.sqrt(dot(a, a)), 1e-30)


@inlined
def magnitude(a: Any) -> Any:
    return most(a, 0 - a)


@inlined
def clamp(a: Any, low: Any, high: Any) -> Any:
    """NaN becomes `low`."""
    return least(most(a, low), high)


@inlined
def rows_of(matrices: Any, index: int) -> Any:
    """One of `matrices` `[N, 4, 4]`: where three axes and the origin go."""
    first = 4 * index
    return load(matrices, first), load(matrices, first + 1), load(matrices, first + 2), load(matrices, first + 3)


@inlined
def turn(rows: Any, vector: Any) -> Any:
    return rows[0] * vector[0] + rows[1] * vector[1] + rows[2] * vector[2]


@inlined
def move(rows: Any, point: Any) -> Any:
    return rows[3] + turn(rows, point)
