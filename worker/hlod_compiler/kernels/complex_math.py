"""Computes elementwise ops on complex numbers. The inverse functions follow Kahan's paper on branch cuts (1987)."""

import math
from collections.abc import Callable
from typing import Any

from hlod_compiler.kernels.numbers import Complex, Number, Real, where

_HUGE = 2.0**100  # beyond this and its inverse, a sum or a magnitude may overflow or be subnormal


def compare(z: Complex, relation: Callable[[Number, Number], Number], w: Complex) -> Number:
    """Compares by the real parts, and where those are equal by the imaginary ones."""
    return where(z.re.eq(w.re), relation(z.im, w.im), relation(z.re, w.re))


def _where(condition: Number, special: tuple[Real, Real], usual: Complex) -> Complex:
    return Complex(where(condition, special[0], usual.re), where(condition, special[1], usual.im))


def _real(z: Complex, value: float) -> Complex:
    return Complex(z.re.like(value), z.re.like(0))


def _is_zero(z: Complex) -> Number:
    return z.re.eq(0) & z.im.eq(0)


def _is_infinite(z: Complex) -> Number:
    return abs(z.re).eq(math.inf) | abs(z.im).eq(math.inf)


def _is_finite(z: Complex) -> Number:
    return (abs(z.re) < math.inf) & (abs(z.im) < math.inf)


def _add(z: Complex, w: Complex) -> Complex:
    return Complex(z.re + w.re, z.im + w.im)


def _negate(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def _multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _scale(z: Complex, factor: Real) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _magnitude(z: Complex) -> Number:
    return z.re.math("hypot", z.im)


def _larger_part(z: Complex) -> Number:
    return abs(z.re).max(abs(z.im))


def _moderate(z: Complex) -> tuple[Complex, Number]:
    """Returns a number whose magnitude neither overflows nor is subnormal, and r such that z is r² times that."""
    is_huge, is_tiny = _larger_part(z) > _HUGE, _larger_part(z) < 1 / _HUGE
    factor, root = (where(is_huge, 2.0**power, where(is_tiny, 2.0 ** (-32 * power), z.re.like(1))) for power in (-2, 1))
    return _scale(z, factor), root


def _sign(z: Complex) -> Complex:
    moderate, _ = _moderate(z)
    size = _magnitude(moderate)
    return _where(_is_zero(z), (0, 0), Complex(moderate.re / size, moderate.im / size))


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Returns z -> -i f(iz), which makes a circular function from its hyperbolic one, or the other way round."""

    def rotated(z: Complex) -> Complex:
        result = function(Complex(-z.im, z.re))
        return Complex(result.im, -result.re)

    return rotated


def _divide(z: Complex, w: Complex) -> Complex:
    """Divides by Smith's method, which does not square `w`, with the infinities of C99's annex G."""
    sizes = _larger_part(z), _larger_part(w)
    may_overflow = (Number.max(*sizes) > _HUGE) & (Number.min(*sizes) > 1 / _HUGE)  # in a sum, and not in the result
    factor = where(may_overflow, 0.5, z.re.like(1))
    z, w = _scale(z, factor), _scale(w, factor)
    steep = abs(w.re) < abs(w.im)
    large, small = where(steep, w.im, w.re), where(steep, w.re, w.im)
    ratio = small / large
    scale = large + small * ratio
    re = where(steep, z.re * ratio + z.im, z.re + z.im * ratio) / scale
    im = where(steep, z.im * ratio - z.re, z.im - z.re * ratio) / scale

    def direction(x: Complex) -> Complex:
        return Complex(*[where(abs(part).eq(math.inf), 1, part.like(0)).math("copysign", part) for part in x])

    lost, result = re.ne(re) & im.ne(im), Complex(re, im)
    by_zero = _scale(z, re.like(math.inf).math("copysign", w.re))
    infinite = _scale(_multiply(direction(z), Complex(w.re, -w.im)), math.inf)
    vanishing = _scale(_multiply(z, direction(Complex(w.re, -w.im))), 0)
    result = _where(lost & _is_finite(z) & _is_infinite(w), vanishing, result)
    result = _where(lost & _is_infinite(z) & _is_finite(w), infinite, result)
    return _where(lost & _is_zero(w), by_zero, result)


def _exp(z: Complex) -> Complex:
    size, root = z.re.math("exp"), (z.re * 0.5).math("exp")
    # A size that overflows may still give a part that does not.
    re, im = (where(size.eq(math.inf), root * x * root, size * x) for x in (z.im.math("cos"), z.im.math("sin")))
    return Complex(re, where(z.im.eq(0), z.im, im))


def _expm1(z: Complex) -> Complex:
    half_sine = (z.im * 0.5).math("sin")
    near, far = z.re.math("expm1") * z.im.math("cos") - 2 * half_sine * half_sine, _exp(z)
    return Complex(where(z.re > 1, far.re - 1, near), far.im)


def _log(z: Complex) -> Complex:
    moderate, root = _moderate(z)
    shift = where(root > 1, math.log(4), where(root < 1, -64 * math.log(2), root.like(0)))
    return Complex(_magnitude(moderate).math("log") + shift, z.im.math("atan2", z.re))


def _log1p(z: Complex) -> Complex:
    far = _log(Complex(z.re + 1, z.im))
    near = 0.5 * (z.re * (z.re + 2) + z.im * z.im).math("log1p")
    return Complex(where((abs(z.re) < 0.5) & (abs(z.im) < 0.5), near, far.re), far.im)


def _sqrt(z: Complex) -> Complex:
    moderate, factor = _moderate(z)
    large = ((abs(moderate.re) + _magnitude(moderate)) * 0.5).math("sqrt") * factor
    other, right = abs(z.im) / (2 * large), z.re >= 0
    root = Complex(where(right, large, other), where(right, other, large).math("copysign", z.im))
    return _where(abs(z.im).eq(math.inf), (math.inf, z.im), _where(_is_zero(z), (0, z.im), root))


def _rsqrt(z: Complex) -> Complex:
    moderate, factor = _moderate(z)
    root, size = _sqrt(moderate), _magnitude(moderate)
    usual = Complex(root.re / size / factor, -root.im / size / factor)
    return _where(_is_zero(z), (math.inf, math.nan), _where(_is_infinite(z), (0, 0), usual))


def _power(z: Complex, w: Complex) -> Complex:
    size, (log_size, angle) = _magnitude(z), _log(z)
    length = size.math("powf", w.re) * (-w.im * angle).math("exp")
    turn = w.re * angle + where(w.im.eq(0), 0, w.im * log_size)
    # Where a factor of the length is out of range, its logarithm is not, and the parts need not be.
    is_lost = ~((length > 0) & (length < math.inf)) & (abs(log_size) < math.inf) & _is_finite(w)
    root = (0.5 * (w.re * log_size - w.im * angle)).math("exp")
    re, im = (where(is_lost, root * x * root, length * x) for x in (turn.math("cos"), turn.math("sin")))
    result = Complex(re, where(turn.eq(0), 0, im))
    result = _where(_is_zero(z) & (w.re > 0), (0, 0), result)
    return _where(_is_zero(w) | z.re.eq(1) & z.im.eq(0), (1, 0), result)


def _hyperbolic(real: str, imaginary: str) -> Callable[[Complex], Complex]:
    def function(z: Complex) -> Complex:
        root = (abs(z.re) * 0.5).math("exp")

        def part(size: Number, factor: Number) -> Number:
            """Multiplies a size by a factor. A size that overflows may still give a product that does not."""
            return where(abs(size).eq(math.inf), (root * 0.5).math("copysign", size) * factor * root, size * factor)

        im = part(z.re.math(imaginary), z.im.math("sin"))
        return Complex(part(z.re.math(real), z.im.math("cos")), where(z.im.eq(0), z.im, im))

    return function


def _tanh(z: Complex) -> Complex:
    tan, sinh = z.im.math("tan"), z.re.math("sinh")
    secant_squared, cosh = 1 + tan * tan, z.re.math("cosh")
    scale = 1 + secant_squared * sinh * sinh
    usual = Complex(secant_squared * cosh * sinh / scale, tan / scale)
    tail = where(abs(z.re).eq(math.inf), 0, 4 * tan / secant_squared * (-2 * abs(z.re)).math("exp"))
    return _where(abs(z.re) > 20, (z.re.like(1).math("copysign", z.re), tail), usual)


def _roots_beside_one(z: Complex) -> tuple[Complex, Complex]:
    return _sqrt(Complex(1 - z.re, -z.im)), _sqrt(Complex(1 + z.re, z.im))


def _asinh_of_cross(a: Complex, b: Complex) -> Number:
    """Gives asinh(a.re b.im - a.im b.re), even where that difference overflows."""
    whole, quarter = (a.re * factor * b.im - a.im * factor * b.re for factor in (1, 0.25))
    is_huge = abs(quarter) > _HUGE
    result = where(is_huge, quarter, whole).math("asinh")
    return where(is_huge, result + result.like(math.log(4)).math("copysign", result), result)


def _asin(z: Complex) -> Complex:
    below, above = _roots_beside_one(z)
    re = z.re.math("atan2", below.re * above.re - below.im * above.im)
    return Complex(re, _asinh_of_cross(below, above))


def _acos(z: Complex) -> Complex:
    below, above = _roots_beside_one(z)
    return Complex(2 * below.re.math("atan2", above.re), _asinh_of_cross(above, below))


def _acosh(z: Complex) -> Complex:
    angle = _acos(z)
    return Complex(abs(angle.im), angle.re.math("copysign", z.im))


def _atanh(z: Complex) -> Complex:
    return _scale(_add(_log1p(z), _negate(_log1p(_negate(z)))), 0.5)


def _atan2(y: Complex, x: Complex) -> Complex:
    angle = _log(_divide(Complex(x.re - y.im, x.im + y.re), _sqrt(_add(_multiply(x, x), _multiply(y, y)))))
    return Complex(angle.im, -angle.re)


EMITTERS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "abs": _magnitude,
    "negate": _negate,
    "add": _add,
    "subtract": lambda z, w: Complex(z.re - w.re, z.im - w.im),
    "multiply": _multiply,
    "fma": lambda z, w, addend: _add(_multiply(z, w), addend),
    "divide": _divide,
    "maximum": lambda z, w: _where(compare(z, Number.__ge__, w), z, w),
    "minimum": lambda z, w: _where(compare(z, Number.__le__, w), z, w),
    "sign": _sign,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "power": _power,
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "exp2": lambda z: _exp(_scale(z, math.log(2))),
    "log": _log,
    "log-plus-one": _log1p,
    "log2": lambda z: _scale(_log(z), 1 / math.log(2)),
    "logistic": lambda z: _divide(_real(z, 1), _add(_real(z, 1), _exp(_negate(z)))),
    "sinh": _hyperbolic("sinh", "cosh"),
    "cosh": _hyperbolic("cosh", "sinh"),
    "tanh": _tanh,
    "sine": _rotated(_hyperbolic("sinh", "cosh")),
    "cosine": lambda z: _hyperbolic("cosh", "sinh")(Complex(-z.im, z.re)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "atan2": _atan2,
}
