"""Complex quotients, powers and transcendental functions on a GPU, with NumPy's values.

CuPy's own differ at tiny, huge, infinite and NaN operands, and flush subnormal float32 to zero. So each function here
is a CuPy kernel that works in float64. Where NumPy has a formula of its own, that is followed step by step. Where
NumPy calls the C library, CuPy's function is used, with glibc's special values.
"""

import functools
from collections.abc import Callable
from types import ModuleType

from nkern.backends.routines.table import Place, known
from nkern.infer.dtypes import Array
from nkern.infer.primitives.scalar_ops import holomorphic_names

_NUMBERS = r"""
typedef complex<double> Z;

#define INF __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)

// A cast would flush subnormal numbers, since CuPy compiles with -ftz=true.
__device__ double widened(float x) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(x));
    return result;
}

__device__ void store(float& target, double x) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(target) : "d"(x)); }
__device__ double widened(double x) { return x; }
__device__ void store(double& target, double x) { target = x; }
__device__ Z widened(complex<Part> z) { return Z(widened(z.real()), widened(z.imag())); }

// Returns the nearest number of the operands' own precision, so that a step overflows where NumPy's does.
__device__ double rounded(double x) {
    Part part;
    store(part, x);
    return widened(part);
}

__device__ complex<Part> narrowed(Z z) {
    Part x, y;
    store(x, z.real());
    store(y, z.imag());
    return complex<Part>(x, y);
}

// These are never fused into a multiply-add.
__device__ double plus(double a, double b) { return rounded(__dadd_rn(a, b)); }
__device__ double times(double a, double b) { return rounded(__dmul_rn(a, b)); }
__device__ double over(double a, double b) { return rounded(a / b); }
__device__ bool is_infinite(Z z) { return isinf(z.real()) || isinf(z.imag()); }
__device__ double larger_part(Z z) { return fmax(fabs(z.real()), fabs(z.imag())); }
"""

_FUNCTIONS = r"""
__device__ Z product(Z a, Z b) {
    double x = plus(times(a.real(), b.real()), -times(a.imag(), b.imag()));
    double y = plus(times(a.real(), b.imag()), times(a.imag(), b.real()));
    return Z(x, y);
}

// Smith's method, which divides through by the divisor's larger part.
__device__ Z numpy_divide(Z a, Z b) {
    double x = a.real(), y = a.imag(), u = b.real(), v = b.imag();
    if (u == 0 && v == 0) return Z(x / fabs(u), y / fabs(v));
    if (fabs(u) >= fabs(v)) {
        double ratio = over(v, u);
        double scale = over(1, plus(u, times(v, ratio)));
        return Z(times(plus(x, times(y, ratio)), scale), times(plus(y, -times(x, ratio)), scale));
    }
    double ratio = over(u, v);
    double scale = over(1, plus(v, times(u, ratio)));
    return Z(times(plus(times(x, ratio), y), scale), times(plus(times(y, ratio), -x), scale));
}

__device__ Z numpy_sqrt(Z z) {
    // The size of a subnormal number would lose digits.
    if (larger_part(z) < 0x1p-1000) return sqrt(z * 0x1p200) * 0x1p-100;
    return sqrt(z);
}

__device__ Z numpy_exp(Z z) {
    if (z.real() == -INF && !isfinite(z.imag())) return Z(0, copysign(0.0, z.imag()));
    return exp(z);
}

__device__ Z numpy_expm1(Z z) {
    double x = z.real(), y = z.imag();
    double half_sine = rounded(sin(times(y, 0.5)));
    double real = plus(times(rounded(expm1(x)), rounded(cos(y))), -times(2 * half_sine, half_sine));
    return Z(real, times(rounded(exp(x)), rounded(sin(y))));
}

__device__ Z numpy_log(Z z) {
    double x = z.real(), y = z.imag(), larger = larger_part(z);
    // Near the unit circle, the logarithm of a rounded size would have no correct digit.
    if (0.5 <= larger && larger < 2 && !isnan(x + y)) return log(z);
    // The size itself could overflow, or be subnormal.
    int shift = larger > 0x1p1000 ? -2 : larger < 0x1p-1000 ? 100 : 0;
    double size = hypot(ldexp(x, shift), ldexp(y, shift));
    return Z(log(size) - shift * 0.6931471805599453, atan2(y, x));
}

__device__ Z numpy_log2(Z z) { return numpy_log(z) * 1.4426950408889634; }
__device__ Z numpy_log10(Z z) { return numpy_log(z) * 0.4342944819032518; }

// CUDA's hypot can be a bit out, and near 1 that bit is most of the logarithm. One Newton step rounds it correctly.
__device__ double exact_size(double x, double y) {
    double a = fmax(fabs(x), fabs(y)), b = fmin(fabs(x), fabs(y)), size = hypot(x, y);
    if (isnan(x + y)) return size;
    if (b < a * 0x1p-27) return a;
    if (a < 0x1p-400 || a > 0x1p400) return size;
    double size_squared = __dmul_rn(size, size), a_squared = __dmul_rn(a, a);
    double excess = fma(-b, b, size_squared - a_squared) + fma(size, size, -size_squared) - fma(a, a, -a_squared);
    return size - excess / (2 * size);
}

__device__ Z numpy_log1p(Z z) {
    double x = plus(z.real(), 1), y = z.imag();
    return Z(log(rounded(exact_size(x, y))), atan2(y, x));
}

// What is left of a part beside an infinity: its sign, and whether it is infinite.
__device__ double direction(double part, bool is_beside_infinity) {
    if (is_beside_infinity) return copysign(isinf(part) ? 1.0 : 0.0, part);
    return isnan(part) ? copysign(0.0, part) : part;
}

// C's product, which is infinite rather than NaN if a factor is infinite or a term overflows.
__device__ Z c_product(Z a, Z b) {
    Z plain = product(a, b);
    if (!isnan(plain.real()) || !isnan(plain.imag())) return plain;
    bool overflows = isinf(times(larger_part(a), larger_part(b)));
    if (!is_infinite(a) && !is_infinite(b) && !overflows) return plain;
    a = Z(direction(a.real(), is_infinite(a)), direction(a.imag(), is_infinite(a)));
    b = Z(direction(b.real(), is_infinite(b)), direction(b.imag(), is_infinite(b)));
    return product(a, b) * INF;
}

__device__ Z whole_power(Z a, int exponent) {
    if (exponent == 1) return a;
    if (exponent == 2) return product(a, a);
    if (exponent == 3) return product(a, product(a, a));
    Z result(1, 0);
    for (int bits = abs(exponent); bits; bits >>= 1) {
        if (bits & 1) result = product(result, a);
        a = product(a, a);
    }
    return exponent < 0 ? numpy_divide(Z(1, 0), result) : result;
}

__device__ Z numpy_pow(Z a, Z b) {
    double u = b.real(), v = b.imag();
    if (u == 0 && v == 0) return Z(1, 0);
    if (a.real() == 0 && a.imag() == 0) return u > 0 ? Z(0, 0) : Z(NOT_A_NUMBER, NOT_A_NUMBER);
    if (v == 0 && fabs(u) < 100 && u == trunc(u)) return whole_power(a, int(u));
    return numpy_exp(c_product(b, widened(narrowed(numpy_log(a)))));
}

__device__ Z numpy_sinh(Z z) {
    if (isfinite(z.imag())) return sinh(z);
    if (isinf(z.real())) return Z(INF, NOT_A_NUMBER);
    return Z(z.real() == 0 ? z.real() : NOT_A_NUMBER, NOT_A_NUMBER);
}

__device__ Z numpy_cosh(Z z) {
    if (z.real() == 0 && !isfinite(z.imag())) return Z(NOT_A_NUMBER, 0);
    if (isnan(z.real()) && z.imag() == 0) return z;
    return cosh(z);
}

__device__ Z numpy_tanh(Z z) {
    if (z.real() == 0 && !isfinite(z.imag())) return Z(z.real(), NOT_A_NUMBER);
    return tanh(z);
}

__device__ Z numpy_asinh(Z z) {
    if (isnan(z.real()) && isinf(z.imag())) return Z(copysign(INF, z.real()), NOT_A_NUMBER);
    return asinh(z);
}

__device__ Z numpy_acosh(Z z) {
    if (z.real() == 0 && isnan(z.imag())) return Z(NOT_A_NUMBER, 1.5707963267948966);
    return acosh(z);
}

__device__ Z numpy_atanh(Z z) { return atanh(z); }

// Exchanging the parts turns an odd hyperbolic function into its circular one.
__device__ Z swapped(Z z) { return Z(z.imag(), z.real()); }
__device__ Z numpy_sin(Z z) { return swapped(numpy_sinh(swapped(z))); }
__device__ Z numpy_tan(Z z) { return swapped(numpy_tanh(swapped(z))); }
__device__ Z numpy_asin(Z z) { return swapped(numpy_asinh(swapped(z))); }
__device__ Z numpy_atan(Z z) { return swapped(numpy_atanh(swapped(z))); }
__device__ Z numpy_cos(Z z) { return numpy_cosh(Z(-z.imag(), z.real())); }
__device__ Z numpy_acos(Z z) { return acos(z); }
"""

_PARTS = {"complex64": "float", "complex128": "double"}


def apply(place: Place, *operands: Array, function: str) -> None:
    """The routine "map". The operands have the result's dtype."""
    (out,) = place.out
    _kernel(place.xp, known(function, holomorphic_names()), len(operands), out.dtype.name)(*operands, out)


@functools.cache
def _kernel(cupy: ModuleType, function: str, arity: int, dtype: str) -> Callable[..., object]:
    names = "ab"[:arity]
    arguments = ", ".join(f"widened({name})" for name in names)
    kernel: Callable[..., object] = cupy.ElementwiseKernel(
        ", ".join(f"{dtype} {name}" for name in names),
        f"{dtype} out",
        f"out = narrowed(numpy_{function}({arguments}))",
        f"nkern_{function}",
        preamble=f"typedef {_PARTS[dtype]} Part;\n{_NUMBERS}{_FUNCTIONS}",
    )
    return kernel
