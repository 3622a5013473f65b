"""Which answers count as the same under `task.math_rule=equivalent`."""

import pytest
from support.math_verdicts import verdict


def pairs(table):
    return [tuple(side.strip() for side in line.split(" | ")) for line in table.strip().splitlines()]


EQUAL = r"""
    -3h + 8 | 8 - 3h
    2ba | 2ab
    pqr | rqp
    bca | abc
    nRT | TnR
    ad - bc | da - cb
    \frac13 mg | \frac{gm}{3}
    3^T | 3 \cdot 3^{T-1}
    \ln 3 \cdot y | y \ln 3
    \sqrt{uv} | \sqrt{u}\sqrt{v}
    {6 \choose 2} | 15
    \lg 1000 | 3
    \operatorname{arctan} 1 | \frac{\pi}{4}
    2\varepsilon | \epsilon + \epsilon
    \Large \color{blue}{7} | 7
    \\frac{3}{4} | 0.75
    4 x 10^3 | 4000
    \frac16 \text{ (about 0.17)} | \frac16
    \frac14 \text{ (or 0.25)} | \frac14
    Rs. 40 | 40
    3 \text{ T} | 3
    8\,\Omega | 8
    8\,\mu\text{m} | 8
    8 \frac{\text{km}}{\text{h}} | 8
    40 \text{ (D)} | D
    \text{(D) I only} | D
    g(x) = 3x - 1 | y = -1 + 3x
    x_1 = 4, x_2 = 5 | x = 5, x = 4
    (p, q) = (3, 8) | p = 3, q = 8
    x = \{\pm 2, 7\} | 7, 2, -2
    t > 2 \text{ and } t \ne 5 | t \ne 5, t > 2
    \{x \mid x \le 4\} | (-\infty, 4]
    \mathbb{R} \setminus \{3\} | x \ne 3
    \begin{cases} x = 3 \\ y = 8 \end{cases} | x = 3, y = 8
    \left\{\begin{array}{l} x = 3 \\ y = 8 \end{array}\right. | (3, 8)
    \frac13 \begin{pmatrix} 1 \\[4pt] -6 \end{pmatrix} | \begin{pmatrix} 1/3 \\ -2 \end{pmatrix}
    d(n - 1) | nd - d
    f(x) = 2x \text{ for all } x \in \mathbb{R} | f(x) = 2x
    3或4 | 4, 3
    n^2 + n | n(n+1)
    \frac{1}{\sqrt2} | \frac{\sqrt{2}}{2}
    \sqrt{3+2\sqrt2} | 1+\sqrt2
    \sin^2 x + \cos^2 x | 1
    \sin \pi | 0
    \sin 30^\circ | 0.5
    \sin^{-1} 1 | \frac{\pi}{2}
    \log_2 8 | 3
    \ln(x^2) | 2\ln|x|
    e^{i\pi} | -1
    (1+i)^2 | 2i
    \frac{1}{1+i} | \frac12 - \frac{i}{2}
    2\mathrm{e} | e + e
    \sqrt[3]{-27} | -3
    2(3) | 6
    2\binom{4}{2} | 12
    5! | 120
    \lfloor 7/2 \rfloor | 3
    \gamma + 1 | 1 + \gamma
    \frac{2b}{2} | b
    \max(2, 7) | 7
    x_1 + x_2 | x_{2} + x_{1}
    2f(x) | f(x) + f(x)
    2\theta | \theta + \theta
    2^{3000} | 4^{1500}
    2^10 | 1024
    3\cdot 2^{n-1} | \frac32 \cdot 2^n
    \frac{\frac12}{\frac14} | 2
    -2\frac{1}{4} | -2.25
    5 3/4 | 5.75
    2½ | 2.5
    0.1\overline{6} | \frac16
    0.142857 | \frac17
    1.732051 | \sqrt3
    0.6666666666666666 | \frac23
    0.50 | .5
    4.8 \times 10^{-30} | 4.8e-30
    70000 | 7E4
    98\,765 | 98765
    1{,}234{,}567.5 | 1234567.5
    \frac{1,000}{8} | 125
    3√2 | \sqrt{18}
    x² | x \cdot x
    45 \text{ km} | 45
    45km | 45 \text{ kilometers}
    9 \mathrm{~m} / \mathrm{s}^2 | 9
    12\,\text{cm}^2 | 12 square centimeters
    60 miles per hour | 60
    18 dollars | \$18.00
    7 (goats) | 7
    7 (cm^2) | 7
    7 \text{ more goats} | 7
    7\text{ 个} | 7
    4\pi \text{ square units} | 4\pi
    25^\circ\text{C} | 25
    21st | 21
    3^{\text{rd}} | 3
    2.5 million | 2500000
    37.5\% | 37.5
    37.5\% | \frac38
    40 percent | 0.4
    9:15 \text{ a.m.} | 9:15 AM
    7 pm | 7:00 p.m.
    6:8 | \frac34
    1101_2 | 1101_{2}
    1101 | 1101_2
    \textbf{(D)}\ 40 | D
    \textbf{(D) } 40 | 40
    \text{(C)} | c
    FALSE | \text{false}
    \text{No real roots} | no real roots
    -3 \le y < 5 | [-3, 5)
    x < 6 \text{ and } x \ge 4 | [4, 6)
    x > 4 | (4, \infty)
    x < 0 \text{ or } x \geq 2 | (-\infty, 0) \cup [2, \infty)
    x \in (1, 3] | 3 \ge x > 1
    x \neq 2 | (-\infty, 2) \cup (2, \infty)
    2x > 6 | x > 3
    y = 2x + 3 | 4x - 2y + 6 = 0
    k = 9 | 9
    1 \pm \sqrt2 | 1 - \sqrt2, 1 + \sqrt2
    x = \pm 3 | \{3, -3\}
    x = 1 \text{ or } x = 6 | 6, 1
    x = 1, y = 6 | (1, 6)
    (1,200) | (1, 200.0)
    \frac{2}{3} \approx 0.67 | \frac46
    \begin{bmatrix} 0.5 & 1 \\ 0 & 2 \end{bmatrix} | \begin{pmatrix} \frac12 & 1 \\ 0 & 2 \end{pmatrix}
"""
DIFFERENT = r"""
    8 - 3h | 5
    5m | 5
    3x - 8y = 0 | 0
    x^2 + y^2 = 9 | 9
    \frac13 mg | \frac13
    2\Omega | 2
    8\,\mu\text{m} | 8 \text{ m}
    \frac{dy}{dx} | \frac{y}{x}
    \text{tea} | \text{eat}
    no | on
    AB | ab
    f(x) = 2x | g(x) = 2x
    x_1 = 4 | x_2 = 4
    (p, q) = (3, 8) | p = 8, q = 3
    5 s | 5
    3c | 3d
    3bc | 3
    2mg | 2
    4 xyz | 4
    4 abcd | 4
    a + 2cm | a + 2
    2\text{i} | 2
    R - r | 0
    |x| | x
    \sqrt{x^2} | x
    \max(x, 50) | 50
    0.00000003 | 0.00000002
    10^{-40} | 0
    e^{-900} | e^{-901}
    \frac{1}{5^{60}} | \frac{1}{5^{61}}
    2^{3000} + 1 | 2^{3000}
    12345678901234567891.0 | 12345678901234567890
    \pi + 10^{-60} | \pi
    1.0000001 | 1
    0.1234567 | 0.1234568
    0.007813 | \frac{1}{128}
    0.333 | \frac13
    0.333334 | \frac13
    0.000003 | \frac{1}{300000}
    \frac{355}{113} | \pi
    2(3) | 5
    5 6 | 11
    5 6 | 30
    5 6 | 56
    121_3 | 121_4
    121_3 + 1 | 122
    5 \text{ cm} | 5 \text{ m}
    5 \text{ cm}^2 | 5 \text{ cm}^3
    3 \text{ million} | 3
    3 \text{ squared} | 3
    3 \text{ or more} | 3
    9:15 \text{ a.m.} | 9:15 \text{ p.m.}
    4:30 | 2:15
    1:2:3 | 1:3:2
    0.4\% | 40\%
    40 | 0.4
    PRQ | PQR
    \text{listen} | \text{silent}
    \text{(D) } 40 | C
    \text{(D) } 40 | \text{(D) } 41
    \text{(A) } 3, \text{(B) } 4 | A
    \text{(A) or (B)} | B
    -3 < y < 5 | [-3, 5)
    -3 < y < 5 | -3, 5
    x > 3 | x < 3
    x > 3 | 3
    x > 3 \text{ and } x < 1 | x > 3 \text{ or } x < 1
    \gamma + 1 | 1
    x = 3 | y = 3
    (2, 1) | (1, 2)
    x = 1, y = 6 | 6, 1
    1, 2, 3 | 1, 2
    \pm 3 | 3
    \frac10 | \frac20
"""


@pytest.mark.parametrize(("one", "other"), pairs(EQUAL))
def test_equal_answers_match_either_way(one, other):
    assert (verdict(rf"\boxed{{{one}}}", other), verdict(rf"\boxed{{{other}}}", one)) == (1, 1)


@pytest.mark.parametrize(("one", "other"), pairs(DIFFERENT))
def test_different_answers_match_neither_way(one, other):
    assert (verdict(rf"\boxed{{{one}}}", other), verdict(rf"\boxed{{{other}}}", one)) == (0, 0)


@pytest.mark.parametrize(
    "answer", ["9^{9^{9^9}}", "(10^{9})!", r"\binom{10^{12}}{10^{11}}", "(" * 400 + "2" + ")" * 400]
)
def test_an_answer_that_is_too_large_to_compute_is_wrong(answer):
    assert verdict(rf"\boxed{{{answer}}}", 3) == 0
