"""The roundings that Python and Pillow make in double precision, found in int64. TensorRT reads DOUBLE as float32.

Exact fractions would differ from them only on a half or on a pixel's edge, but there by a whole pixel. Operands are
sides in pixels, so at most 2**14. A double's residue is its last 49 bits, counted in units of 2**-66, with a sign: near
a whole number or a power of two, that is how far it lies above.
"""

import numpy as np

from edge_uq.export.standalone.values import Value, op

_POWERS = 2 ** np.arange(30)
_MODULUS = 2**49


def rounded_quotient(above: Value, below: Value | int) -> Value:
    """Return `round(above / below)`, with halves going to the even side."""
    whole = above // below
    return whole + ((above - whole * below) * 2 + whole % 2 > below).as_int()


def rounded_product(sides: Value, above: Value, below: Value) -> Value:
    """Return `round(sides * (above / below))`, if that is over 1. The ratio's error decides where a half goes."""
    product, spacing = sides * above, _spacing(above, below)
    # `below` times the ratio's error, in units of its spacing.
    rest = (above * 2**33 % below) * (2**33 // spacing) % below
    error = rounded_quotient(rest, below) * below - rest
    # The multiplication loses an error that is within half the product's own spacing.
    carried, lost = sides * error * spacing * 2, _spacing(product, below) * below
    lean = (carried > lost).as_int() - (carried + lost < 0).as_int()
    return rounded_quotient(product * 4 + lean, below * 4)


def walk_residues(start: Value, length: Value, steps: Value, count: int) -> Value:
    """Return the first `count` residues, and a spare, of `start + step / 2 + step + …` for `step = length / steps`.

    Between two powers of two, every sum from the fourth on is rounded alike. So each such stretch is worked out whole.
    """
    # Long division in two parts, since the whole dividend needs 80 bits.
    spacing, shifted = _spacing(length, steps), length * 2**33
    low = rounded_quotient(shifted % steps * (2**33 // spacing), steps)
    with_next_bit = (shifted // steps % 2**17) * 2**33 + low * spacing
    step, unrounded = with_next_bit % _MODULUS, with_next_bit // 2

    def rounded(residue: Value, unit: Value) -> Value:
        return rounded_quotient(residue % _MODULUS, unit) * unit

    # Each sum is `above / below`, but for its error.
    number, below = np.arange(count + 1), steps * 2
    above = length * (number * 2 + 1) + start * below
    spacings = _spacing(above, below)
    on_a_power = (above * 2**14).equals(spacings * below)
    unit, residues, first = spacings[0], spacings * 0, start.constant(0)
    for _ in range((2 * count).bit_length() + 1):
        # Just under a power of two, doubles lie twice as close.
        closer = (unrounded % _MODULUS >= _MODULUS // 2) & on_a_power[first]
        one = rounded(unrounded, op("Where", closer, (unit + 1) // 2, unit))
        two = rounded(one + step, unit)
        place = number - first
        later = rounded(two + step, unit) + (place - 2) * rounded(step, unit)
        stretch = op("Where", place.equals(0), one, op("Where", place.equals(1), two, later))
        residues = op("Where", place < 0, residues, stretch)
        first = op("ReduceSum", (spacings <= unit).as_int(), keepdims=0).at_most(count)
        unrounded, unit = residues[first - 1] + step, spacings[first]
    return (residues + _MODULUS // 2) % _MODULUS - _MODULUS // 2


def _spacing(above: Value, below: Value) -> Value:
    """Return the distance between the doubles around `above / below`, in units of 2**-66."""
    scaled = op("Unsqueeze", above * 2**14 // below, [-1])
    return op("ReduceMax", op("Where", scaled >= _POWERS, _POWERS, 1).as_float(), [-1], keepdims=0).as_int()
