"""The report in a real browser. In every test, a console message or a request is a failure."""

import base64
import gzip
import io
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from harness import ROOT, Project, wait_for
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from reports import SHOWN, add_attempt, blank_run, old_run, sample
from watching import missing_browser

from slurmrl.api.study.report import report
from slurmrl.data.store import Row
from slurmrl.models.images import Picture
from slurmrl.protocol.run.attempt import Failure
from slurmrl.protocol.run.submission import Ending
from slurmrl.rewards.batch import Batch
from slurmrl.rollout.previews import preview
from slurmrl.tracking import history
from slurmrl.tracking.log import append
from slurmrl.tracking.report import groups, page, thumbnails

MARKUP = (
    "</script><!--<script>document.title='ran'</script>"
    "<img src=x onerror=\"document.title='ran'\"><h5>$script &amp; ]]>"
)


@pytest.fixture(scope="module")
def browser(require):
    require(missing_browser())
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report on some runs, or without any the one that is there."""
    tab, path, events = browser.new_page(offline=True), tmp_path / "report.html", []
    tab.on("console", lambda message: events.append(message.text))
    tab.on("pageerror", lambda error: events.append(str(error)))
    tab.on("request", lambda request: events.append(request.url))

    def show(*runs):
        if runs:
            report(runs, path)
        tab.goto(path.as_uri())
        tab.wait_for_selector(SHOWN, state="attached")
        return tab

    yield show
    assert tab.text_content("#problem") == ""
    tab.close()
    assert set(events) == {path.as_uri()}


def texts(tab, selector):
    tab.wait_for_selector(SHOWN, state="attached")
    return tab.locator(selector).all_text_contents()


def matches(tab):
    return texts(tab, ".completion:not(.unmatched) > .text")


def test_the_command_overlays_a_new_run_and_old_ones_without_torch(trained, show, tmp_path):
    old, sft = old_run(tmp_path / "old"), old_run(tmp_path / "sft", "format-1-sft")
    program = (
        "import atexit, sys; from slurmrl.cli.main import main; "
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    command = [sys.executable, "-c", program, "report", trained.run.root, "old", "sft", "./old"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    logged = [list(history.samples(run)) for run in (trained.run, old)]
    assert output.endswith(f"with {sum(map(len, logged))} samples).\nFalse\n")
    tab = show()
    curves = tab.eval_on_selector_all(
        "svg[aria-label=loss] .line", "lines => lines.map(line => line.getAttribute('d'))"
    )
    assert [curve.count(",") for curve in curves] == [12, 4, 4]
    assert matches(tab)[:4] == [each["completion"] for each in logged[0][-4:]]
    first, second = (tab.locator(".completion").nth(n).bounding_box() for n in (0, 1))
    assert first["y"] == second["y"] and first["x"] + first["width"] < second["x"]
    tab.locator("svg[aria-label=loss]").hover()
    assert tab.locator(".tip:visible > div").count() == 3
    tab.locator("#runs input").first.uncheck()
    assert tab.locator("svg[aria-label=loss] .line").count() == 2
    tab.select_option("#run", index=1)
    assert matches(tab)[:4] == [each["completion"] for each in logged[1][-4:]]
    tab.select_option("#run", index=2)
    assert matches(tab) == [] and "sft generates nothing" in tab.inner_text("#samples-note")
    error = Project(tmp_path).call("report", sft.root, "nowhere", expect=2).stderr
    assert "nowhere is not a run directory" in error


def test_markup_stays_text_wherever_it_is(show, tmp_path):
    name = "<!--<script><img src=x onerror=alert(1)>"
    run = blank_run(tmp_path / name, [Row(f"p{MARKUP}", f"a{MARKUP}", data_set=f"d{MARKUP}")])
    logged = sample(1, f"c{MARKUP}\ud800\u2028", details={f"k{MARKUP}": f"v{MARKUP}"})
    attempt = add_attempt(run, [{f"m{MARKUP}": 1, "__proto__": 2, "kl": None}], [logged])
    append(attempt.warnings, [{"text": f"w{MARKUP}"}])
    attempt.record_failure(Failure(f"f{MARKUP}"))
    add_attempt(run, [], history=[[1, 1]])
    tab = show(run)
    tab.check("#all-metrics")
    tab.fill("#text", "<img src=x")
    assert texts(tab, ".completion > .text mark") == ["<img src=x"]
    shown = tab.text_content("main")
    assert [letter for letter in "padckvmwf" if letter + MARKUP not in shown] == []
    assert name in tab.inner_text("#runs") and tab.title() == f"{name}: slurmrl report"
    assert "__proto__" in texts(tab, "figcaption")
    assert tab.locator("img, h5, main script").count() == 0


def test_the_policy_stops_markup_scripts_and_requests_that_got_in(browser, tmp_path):
    path = report([blank_run(tmp_path / "run")], tmp_path / "report.html").path
    Image.new("RGB", (4, 4)).save(tmp_path / "beside.png")
    with path.open("a") as file:
        file.write("<script>window.ran = true</script><img src=beside.png>")
    with browser.new_page(offline=True) as tab:
        tab.goto(path.as_uri())
        assert tab.evaluate("[window.ran, document.images[0].naturalWidth]") == [None, 0]
        with pytest.raises(Exception, match="TrustedHTML"):
            tab.evaluate("document.body.innerHTML = '<b>'")


def test_search_filters_and_pages_reach_across_chunks(show, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_CHUNK_BYTES", 1000)
    rows = [Row("Odd one", data_set="odd"), Row("Even one", data_set="even")]
    run, samples = blank_run(tmp_path / "run", rows), []
    for step in range(1, 26):
        row, cut = 1 - step % 2, {"truncated": True} if step == 7 else {}
        samples += [
            sample(step, f"a({step})", 0, row, **cut),
            sample(step, f"b({step})", step // 24, row),
        ]
    add_attempt(run, [{}] * 25, samples)
    tab = show(run)
    tab.evaluate("delete Uint8Array.fromBase64")  # from here on, as in an older browser
    seen = matches(tab)
    while tab.is_enabled("#next"):
        tab.click("#next")
        seen += matches(tab)
    assert seen == [f"{letter}({step})" for step in range(25, 0, -1) for letter in "ab"]
    tab.click("#previous")
    assert matches(tab) == seen[20:40]
    cases = [
        ({"#text": "B(3)"}, ["b(3)"]),
        ({"#text": "nowhere"}, []),
        ({"#text": "even", "#last-step": "3"}, ["a(2)", "b(2)"]),
        ({"#min-reward": "1"}, ["b(25)", "b(24)"]),
        ({"#max-reward": "0", "#first-step": "25"}, ["a(25)"]),
    ]
    for fields, expected in cases:
        for field, value in fields.items():
            tab.fill(field, value)
        assert matches(tab) == expected
        for field in fields:
            tab.fill(field, "")
    tab.select_option("#only", "truncated")
    assert (matches(tab), texts(tab, ".unmatched > .text")) == (["a(7)"], ["b(7)"])
    tab.select_option("#only", "mixed")
    tab.select_option("#order", "oldest")
    assert matches(tab) == ["a(24)", "b(24)", "a(25)", "b(25)"]
    tab.select_option("#data-set", "odd")
    assert matches(tab) == ["a(25)", "b(25)"]


def test_conversations_and_images_are_shown(show, tmp_path, monkeypatch):
    Image.new("RGB", (1024, 256), "red").save(content := io.BytesIO(), "TIFF")
    name = Picture(content.getvalue()).name
    parts = [{"type": "image", "image": name}, {"type": "text", "text": "What is it?"}]
    prompt = [{"role": "user", "content": parts}]
    run = blank_run(tmp_path / "run", [Row(prompt)])
    run.images.mkdir()
    (run.images / name).write_bytes(content.getvalue())
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}
    turns = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "image", "image": "0abc.png"}]},
        {"role": "assistant", "content": "Red."},
    ]
    episode = {"conversation": prompt + turns, "side_conversations": [turns[2:]]}
    samples = [sample(1, "A flag.", images=[name])]
    samples += [sample(2, "Red.", images=[name, "0abc.png"], turn_rewards=[0, 1], **episode)] * 2
    add_attempt(run, [{}, {}], samples)
    tab = show(run)
    assert texts(tab, ".prompt .text") == ["What is it?"] * 2
    said = ["Hm.", 'zoom({"by":2})', "Red.", "Red.", "A flag."]
    assert texts(tab, ".completion:first-child .text") == said
    for number in (0, 1):
        expect(tab.locator(".prompt img").nth(number)).to_have_js_property("naturalWidth", 512)
    expect(tab.locator(".completion").first).to_contain_text("0abc.png is not in this report")
    monkeypatch.setattr(thumbnails, "MOST_IMAGE_BYTES", 100)
    expect(show(run).locator(".prompt").first).to_contain_text(f"{name} is not in this report")


def test_generated_videos_move_and_the_gallery_keeps_its_ends_within_the_limit(
    show, tmp_path, monkeypatch
):
    run, kept = blank_run(tmp_path / "run", [Row(f"p{MARKUP}")]), []
    run.images.mkdir()
    for step in range(40):
        pixels = np.random.default_rng(step).integers(0, 256, (1, 5, 16, 16, 3), np.uint8)
        picture = preview(Batch(Row(""), pixels=pixels), 0)
        (run.images / picture.name).write_bytes(picture.content)
        kept.append(sample(step, "", step, images=[picture.name]))
    append(add_attempt(run, [{}] * 39, kept[1:]).evaluation_samples, kept)
    tab = show(run)
    expect(tab.locator("#gallery img")).to_have_count(12)
    assert texts(tab, "#gallery .text") == [f"p{MARKUP}"]
    for image in (tab.locator("#gallery img").first, tab.locator(".completion img").first):
        wait_for("another frame", lambda image=image: image.screenshot() != image.screenshot(), 30)
    monkeypatch.setattr(thumbnails, "MOST_IMAGE_BYTES", 4.5 * len(picture.content))
    assert texts(show(run), "#gallery th") == ["Prompt", "Step 0", "Step 19", "Step 39"]
    expect(tab.locator("#gallery img")).to_have_count(3)


def test_restarts_time_and_findings_of_a_run_that_was_rolled_back_and_failed(show, tmp_path):
    run = blank_run(tmp_path / "run")
    entropy = [{"entropy": 0.7**step} for step in range(20)]
    first = add_attempt(run, entropy[:6], [sample(4, "kept"), sample(5, "undone")])
    first.record_failure(Failure("rank 1 was killed"))
    add_attempt(run, entropy[4:10], [sample(5, "again"), sample(9, "rewound")], [[1, 4]])
    add_attempt(run, [], [], [[1, 4], [2, 8]], "rewind", "rewound from step 10 to 8")
    last = add_attempt(run, entropy[8:], [sample(9, "last")], [[1, 4], [2, 8]], "2")
    with last.metrics.open("a") as file:
        file.write('{"step": 21, "attem')
    run.submission(1).end(Ending("failed", "the disk is full"))
    tab = show(run)
    assert matches(tab) == ["last", "again", "kept"]
    assert texts(tab, "#runs td")[1] == "failed"
    assert texts(tab, "#findings b") == ["The run failed", "Entropy is collapsing"]
    assert texts(tab, ".flagged figcaption") == ["entropy"]
    assert texts(tab, "#restarts td") == [
        *("run", "2", "4", "2", "16.3 min", "rank 1 was killed"),
        *("run", "3", "8", "2", "33.0 min", "rewound from step 10 to 8"),
    ]
    times = ["4.0 min", "2.3 min (58%)", "60.0 s (25%)", "–", "–", "40.0 s (17%)"]  # noqa: RUF001
    assert texts(tab, "#time td")[2:] == times
    assert tab.locator("svg[aria-label=entropy] .restart").count() == 2


def test_runs_that_have_not_begun_or_ended_or_have_lost_their_data(show, tmp_path):
    waiting, unfinished, damaged = (blank_run(tmp_path / name) for name in "abc")
    assert "no metrics" in show(waiting).inner_text("#curves-note")
    (unfinished.submission(1).folder / "end.json").unlink()
    for run in (unfinished, damaged):
        add_attempt(run, [{"reward": 1}], [sample(1, "whole"), sample(2, "half logged")])
    (damaged.data / "rows.jsonl").unlink()
    tab = show(unfinished, damaged, waiting)
    assert matches(tab) == ["whole"] and texts(tab, "#runs td")[1] != "completed"
    assert tab.locator("svg[aria-label=reward] circle").count() == 2
    tab.select_option("#run", "c")
    assert "rows.jsonl" in tab.inner_text("#samples-note")


def test_past_the_limit_whole_groups_are_left_out_with_a_note(show, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_SAMPLE_BYTES", 12_000)
    run = blank_run(tmp_path / "run")
    add_attempt(run, [{}] * 50, [sample(1 + n // 2, "x" * 1000) for n in range(100)])
    tab = show(run)
    assert texts(tab, ".group > .about b") == [f"Step {step}" for step in range(50, 0, -10)]
    assert "10 of the run's 100 samples" in tab.inner_text("#samples-note")


def test_no_block_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := 'made-"up"-4-this-test')
    run = blank_run(tmp_path / "run", [Row(f"prompt {secret}")])
    attempt = add_attempt(run, [{f"metric {secret}": 1}], [sample(1, "c", details={secret: 1})])
    append(attempt.warnings, [{"text": f"warning {secret}"}])
    html = report([run], tmp_path / "report.html").path.read_text()
    blocks = re.findall(r'text/plain" id="[^"]*">([^<]*)', html)
    content = b"".join(gzip.decompress(base64.b64decode(block)) for block in blocks).decode()
    assert content.count("[hidden]") == 4 and "4-this-test" not in html + content


def test_the_pages_files_are_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", *settings["package-data"]["slurmrl.tracking.report"]]
    folder = ROOT / "tracking/report"
    packaged = {path for pattern in patterns for path in folder.glob(pattern)}
    assert packaged == {path for path in folder.iterdir() if path.is_file()}
