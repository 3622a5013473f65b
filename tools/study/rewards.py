"""A prompt gives a first number and a stride. A response goes on counting, modulo 16, until it ends itself."""

from typing import Any

MODULUS, MOST_TERMS, ENOUGH_TERMS = 16, 15, 6


def right_terms(response: str, start: int, stride: int) -> int:
    """Up to the first mistake."""
    terms = response.split()
    wrong = (index for index, term in enumerate(terms) if term != str((start + (index + 1) * stride) % MODULUS))
    return next(wrong, len(terms))


def partial(solution_str: str, ground_truth: list[int], **_: Any) -> float:
    """Each further term pays, and brings the length limit nearer."""
    return min(right_terms(solution_str, *ground_truth), MOST_TERMS) / MOST_TERMS


def exact(solution_str: str, ground_truth: list[int], **_: Any) -> float:
    return float(right_terms(solution_str, *ground_truth) == len(solution_str.split()) >= ENOUGH_TERMS)
