"""Which part of a response is its final answer."""

import pytest
from support.math_verdicts import MATH, verdict

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem, Turn
from megatron_easyppo.tasks.catalog import Tasks


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("I tried 8.\n<answer>\n31\n</answer> That took 2 tries.", "31", "2"),
        (r"\boxed{8} <answer>5\sqrt{3}</answer>", r"\sqrt{75}", "8"),
        (r"<answer>It is $\boxed{6}$, not 7.</answer>", "6", "7"),
        ("<answer>With 3 bags she has 24 pears.</answer>", "24", "3"),
        ("<answer>6</answer> goes in <answer></answer> tags.", "6", "7"),
        ("<answer>6</answer><answer>7</answer>", "7, 6", "7"),
        (r"<think>\boxed{8}</think>So it is 9.", "9", "8"),
        (r"\boxed{8}</think>So it is 9.", "9", "8"),
        (r"\boxed{9}, in \boxed{ } or \boxed{\text{your answer}}.", "9", "8"),
        (r"\boxed{9}. Let me check: \boxed{8", "9", "8"),
        (r"$\boxed{8}$ or $\boxed{9}$", "9, 8", "9"),
        (r"It could be \boxed{8}. Or perhaps it is \boxed{9}.", "9, 8", "9"),
        ("\\[\\boxed{7}\\]\n\\[\\boxed{8}\\]\n\\[\\boxed{9}\\]", "7, 8, 9", "9"),
        (r"The smaller root is \boxed{8} and the larger one is \boxed{9}.", "8, 9", "9"),
        (r"The answer is \boxed{8}. The answer is \boxed{9}.", "8, 9", "9"),
        (r"The side is \boxed{3}. The answer is \boxed{9}.", "9", "3, 9"),
        ("<answer>abc + 1</answer>", "1 + abc", "1"),
        (r"\boxed{\frac12}, or \boxed{0.5}", "0.5", "2"),
        (r"I had \boxed{8}. Wait, it is \boxed{9}.", "9", "8, 9"),
        (r"The side is \boxed{3}, so the area is \boxed{9}.", "9", "3, 9"),
        ("The answer is 8 or maybe 9.", "8, 9", "8"),
        ("So she has 8 pears or 9 pears.", "8, 9", "9"),
        ("The answer is $8$ and $-9$, as 72 shows.", "8, -9", "8"),
        ("The answer is 6t.", "6t", "6"),
        ("So the height is 9 - 4h", "-4h + 9", "5"),
        ("The answer is 30 m.", "30", r"30 \text{ cm}"),
        ("The answer is 3 million dollars.", "3000000", "3"),
        ("They arrive at 5:10 p.m.", "5:10 pm", "5:10 am"),
        ("The answer is C, since 4 is even.", "C", "4"),
        ("The answer is (C) 14.", "C", "B"),
        ("Answer: Yes, since 4 is even.", "yes", "4"),
        ("The answer is:\n\\[\n\\frac{3}{4}\n\\]\nThat took 2 tries.", "0.75", "2"),
        ("The answer is **42**.", "42", "4"),
        ("It costs $5 today and $6 tomorrow.", "6", "5"),
        ("So 12 is the value of $x$.", "12", "x"),
        ("She has 14!", "14", "1"),
        (r"\boxed{m + n = 14}", "14", "7"),
        (r"\boxed{f^{-1}(x) = 2x}", "2x", "2"),
        ("**Final Answer:** The cost of 4 hats is $36.\n\nThat took 2 tries.", "36", "4"),
        ("Answer:\n1. She has 4 + 2 = 6 hats.\n\n2. They cost $36.", "36", "1"),
        ("Answer: She earns $36 in 4 days.", "36", "4"),
        ("Answer: After 4 days, she has 36 hats.", "36", "4"),
        ("It takes 2 hours (120 minutes).", "2", "240"),
        ("Answer: 4 hats * $9 = $36", "36", "4"),
        ("So she earns **$36** in 4 days.", "36", "4"),
        ("**1. Multiply** 4 * 9 = 36", "36", "1"),
        ("The answer is 36 (4 hats at $9).", "36", "4"),
        ("The answer is 36 — 4 times 9.", "36", "4"),
        ("The answer is 36 ✅", "36", "3"),
        ("The total is 36<|im_end|>", "36", "3"),
        ('{"answer": 36}', "36", "3"),
        ("So 2x = 72 => x = 36", "36", "72"),
        (r"\begin{align*} x &= 4 \cdot 9 \\ &= 36 \end{align*}", "36", "9"),
        ("Thus\n\\[ a - b \\]", "a - b", "a"),
        ("The answer is 36. This answer is reasonable.", "36", "reasonable"),
        ("The force is 36 N.", "36", r"36 \text{ J}"),
        ("He has 36 T-shirts.", "36", "36T"),
        ("The answer is $4$ million.", "4000000", "4"),
        ("The answer is negative 4.", "-4", "4"),
        ("The answer is arctan(4).", r"\arctan 4", "4"),
        ("The answer is 4 : 9.", "4:9", "4"),
        ("The answer is ax + by.", "by + ax", "ax"),
        ("The answer is **4** or **9**.", "4, 9", "4"),
        ("As 4 is even, the correct option is (D).", "D", "4"),
        ("The answer is A because 4 is even.", "A", "4"),
        ("4是偶数。故选D。", "D", "4"),
        (r"One is \boxed{4}. The second is twice that, so the answer is \boxed{8}.", "8", "4, 8"),
        (r"We get \boxed{36}, which is \boxed{D}.", "D", "C"),
        ("所以一共有18个。", "18", "1"),
    ],
)
def test_the_final_answer_of_a_response(response, right, wrong):
    assert (verdict(response, right), verdict(response, wrong)) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        r"<think>It is \boxed{9}.",
        r"<think>Hm.</think>\boxed{9}<think>But",
        "<think><answer>9</answer></think>I give up.",
        r"It is \boxed{9",
        "The answer is not 9.",
        "The answer is less than 9.",
    ],
)
def test_a_response_without_a_conclusion_earns_nothing(response):
    assert verdict(response, 9) == 0


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<|user|>Add.<|assistant|><think>\n", True),
        ("Think between <think> and </think>. Add.\nAssistant: <think>", True),
        ("<|user|>Add.<|assistant|><think>\nOkay, ", True),
        ("<|user|>Add.<|assistant|><think>\n\n</think>\n\n", False),
        ("<|user|>Add. Begin with <think><|end|><|assistant|>", False),
        ("You may use a <think> tag. Add.\n", False),
    ],
)
def test_reasoning_that_the_prompt_opens_must_be_closed(prompt, is_open):
    assert verdict(r"\boxed{9}", 9, prompt) == (0 if is_open else 1)
    assert verdict(r"Hm.</think>\boxed{9}", 9, prompt) == 1
    assert verdict(MATH.reference(Problem("", 9, rendered_prompt=prompt)), 9, prompt) == 1


@pytest.mark.parametrize(
    ("prompt", "first_turn", "last_turn", "reward"),
    [
        ("<think>\n", "<python>print(9)</python>", r"\boxed{9}", 0),
        ("<think>\n", "<python>print(9)</python>", r"Good.</think>\boxed{9}", 1),
        ("<think>\n", "Run it.</think><python>print(9)</python>", r"\boxed{9}", 1),
        ("<think>\n", "<python>print('</think>')</python>", r"\boxed{9}", 0),
        ("", "<think><python>print(9)</python>", r"\boxed{9}", 0),
        ("", r"\boxed{9}<python>print(9)</python>", "I give up.", 0),
    ],
)
def test_reasoning_goes_on_across_programs(prompt, first_turn, last_turn, reward):
    task = Tasks(TaskConfig(name="math_python")).of("")
    assert task.score(Problem("", 9, rendered_prompt=prompt), [Turn(first_turn), Turn(last_turn)]) == reward


@pytest.mark.parametrize("piece", [r"\boxed{3} ", "<answer> ", "see <python> ", "answer: ", "{", r"\( ", "1 ("])
def test_a_megabyte_of_repeats_is_judged(piece):
    """A search that starts afresh at each repeat would take hours."""
    task = Tasks(TaskConfig(name="math_python")).of("")
    turns = [Turn(piece * (10**6 // len(piece)) + r"\boxed{3}")]
    assert task.observe(Problem("", 3), turns) is None
    assert task.score(Problem("", 3), turns) == 1
