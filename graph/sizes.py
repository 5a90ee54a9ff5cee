"""Symbolic sizes: extents that are known only at run time, so that one program can serve many shapes.

A `Size` can be used wherever an int can. It is a polynomial in atoms, which are symbols, or quotients, maxima and
scalar operations of other sizes. Each atom has a hint: its value for the shapes that the graph is being built for.
A comparison that the known bounds cannot decide returns the answer for the hints, and records a guard. The program
then serves exactly the shapes that pass its guards. Anything that needs a concrete int, such as `range` or numpy,
specializes the size to its hint with a guard.

Code that is unaware of symbolic sizes therefore stays correct, and only makes a program less general.
`is_known_equal`, `symbolic_min` and `symbolic_max` record no guard. A result must not depend on whether a size is in
a set or dict, because a lookup with a different hash makes no comparison.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .polynomials import (
    Terms,
    add_polynomials,
    divide_polynomials,
    make_constant_polynomial,
    multiply_polynomials,
    normalize_polynomial,
)
from .scalar_operations import SCALAR_OPERATIONS, evaluate_operation

Bounds = tuple[float, float]
"""An inclusive lower and upper bound."""
_UNBOUNDED = (-math.inf, math.inf)


class Atom(NamedTuple):
    """A variable of the size polynomials."""

    operation: str
    """One of "symbol", "quotient" (floor division by a positive size), "maximum" or the `SCALAR_OPERATIONS`."""
    left: Terms
    right: Terms
    key_index: int = 0
    """For a symbol, its index in the shape key, which describes the inputs of a run."""


class Symbols:
    """The atoms of one graph's sizes, and the guards on them."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.hints: list[int] = []
        self.estimates: list[int] = []
        """The value of each atom for cost estimates. Estimates, and therefore methods, do not depend on the hints."""
        self.guards: dict[Terms, Bounds] = {}
        """The required bounds of primitive polynomials, in the order in which they were first needed."""
        self.is_built = False
        """Once set, `==` on sizes is true only if provable and records no guard. False then loses an optimization."""
        self._identities: dict[Terms, Bounds] = {}
        self._atom_indices: dict[Atom, int] = {}
        self._atom_bounds: dict[int, Bounds] = {}
        self._polynomial_bounds: dict[Terms, Bounds] = {}

    def __str__(self) -> str:
        return f"{self.atoms} {self.guards} {self.estimates}"

    def create_symbol(self, key_index: int, hint: int, estimate: int, bounds: Bounds) -> int:
        """Return the symbol for entry `key_index` of the shape key, guarded to lie within `bounds`."""
        terms = self._register_atom(Atom("symbol", (), (), key_index), hint, estimate)
        self._narrow_bounds(self.guards, terms, bounds)
        return Size(self, terms)

    def make_size(self, terms: Terms) -> int:
        """Return the polynomial `terms` as a `Size`, or as a plain int if it is constant."""
        if terms and terms[-1][0]:
            return Size(self, terms)
        return sum(coefficient for _, coefficient in terms)

    def make_atom(self, operation: str, left: Terms, right: Terms) -> int:
        """Return the size `operation(left, right)`, and record the bounds that its definition implies."""

        def compute_value(atom_values: Sequence[int]) -> int:
            first = evaluate_polynomial(left, atom_values)
            second = evaluate_polynomial(right, atom_values)
            if operation in SCALAR_OPERATIONS:
                return evaluate_operation(operation, first, second)
            return max(first, second) if operation == "maximum" else first // max(second, 1)

        atom = Atom(operation, left, right)
        terms = self._register_atom(atom, compute_value(self.hints), compute_value(self.estimates))
        if operation == "maximum":
            for operand in (left, right):
                self._narrow_bounds(self._identities, add_polynomials(terms, operand, -1), (0, math.inf))
        elif operation == "quotient":
            remainder = add_polynomials(left, multiply_polynomials(terms, right), -1)
            self._narrow_bounds(self._identities, remainder, (0, self.compute_bounds(right)[1] - 1))
        return Size(self, terms)

    def compute_bounds(self, terms: Terms) -> Bounds:
        """Return bounds on the polynomial `terms` that hold for all shapes that pass the current guards."""
        if terms in self._polynomial_bounds:
            return self._polynomial_bounds[terms]
        primitive, factor, offset = normalize_polynomial(terms)
        low = high = 0.0
        for atoms, coefficient in primitive:
            term_bounds: Bounds = (coefficient, coefficient)
            for atom in atoms:
                term_bounds = _multiply_bounds(term_bounds, self._compute_atom_bounds(atom))
            low += term_bounds[0]
            high += term_bounds[1]
        low, high = _multiply_bounds(self._apply_recorded_bounds(primitive, (low, high)), (factor, factor))
        return self._polynomial_bounds.setdefault(terms, (low + offset, high + offset))

    def get_guarded_sign(self, terms: Terms) -> int:
        """Return the sign of `terms` for the hints, and guard that it stays the same."""
        value = evaluate_polynomial(terms, self.hints)
        sign = (value > 0) - (value < 0)
        self.add_guard(terms, {1: (1, math.inf), 0: (0, 0), -1: (-math.inf, -1)}[sign])
        return sign

    def add_guard(self, terms: Terms, required: Bounds) -> None:
        """Guard that `terms` lies within the `required` bounds, unless that is already known."""
        low, high = self.compute_bounds(terms)
        if low < required[0] or high > required[1]:
            self._narrow_bounds(self.guards, terms, required)
            self._atom_bounds.clear()
            self._polynomial_bounds.clear()

    def make_simplifier(self) -> Callable[[Size], int]:
        """Return a function that replaces each atom of a size by a constant or earlier symbol known to equal it."""
        atom_values: list[int] = []
        free_symbols: list[int] = []
        equal_atoms = self._find_equal_atoms()
        for index, (operation, left, right, _) in enumerate(list(self.atoms)):
            value: int = Size(self, (((index,), 1),))
            if operation != "symbol":
                first = evaluate_polynomial(left, atom_values)
                second = evaluate_polynomial(right, atom_values)
                if (_get_terms(first), _get_terms(second)) != (left, right):
                    value = apply_operation(operation, first, second)
            elif (first_index := min(equal_atoms[index])) < index:
                atom_values.append(atom_values[first_index])
                continue
            candidates = (get_size_hint(value), *free_symbols)
            aliases = [value, *(Size(self, (((other,), 1),)) for other in equal_atoms[index] - {index})]
            value = next(
                (other for other in candidates if any(is_known_equal(alias, other) for alias in aliases)), value
            )
            atom_values.append(value)
            if operation == "symbol" and isinstance(value, Size):
                free_symbols.append(value)

        def simplify(size: Size) -> int:
            hint = get_size_hint(size)
            return hint if is_known_equal(size, hint) else evaluate_polynomial(size.terms, atom_values)

        return simplify

    def _find_equal_atoms(self) -> list[set[int]]:
        """Return for each atom the indices of those that a chain of guards equates with it, including its own."""
        classes = [{index} for index in range(len(self.atoms))]
        for terms, bounds in self.guards.items():
            match terms:
                case (((first,), -1), ((second,), 1)) if bounds == (0, 0):
                    merged = classes[first] | classes[second]
                    for index in merged:
                        classes[index] = merged
        return classes

    def _register_atom(self, atom: Atom, hint: int, estimate: int) -> Terms:
        """Return the polynomial that consists of `atom`, which is added if it is new."""
        if atom not in self._atom_indices:
            self._atom_indices[atom] = len(self.atoms)
            self.atoms.append(atom)
            self.hints.append(hint)
            self.estimates.append(estimate)
        return (((self._atom_indices[atom],), 1),)

    def _narrow_bounds(self, table: dict[Terms, Bounds], terms: Terms, bounds: Bounds) -> None:
        """Record in `table`, under the primitive part of `terms`, that `terms` lies within `bounds`."""
        primitive, factor, offset = normalize_polynomial(terms)
        low, high = sorted((limit - offset) / factor for limit in bounds)
        if math.isfinite(low):
            low = math.ceil(low)
        if math.isfinite(high):
            high = math.floor(high)
        old_low, old_high = table.setdefault(primitive, _UNBOUNDED)
        if low > old_low or high < old_high:
            table[primitive] = (max(low, old_low), min(high, old_high))
            self._polynomial_bounds.clear()

    def _apply_recorded_bounds(self, primitive: Terms, bounds: Bounds) -> Bounds:
        """Intersect `bounds` with any guard and identity that are recorded for the polynomial `primitive`."""
        guarded = self.guards.get(primitive, bounds)
        implied = self._identities.get(primitive, bounds)
        return max(bounds[0], guarded[0], implied[0]), min(bounds[1], guarded[1], implied[1])

    def _compute_atom_bounds(self, index: int) -> Bounds:
        if index not in self._atom_bounds:
            operation, left, right, _ = self.atoms[index]
            bounds = _UNBOUNDED
            if operation == "maximum":
                first, second = self.compute_bounds(left), self.compute_bounds(right)
                bounds = (max(first[0], second[0]), max(first[1], second[1]))
            elif operation == "quotient":
                divisors = [max(limit, 1) for limit in self.compute_bounds(right)]
                quotients = [
                    dividend if math.isinf(dividend) else dividend // divisor
                    for dividend in self.compute_bounds(left)
                    for divisor in divisors
                ]
                bounds = (min(quotients), max(quotients))
            self._atom_bounds[index] = self._apply_recorded_bounds((((index,), 1),), bounds)
        return self._atom_bounds[index]


if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # Python and numpy read the value of an int subclass directly, which would bypass the guards.


class Size(_Integer):
    """A symbolic integer: the polynomial `terms` in the atoms of `symbols`. Type checkers treat it as an int."""

    __array_ufunc__ = None

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols = symbols
        self.terms = terms

    def __repr__(self) -> str:
        """Return the hint, because error messages describe the current shapes."""
        return str(get_size_hint(self))

    def __index__(self) -> int:
        hint = get_size_hint(self)
        self.symbols.add_guard(self.terms, (hint, hint))
        return hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        terms = _get_terms(other)
        if terms is None:
            return isinstance(other, float) and int(self) == other
        difference = add_polynomials(self.terms, terms, -1)
        if self.symbols.is_built:
            return self.symbols.compute_bounds(difference) == (0, 0)
        return self.symbols.get_guarded_sign(difference) == 0

    def __bool__(self) -> bool:
        return self != 0

    def __ge__(self, other: float) -> bool:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        difference = self - other
        if not isinstance(difference, Size):
            return difference >= 0
        is_true = get_size_hint(difference) >= 0
        self.symbols.add_guard(difference.terms, (0, math.inf) if is_true else (-math.inf, -1))
        return is_true

    def __le__(self, other: float) -> bool:
        return -self >= -other

    def __lt__(self, other: float) -> bool:
        return not self >= other

    def __gt__(self, other: float) -> bool:
        return not self <= other

    def __add__(self, other: int) -> int:
        terms = _get_terms(other)
        return int(self) + other if terms is None else self.symbols.make_size(add_polynomials(self.terms, terms))

    def __mul__(self, other: int) -> int:
        terms = _get_terms(other)
        return int(self) * other if terms is None else self.symbols.make_size(multiply_polynomials(self.terms, terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _divide_sizes(self.symbols, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _divide_sizes(self.symbols, other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __truediv__(self, other: int) -> float:
        return int(self) / other

    def __rtruediv__(self, other: int) -> float:
        return other / int(self)


def is_symbolic(*numbers: object) -> bool:
    """Return whether any of `numbers` is a `Size`."""
    return any(isinstance(number, Size) for number in numbers)


def is_known_equal(first: Any, second: Any) -> bool:
    """Return whether `first` and `second`, two numbers or two tuples, are provably equal. No guard is recorded."""
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_known_equal, first, second))
    return get_size_bounds(first - second) == (0, 0)


def symbolic_max(first: int, second: int) -> int:
    """Return the maximum of `first` and `second`. No guard is recorded."""
    difference = first - second
    low, high = get_size_bounds(difference)
    if low >= 0:
        return first
    if high <= 0:
        return second
    assert isinstance(difference, Size)
    return difference.symbols.make_atom("maximum", *sorted(_get_terms(operand) or () for operand in (first, second)))


def symbolic_min(first: int, second: int) -> int:
    """Return the minimum of `first` and `second`. No guard is recorded."""
    return -symbolic_max(-first, -second)


def symbolic_less(first: int, second: int) -> int:
    """Return a size that is 1 if `first < second`, and otherwise 0. No guard is recorded."""
    return symbolic_min(symbolic_max(second - first, 0), 1)


def apply_operation(operation: str, first: int, second: int = 0) -> int:
    """Apply the `operation` of an `Atom` to `first` and `second`. The result is a plain int if both operands are."""
    if operation == "maximum":
        return symbolic_max(first, second)
    if operation == "quotient":
        return first // second
    for operand in (first, second):
        if isinstance(operand, Size):
            return operand.symbols.make_atom(operation, _get_terms(first) or (), _get_terms(second) or ())
    return evaluate_operation(operation, first, second)


def get_size_bounds(size: int) -> Bounds:
    """Return the bounds on `size` that follow from the current guards."""
    return size.symbols.compute_bounds(size.terms) if isinstance(size, Size) else (size, size)


def get_size_hint(size: int) -> int:
    """Return the value of `size` for the shapes that the graph was built for. No guard is recorded."""
    return evaluate_polynomial(size.terms, size.symbols.hints) if isinstance(size, Size) else size


def get_size_estimate(size: int) -> int:
    """Return the value of `size` to use in cost estimates. It does not depend on the hints."""
    return max(evaluate_polynomial(size.terms, size.symbols.estimates), 1) if isinstance(size, Size) else size


def get_known_divisor(size: int) -> int:
    """Return a constant that divides every value of `size`."""
    return math.gcd(*(coefficient for _, coefficient in size.terms)) if isinstance(size, Size) else size


def try_divide(dividend: int, divisor: int) -> int | None:
    """Return `dividend / divisor` if that is an integer for all shapes, and otherwise None. No guard is recorded."""
    if not is_symbolic(dividend, divisor):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    quotient, remainder = divide_polynomials(_get_terms(dividend) or (), _get_terms(divisor) or ())
    symbols = next(size.symbols for size in (dividend, divisor) if isinstance(size, Size))
    return None if remainder else symbols.make_size(quotient)


def get_divisibility_key(size: int) -> tuple[int, int]:
    """Return a sort key by which a positive `size` precedes its multiples: its degree and leading coefficient."""
    if not isinstance(size, Size):
        return 0, size
    atoms, coefficient = size.terms[-1]
    return len(atoms), coefficient


def format_shape(shape: Iterable[int]) -> str:
    """Return `shape` as text, with "?" for each symbolic extent."""
    return f"[{', '.join('?' if isinstance(extent, Size) else str(extent) for extent in shape)}]"


def evaluate_polynomial(terms: Terms, atom_values: Sequence[int]) -> int:
    return sum(math.prod((atom_values[atom] for atom in atoms), start=coefficient) for atoms, coefficient in terms)


def _get_terms(number: Any) -> Terms | None:
    """Return `number` as a polynomial, or None if it is not an integer."""
    if isinstance(number, Size):
        return number.terms
    return make_constant_polynomial(int(number)) if hasattr(number, "bit_count") else None


def _divide_sizes(symbols: Symbols, dividend: int, divisor: int) -> int:
    """Return `dividend // divisor`. A quotient atom is created only for a remainder whose bounds do not decide it."""
    if divisor < 0:
        return -dividend // -divisor
    if divisor < 1:
        raise ZeroDivisionError(f"size {dividend} is divided by zero")
    divisor_terms = _get_terms(divisor) or ()
    quotient_terms, remainder_terms = divide_polynomials(_get_terms(dividend) or (), divisor_terms)
    quotient = symbols.make_size(quotient_terms)
    min_remainder, max_remainder = symbols.compute_bounds(remainder_terms)
    min_divisor, max_divisor = symbols.compute_bounds(divisor_terms)
    if min_remainder >= 0 and max_remainder < min_divisor:
        return quotient
    if min_divisor == max_divisor and min_remainder // min_divisor == max_remainder // min_divisor:
        return quotient + int(min_remainder // min_divisor)
    common_factor = math.gcd(*(coefficient for _, coefficient in (*remainder_terms, *divisor_terms)))
    operands = (
        tuple((atoms, coefficient // common_factor) for atoms, coefficient in terms)
        for terms in (remainder_terms, divisor_terms)
    )
    return quotient + symbols.make_atom("quotient", *operands)


def _multiply_bounds(first: Bounds, second: Bounds) -> Bounds:
    """Return the bounds of a product. Zero times infinity counts as zero."""
    products = [left * right if left and right else 0 for left in first for right in second]
    return min(products), max(products)
