"""Multivariate polynomials with integer coefficients, in a normal form in which equal polynomials are equal tuples."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

Term = tuple[tuple[int, ...], int]
"""The sorted indices of the variables that are multiplied, and a nonzero coefficient."""
Terms = tuple[Term, ...]
"""A polynomial. Its terms are sorted by degree, so a constant term is first and the leading term is last."""
_memoize = lru_cache(maxsize=4096)
"""The layers of a model repeat a few sizes many times."""


def make_constant_polynomial(value: int) -> Terms:
    return (((), value),) if value else ()


@_memoize
def add_polynomials(first: Terms, second: Terms, factor: int = 1) -> Terms:
    """Return `first + factor * second`."""
    return _collect_terms((*first, *((variables, factor * coefficient) for variables, coefficient in second)))


@_memoize
def multiply_polynomials(first: Terms, second: Terms) -> Terms:
    return _collect_terms(
        (tuple(sorted(first_variables + second_variables)), first_coefficient * second_coefficient)
        for first_variables, first_coefficient in first
        for second_variables, second_coefficient in second
    )


@_memoize
def divide_polynomials(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """Return (quotient, remainder), for which `dividend = quotient * divisor + remainder`.

    The remainder is empty if `divisor` is a factor of `dividend`.
    """
    leading_variables, leading_coefficient = divisor[-1]
    quotient: list[Term] = []
    remainder: list[Term] = []
    while dividend:
        variables, coefficient = dividend[-1]
        exponents = Counter(variables)
        exponents.subtract(leading_variables)
        if min(exponents.values(), default=0) >= 0 and coefficient % leading_coefficient == 0:
            term = (tuple(exponents.elements()), coefficient // leading_coefficient)
            quotient.append(term)
            dividend = add_polynomials(dividend, multiply_polynomials((term,), divisor), -1)
        else:
            remainder.append(dividend[-1])
            dividend = dividend[:-1]
    return _collect_terms(quotient), _collect_terms(remainder)


@_memoize
def normalize_polynomial(terms: Terms) -> tuple[Terms, int, int]:
    """Return (primitive, factor, offset), for which `terms = factor * primitive + offset`.

    Polynomials that differ only by a factor and an offset have the same primitive part.
    """
    offset = terms[0][1] if terms and not terms[0][0] else 0
    variable_terms = terms[1:] if offset else terms
    if not variable_terms:
        return (), 1, offset
    factor = math.gcd(*(coefficient for _, coefficient in variable_terms))
    if variable_terms[-1][1] < 0:
        factor = -factor
    return tuple((variables, coefficient // factor) for variables, coefficient in variable_terms), factor, offset


def _collect_terms(terms: Iterable[Term]) -> Terms:
    """Return the sum of `terms` in normal form."""
    sums: dict[tuple[int, ...], int] = {}
    for variables, coefficient in terms:
        sums[variables] = sums.get(variables, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda term: (len(term[0]), term[0][::-1])))
