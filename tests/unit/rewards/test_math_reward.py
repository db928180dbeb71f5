"""How `math` reads answers, and what the built-in rewards make of a completion that is cut off."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrl.config.errors import BadInput
from slurmrl.data.store import Row
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.text import Exact, Math, MultipleChoice, Regex

# The row's answer, contents of a box that are right, and contents that are wrong.
BOXED = [
    ("6.1e21", [r"6.1 \times 10^{21}", "61e20", "6.1E+21", "6.1·10²¹"], ["6.1", "6.1e20"]),
    ("2e-4", [r"2 \times 10^{-4}", r"\frac{1}{5000}", "0.0002"], ["2e-5", "2"]),
    (r"3 \times 10^{8}", ["3e8", "300 million", r"3\cdot10^8 \text{ m/s}"], ["3e9"]),
    ("1e-7", ["10^{-7}"], [r"2 \times 10^{-7}", "0", "10^{-8}"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{100}}", "0"]),
    ("2^{1009}", [r"2 \cdot 2^{1008}"], ["2^{1009} + 1"]),
    ("(1e8, 0.0000001)", ["(10^8, 10^{-7})"], ["(10^8, 0.0000002)"]),
    ("8", [r"8 \text{ apples}", "8.0", "x = 8"], [r"8 \text{ million}", "8 thousand", "8k", "8t"]),
    ("8000000", [r"8 \text{ million}", r"\$8 million", r"8\,000\,000"], ["8 billion"]),
    (r"\$8K", ["8000"], ["8"]),
    ("0.5", [r"\sin 30^\circ"], [r"\sin 30"]),
    ("x_1 = 2, x_2 = 3", ["3, 2", "x_1 = 3, x_2 = 2"], ["2, 2"]),
    ("1.5 million", ["1,500,000"], ["1.5"]),
    ("1 200", ["1200", "1,200", "1\N{NARROW NO-BREAK SPACE}200"], ["201", "200", "1"]),
    (r"10,\!080", ["10080", "10{,}080"], ["10, 80"]),
    ("3.5", ["3{,}5", "3½", r"3\frac12", "3 1/2", "7/2"], ["3,5", "35"]),
    ("1/3", ["0.333333", r"0.\overline{3}", r"\frac{1}{3} \approx 0.33"], ["0.33", "0.333334"]),
    (0.1 + 0.2, ["0.3"], ["0.30001"]),
    (r"\sqrt{2}", ["1.414214", "√2"], ["1.41"]),
    ("025", ["25", r"\textbf{(025)}"], ["250"]),
    (r"25\%", ["25", "0.25", r"\frac14", "25 percent"], ["2.5", r"0.25\%"]),
    (r"5 \text{ m}", ["5", "5 meters", "500 cm", "5m"], [r"5 \text{ cm}", "5 kg", "5 m^2", "500"]),
    (r"15\mbox{ cm}^2", ["15", "15 square centimeters", "15 cm²"], [r"15 \text{ cm}^3"]),
    ("60 mph", ["60 miles per hour", "60"], ["60 km/h"]),
    (r"\$0.50", ["50 cents", "0.5"], ["0.5 cents"]),
    (r"30^\circ", ["30", "30 degrees", "30°"], ["30 radians"]),
    (r"2\sqrt{3} \text{ cm}", [r"\sqrt{12}"], [r"2\sqrt{3} \text{ km}"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM", "4:30"], ["4:30 am", "2:15"]),
    ("101_2", ["101_{2}", "101", "0b101", "101 (base 2)", "101₂"], ["101_3", "110_2"]),
    ("no", ["No", r"\text{no}"], ["on", "yes or no"]),
    (r"\text{Evelyn}", ["Evelyn", r"\textbf{evelyn}"], ["Evenly"]),
    (r"\text{(C)}", ["C", r"\textbf{(C) } 18"], ["B", "B, C"]),
    (r"\sqrt{1/k}", [r"\frac{1}{\sqrt{k}}"], [r"\sqrt{k}"]),
    ("x", ["x"], [r"\sqrt{x^2}", "|x|"]),
    ("2t", ["2 t", "t + t"], ["2"]),
    ("abc", ["cba", "c a b"], ["ab"]),
    ("3, -4", ["-4, 3", r"3 \text{ and } -4", "x = 3 or x = -4", r"\{3, -4\}"], ["3", "3, -4, 5"]),
    ("x = 1, y = 2", ["y = 2, x = 1", "1, 2", "(1, 2)"], ["x = 2, y = 1", "2, 1"]),
    ("1,000, 2e3", ["2000, 1000"], ["1, 0, 2000"]),
    (r"1 \pm \sqrt{2}", [r"1 + \sqrt2, 1 - \sqrt2"], [r"1 + \sqrt2"]),
    ("(3, 5]", [r"\left(3,5\right]"], ["(3, 5)", "[3, 5]"]),
    ("y = 2x + 3", ["2x + 3", "y - 3 = 2x"], ["y = 2x"]),
    ("18", ["18, 18.0", "9 + 9 = 18"], ["17 or 18", r"18 \text{ or 19}", r"18 \text{ or more}"]),
    ("18", [r"18 \text{ dollars per day}"], [r"\text{not } 18", r"18 \text{ factorial}", r"\pm18"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), BOXED)
def test_a_boxed_value_is_compared_as_mathematics(answer, right, wrong):
    row = Row("", answer)
    assert Math().check(row) is None
    assert [each for each in right + wrong if Math().score(f"\\boxed{{{each}}}", row)] == right


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        (r"The roots are \boxed{3} and \boxed{-4}.", "3, -4", True),
        (r"One root is \boxed{3}. The other root is \boxed{-4}.", "3, -4", True),
        (r"\boxed{3, -4}", r"So the roots are \boxed{3} and \boxed{-4}.", True),
        (r"\boxed{-4}", r"So the roots are \boxed{3} and \boxed{-4}.", False),
        ("So x = 3 or x = -4.", "3, -4", True),
        (r"It is \boxed{6}, no wait, \boxed{", "6", False),
        (r"It is \boxed{5}, no wait, \boxed{6}", "6", True),
        (r"We get \boxed{9} eggs. She makes \boxed{18}.", "18", True),
        (r"\boxed{17} or \boxed{18}", "18", False),
        (r"\boxed{16} \boxed{17} \boxed{18}", "18", False),
        (r"$\boxed{18}$ or 19", "18", False),
        (r"\boxed{\frac12} or \boxed{0.5}", "0.5", True),
        (r"\boxed{\frac32}", r"It is $\boxed{1\frac12}$, or $\boxed{1.5}$.", True),
        (r"$\boxed 6$, in 2 steps", "6", True),
        ("The answer is Yes.", "Yes", True),
        ("The answer is yes, because 2 > 1.", "Yes", True),
        ("The answer is yes or no.", "Yes", False),
        ("No, it is not.", "no", True),
        ("The function is not even.", r"\text{even}", False),
        ("Answer: 21\n\n(checked in 2 ways)", "21", True),
        ("**Final Answer:**\n$$\n\\frac{1}{2}\n$$\nIt took 3 steps.", "0.5", True),
        ("Answer: 16 - 7 = 9 eggs are left.\nShe makes 9 * 2 = 18.", "18", True),
        ("The answer is 17. Wait, it is 18.", "18", True),
        ("The answer is 18 or 19.", "18", False),
        ("The answer is 18 (or 19).", "18", False),
        ("#### 18 or maybe 19", "18", False),
        ("It is 17 or 18.", "18", False),
        ("It is between 17 and 18.", "18", False),
        ("It is 17-18.", "18", False),
        ("In 2020, 18 were sold.", "18", True),
        ("It falls from 20 to 18.", "18", True),
        ("答案是-18。", "-18", True),
        ("They earn $8M.", "8", False),
        ("It is not 18.", "18", False),
        ("It is 1200", "1 200", True),
        ("It is 201", "1 200", False),
        ("It is 1 200 in all.", "1200", True),
        ("It is 1 200 in all.", "200", False),
        ("They earn $8 million.", "8", False),
        ("They earn $8 million.", "8000000", True),
        ("It is 6.1 x 10^21 atoms.", "6.1e21", True),
        ("It is 5 cm long.", "5 m", False),
        ("It is 101_3.", "101_2", False),
        ("18", "Nine times two.\nThe answer is: 18", True),
    ],
)
def test_the_final_answer_is_found(completion, answer, right):
    assert Math().score(completion, Row("", answer)) == right


def test_a_magnitude_that_the_question_asks_for_is_a_unit():
    questions = ("How many dozens of eggs?", "How many eggs?")
    assert [Math().score("\\boxed{7 \\text{ dozen}}", Row(q, 7)) for q in questions] == [1, 0]


@given(st.integers(-(10**12), 10**12), st.sampled_from([",", " ", r"\,", "{,}", ""]))
def test_an_integer_equals_only_itself_however_it_is_grouped(number, separator):
    written = f"{number:,}".replace(",", separator)
    for form in ("\\boxed{{{}}}", "#### {}", "So it is {} in all.", "The answer is ${}$."):
        answers = (number, written, number + 1)
        assert [Math().score(form.format(written), Row("", a)) for a in answers] == [1, 1, 0]


@pytest.mark.parametrize(
    "piece", ["1", "1,", "$", " ", "\\boxed{", "answer: ", "a", "\\(", "1 or "]
)
def test_a_degenerate_completion_takes_little_time(piece):
    started = time.process_time()
    assert not Math().score("so " + piece.join("" for _ in range(50_000)), Row("", "18"))
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        *((each, "missing value") for each in ("#N/A", "#DIV/0!", "NaN", "null", "N/A", "-", "?")),
        ("2024-03-04 00:00:00", "missing value"),
        ("She has 18 eggs left.", "prose"),
        ("It cannot be told from what is given", "prose"),
        ("3,5", "either '3.5' or '3, 5'"),
        ("Half of 7.\n#### 3,5", "one number or two"),
        ("['3']", "list of strings"),
        ("1.200,50", "separators"),
        (r"\frac{1}{2", "brace"),
    ],
)
def test_an_answer_that_cannot_be_graded_is_refused(answer, why):
    with pytest.raises(BadInput, match=why):
        Math().check(Row("How much is it?", answer))


@pytest.mark.parametrize(
    ("answer", "read_as"),
    [
        ("1,000", "the number 1000"),
        ("Add them, and you get 72.\n#### 72", "the number 72"),
        (r"We see that the roots are $\boxed{3,5}$.", "the number 3 and the number 5"),
        ("-2,1", "the number -2 and the number 1"),
        ("(3, 5)", "the formula (3, 5)"),
        (r"(-\infty, 2) \cup (3, \infty)", r"the formula (-\infty, 2) \cup (3, \infty)"),
        (
            r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
            r"the formula \begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        ),
        (r"\text{Evelyn}", "the text evelyn"),
        ("all real numbers", "the text all real numbers"),
        (r"5.4 \text{ cents}", "the number 5.4 cents"),
        ("52_8", "the base-8 number 52"),
    ],
)
def test_an_ordinary_answer_is_accepted(answer, read_as):
    row = Row("Find all the roots.", answer)
    assert (Math().check(row), Math().reading(row)) == (None, read_as)


@pytest.mark.parametrize(
    ("reward", "answer", "text", "if_cut_off"),
    [
        (Math(), "18", "Maybe 18? No, wait", 0),
        (Math(), "18", "9 * 2 = 18", 0),
        (Math(), "18", "#### 18", 0),
        (Math(), "18", "Maybe the answer is 18. Let me", 0),
        (Math(), "18", "#### 18\nTo check, we", 1),
        (Math(), "18", "The answer is 18. To check, we", 1),
        (Math(), "18", "\\boxed{18}. To check, we", 1),
        (Math(), "18", "<answer>18</answer> To check, we", 1),
        (MultipleChoice(), "B", "B. That is not it, since", 0),
        (MultipleChoice(), "B", "So the answer is B? Hmm", 0),
        (MultipleChoice(), "B", "The answer is B, since", 1),
        (MultipleChoice(), "B", " B", 1),
        (Regex(r"(?P<answer>\d+)"), "18", "Maybe 18? No, wait", 0),
        (Regex(r"Total: (?P<answer>\d+)"), "18", "Total: 18", 0),
        (Regex(r"Total: (?P<answer>\d+)"), "18", "<think>Total: 18, or", 0),
        (Regex(r"Total: (?P<answer>\d+)"), "18", "Total: 18, since", 1),
        (Exact(), "18", "18", 1),
    ],
)
def test_without_an_end_only_a_marked_answer_counts(reward, answer, text, if_cut_off):
    batch = Batch(Row("", answer), [text, text], [[], []])
    vars(batch)["truncated"] = [False, True]
    assert reward(batch).values == [1, if_cut_off]


@pytest.mark.parametrize("text", [r"\boxed{A} or \boxed{B}", r"\boxed{B}, no, \boxed{"])
def test_a_choice_that_is_hedged_or_taken_back_is_wrong(text):
    assert not MultipleChoice().score(text, Row("", "B"))


def test_score_knows_which_completions_were_cut_off(project):
    rows = [f"Maybe 18? No wait,18,{flag}\n" for flag in ("TRUE", "false", "")]
    (project.folder / "a.csv").write_text("".join(["completion,answer,truncated\n", *rows]))
    lines = project.call("score", "config.yaml", "a.csv", "rewards=[math]").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [0, 1, 1]


def test_check_shows_how_the_first_answers_were_read(project):
    rows = [json.dumps({"prompt": "q", "answer": a}) for a in ("1 200", "3, -4", "Yes", "4")]
    (project.folder / "train.jsonl").write_text("\n".join(rows))
    arguments = "check", "config.yaml", "rewards=[math]", "data.eval=null"
    assert 'math reads "1 200" as the number 1200\n' in project.call(*arguments).stdout
    shown = json.loads(project.call(*arguments, "--json").stdout)["first_answers"]
    assert [(each["answer"], each["read_as"]) for each in shown[1:]] == [
        ("3, -4", "the number 3 and the number -4"),
        ("Yes", "the text yes"),
    ]
