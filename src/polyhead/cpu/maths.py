"""Elementary functions on vectors of float32."""

import math
from collections.abc import Sequence

from polyhead.cpu.values import F32, F64, I16, I32, I64, Value

# Minimax fits of 2**x on [0, 1] that are exact at 0, by degree. Relative errors: 9e-5, 3e-6 and 8e-8.
_EXP2 = {
    3: (1.0, 0.695116793, 0.227644962, 0.0770670687),
    4: (1.0, 0.693044845, 0.241280208, 0.0522424682, 0.013426688),
    5: (1.0, 0.693151312, 0.24016445, 0.0557999138, 0.00901702941, 0.0018671305),
}
# A minimax fit of -log(erfc(x)) / x on [0, 4], which gives erf to 4e-9.
_LOG_ERFC = (
    *(1.12837917, 0.636619382, 0.102777831, -0.0191530646, -0.000160394898),
    *(0.00166702638, -0.000632836298, 0.000117641124, -9.25624948e-06),
)
LARGEST_ANGLE = 2.0**30
_LN2_HIGH = 0.693359375  # Few enough bits that its product with an exponent is exact.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.value(coefficients[-1], x.element, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.fma(total, x, coefficient)
    return total


def _power_of_two(n: Value) -> Value:
    """2**n for whole n up to 127; 0 at -127."""
    return ((n.to(I32) + 127) << 23).view(F32)


def _scalef(x: Value, n: Value) -> Value:
    return x.code.call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, x, n, x, I16(-1), I32(4))


def softmax_exp2(x: Value, degree: int) -> Value:
    """2**x for x up to 127: exactly 1 at 0 and 0 at -inf, and as accurate elsewhere as `degree` makes it."""
    code = x.code
    if code.isa.scalef:
        fraction = code.call("llvm.x86.avx512.mask.reduce.ps.512", x.ir.type, x, I32(9), x, I16(-1), I32(4))
        return _scalef(_polynomial(fraction, _EXP2[degree]), x)
    x = code.max(-127.0, x)
    whole = code.intrinsic("floor", x)
    return _polynomial(x - whole, _EXP2[degree]) * _power_of_two(whole)


def _times_power_of_two(x: Value, n: Value) -> Value:
    if x.code.isa.scalef:
        return _scalef(x, n)
    half = x.code.intrinsic("floor", n * 0.5)
    return x * _power_of_two(half) * _power_of_two(n - half)


def _expm1_near_zero(r: Value) -> Value:
    """For |r| up to ln(2) / 2."""
    return r.code.fma(r * r, _polynomial(r, [1 / math.factorial(n) for n in range(2, 8)]), r)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """m and n such that exp(x) = (1 + m) * 2**n."""
    code = x.code
    n = code.intrinsic("roundeven", x * math.log2(math.e))
    return _expm1_near_zero(code.fma(n, _LN2_HIGH - math.log(2), code.fma(n, -_LN2_HIGH, x))), n


def exp(x: Value) -> Value:
    m, n = _split_exp(x.code.max(-110.0, x.code.min(110.0, x)))
    return _times_power_of_two(m + 1.0, n)


def exp2(x: Value) -> Value:
    x = x.code.max(-160.0, x.code.min(160.0, x))
    n = x.code.intrinsic("roundeven", x)
    return _times_power_of_two(_expm1_near_zero((x - n) * math.log(2)) + 1.0, n)


def _expm1_moderate(x: Value) -> Value:
    m, n = _split_exp(x)
    power = _times_power_of_two(x.code.value(1.0, F32, x.lanes), n)
    return x.code.fma(m, power, power - 1.0)


def expm1(x: Value) -> Value:
    return x.code.select(abs(x) < 20.0, _expm1_moderate(x), exp(x) - 1.0)


def tanh(x: Value) -> Value:
    grown = _expm1_moderate(x.code.min(20.0, abs(x + x)))
    return x.code.intrinsic("copysign", grown / (grown + 2.0), x)


def erf(x: Value) -> Value:
    size = x.code.min(4.0, abs(x))
    return x.code.intrinsic("copysign", _expm1_moderate(-size * _polynomial(size, _LOG_ERFC)), x)


def _log(x: Value, unit: float) -> Value:
    """`unit` times the logarithm of float64 lanes. Working in float64 makes a float32 result round correctly
    nearly always, which matters where it is cut to a bucket."""
    code, root = x.code, 0x3FE6A09E667F3BCD  # The bits of sqrt(1/2).
    exponent = (x.view(I64) - root) >> 52
    m = (x.view(I64) - (exponent << 52)).view(F64)
    s = (m - 1.0) / (m + 1.0)
    series = s * _polynomial(s * s, [2 * unit / n for n in range(1, 15, 2)])
    result = code.fma(exponent.to(I32).to(F64), math.log(2) * unit, series)
    special = code.select(x == 0.0, code.value(-math.inf, F64), code.select(x < 0.0, math.nan, x))
    return code.select((x > 0.0) & (x < math.inf), result, special)


def log(x: Value) -> Value:
    return _log(x.to(F64), 1.0).to(F32)


def log2(x: Value) -> Value:
    return _log(x.to(F64), 1 / math.log(2)).to(F32)


def log1p(x: Value) -> Value:
    return x.code.select(abs(x) < 2.0**-24, x, _log(x.to(F64) + 1.0, 1.0).to(F32))


def power(x: Value, y: Value) -> Value:
    """For x from 0 up and finite y other than 0. In float64, so that whole results come out whole."""
    code = x.code
    t = code.max(-160.0, code.min(160.0, _log(x.to(F64), 1 / math.log(2)) * y.to(F64)))
    n = code.intrinsic("roundeven", t)
    series = _polynomial(t - n, [math.log(2) ** k / math.factorial(k) for k in range(9)])
    return _times_power_of_two(series.to(F32), n.to(F32))


def sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2), for |x| up to `LARGEST_ANGLE`."""
    code, wide = x.code, x.to(F64)
    n = code.intrinsic("roundeven", code.fma(wide, 1 / math.pi, quarter_turns / 2))
    back = quarter_turns / 2 - n
    r = code.fma(back, math.sin(math.pi), code.fma(back, math.pi, wide))  # That sine is what math.pi lacks.
    series = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return (series.to(F32).view(I32) ^ (n.to(I32) << 31)).view(F32)
