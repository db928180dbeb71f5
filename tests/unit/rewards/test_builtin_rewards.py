import pytest
import tiny

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Reward
from slurmrl.data.store import Row
from slurmrl.rewards.model import RewardModel
from slurmrl.rewards.text import Exact, Format, Math, MultipleChoice, Regex


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("She makes 9 * 2 = $18 a day.", "9 * 2 = 18\n#### 18", True),
        ("18, or rather 19", "18", False),
        ("It is 1,250.00 dollars", "#### 1,250", True),
        ("The numbers are 1,2", "1, 2", True),
        ("The numbers are 1,2", "2", False),
        ("#### 18\nChecked in 3 steps.", "18", True),
        ("#### 1. Add\n9 + 9 = 18", "18", True),
        ("10-3", "-3", False),
        ("so \N{MINUS SIGN}3", "-3", True),
        ("about .5", "1/2", True),
        ("the end.5", "5", True),
        ("0.00001", "1e-05", True),
        ("1/0", "1", False),
        ("\\boxed{7} in 3 steps", "7", True),
        ("\\boxed{\\frac{1}{2}}", "0.5", True),
        ("\\boxed{\\sqrt{2}}", "2", False),
        ("\\boxed{1 + x}", "x + 1", True),
        ("so $\\frac{\\pi}{2}$", "The answer: \\boxed{\\pi/2}", True),
        ("<think>18</think> no idea", "18", False),
        ("", "0", False),
        ("It is \\frac{1}{2}.", "2", False),
        ("It is \\frac{1}{2}.", "0.5", True),
        ("It is 2^10", "10", False),
        ("It is 2^{10}", "1024", True),
        ("It is 12 cm^2", "12", True),
        ("It is 1.5e3", "1500", True),
        ("<think>it is 18", "18", False),
        ("<answer>18</answer> in 3 steps", "18", True),
        ("\\frac{\\sqrt{3}}{2}", "\\frac{\\sqrt3}{2}", True),
        ("\\frac{\\sqrt{3}}{2}", "2", False),
        ("#### 2\\pi + 1", "1", False),
        ("x^2 + 2x + 1", "(x+1)^2", True),
        ("x^2 + 2x + 1", "1", False),
        ("\\boxed{(3, \\frac{\\pi}{2})}", "\\left( 3, \\frac{\\pi}{2} \\right)", True),
        ("\\boxed{(2, 1)}", "(1, 2)", False),
        ("\\boxed{\\$1,250}", "1250", True),
        ("\\boxed{18 \\text{ eggs}}", "18", True),
        ("\\boxed{17, 18}", "18", False),
        ("9 \\times 2 = 18", "18", True),
        ("\\$18", "18", True),
        ("25\\%", "25", True),
        ("#### 1. Eggs\n16-7=9\n#### 2. **Money**\nShe makes 18 dollars.", "18", True),
        ("#### 2) Multiply\nShe makes 18 dollars.", "2", False),
        ("#### **18**\nCheck: 9*2", "18", True),
        ("#### 18.\n\nThis is because 9*2", "18", True),
        ("#### \\$18 (9 eggs at 2 each)", "18", True),
        ("The total is $1{,}000$.", "1000", True),
        ("#### 2x+1", "2x + 1", True),
        ("#### 2x + 1", "2", False),
        ("#### (1, 2)", "(1,2)", True),
        ("The answer is $2\\pi$", "2", False),
        ("The answer is $\\frac{\\sqrt{3}}{2}$", "2", False),
        ("So we get \\(9 \\cdot 2 = 18\\) eggs", "18", True),
        ("It costs $5 + $13 = $18", "18", True),
        ("The answer is -\\$5", "5", False),
        ("\\boxed{18 dollars}", "18", True),
        ("\\boxed{18.} as \\boxed{} asks", "18", True),
    ],
)
def test_math(completion, answer, right):
    assert Math().score(completion, Row("", answer)) == right


def test_after_a_prefilled_think_only_what_follows_the_thought_counts():
    row = Row("", "18", is_thinking=True)
    texts = ("so 18", "maybe 17</think>18", "18</think>17")
    assert [Math().score(text, row) for text in texts] == [0, 1, 0]
    assert [Format().score(text, row) for text in texts] == [0, 1, 1]


def test_exact():
    assert [Exact().score(text, Row("", "007")) for text in (" 007\n", "7", "007.")] == [1, 0, 0]
    assert Exact().score("42", Row("", 42.0))
    assert [Exact(fold).score("PARIS", Row("", "Paris")) for fold in (False, True)] == [0, 1]


def test_regex_finds_a_match_or_compares_its_group():
    assert [Regex(r"a.b").score(text, Row("")) for text in ("xa\nb", "ab")] == [1, 0]
    grouped = Regex(r"= (?P<answer>\d+)")
    assert [grouped.score(text, Row("", 7)) for text in ("= 1 = 7", "= 7 = 1", "7")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        ("(c) Paris", "C"),
        ("A. Paris", "A"),
        ("Not A. The answer is **B**.", "B"),
        ("Answer: A\nNo, the correct option is (D), since", "D"),
        ("so \\boxed{\\text{C}}", "C"),
        ("<think>A</think><answer>B</answer>", "B"),
        ("The answer is A because of this", "A"),
        ("A dog is no answer", None),
        ("The answer is a mystery", None),
        ("I think so", None),
        ("The answer is B or C", None),
        ("Both", None),
        ("The answer is B. This answer is based on physics.", "B"),
        ("B. This option is correct since", "B"),
        ("Answer: B\n#### Explanation", "B"),
        ("The answer is \\(B\\)", "B"),
        ("The answer is **option B**", "B"),
        ("The answer is C, I think", "C"),
        ("A. The answer is **B** or **C**", None),
        ("A) x\nB) y\nC) z\nSo C is right", None),
    ],
)
def test_multiple_choice(text, letter):
    assert [a for a in "ABCDI" if MultipleChoice().score(text, Row("", a))] == [letter] * bool(
        letter
    )


def test_multiple_choice_by_number():
    assert [MultipleChoice(first).score("B", Row("", 1)) for first in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("<think>a</think> b", ["think"]),
        ("<think>a</think>\n<answer>b</answer>\n", ["think", "think answer"]),
        ("<think>a</think> so <answer>b</answer>", ["think"]),
        ("<think> </think> b", []),
        ("<think>a</think>", []),
        ("x<think>a</think> b", []),
        ("<think>a</think><think>a</think> b", []),
    ],
)
def test_format(text, passes):
    assert [
        t for t in ("think", "think answer") if Format(t.split()).score(text, Row(""))
    ] == passes


def test_length(scorer):
    score = scorer(Reward("length", args={"free": 2, "limit": 6}))
    assert score("a", "ab", "abc", "a" * 9).totals == [0, 0, -0.25, -1]
    assert scorer(Reward("length"))("a" * 64).totals == [-64 / 256]


def test_a_reward_model_gives_what_it_gives_each_conversation_alone(scorer, tmp_path, model):
    import torch
    from transformers import AutoModelForSequenceClassification

    folder = tiny.make_reward_model(tmp_path / "judge", model)
    network = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    texts, tokenizer = ["a", "a longer one"], tiny.make_tokenizer()
    whole = [f"<s>user:p</s>assistant:{text}</s>" for text in texts]
    inputs = [tokenizer(text, add_special_tokens=False, return_tensors="pt") for text in whole]
    expected = [network(**each).logits.item() for each in inputs]
    scores = scorer(Reward("reward_model", args={"path": str(folder)}))(*texts)
    assert scores.totals == pytest.approx(expected, abs=1e-5) and expected[0] != expected[1]
    with pytest.raises(BadInput, match="no model for sequence classification"):
        RewardModel(str(model)).locate()
