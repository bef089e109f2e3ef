"""The report, in a real Chromium with no network."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import nshenv
from support import Venv, cli, commit, run, skip_for_want_of, write

pytestmark = pytest.mark.slow

SWEEP = """
    import json, nshenv, torch
    for name, lr, shift in (("base", 0.1, 0), ("fast", 0.3, 0), ("slow", 0.01, 0), ("turned", 0.1, 3)):
        with nshenv.watch(f"runs/{name}", params={"lr": lr, "shift": shift}, skip=["python_packages"]):
            torch.manual_seed(0)
            rows = torch.randn(int(open("rows.txt").read()), 8).roll(shift, 0)
            torch.manual_seed(0)
            model = torch.nn.Linear(8, 4)
            optimizer = torch.optim.SGD(model.parameters(), lr)
            for step in range(16):
                optimizer.zero_grad()
                loss = model(rows).square().mean()
                loss.backward()
                optimizer.step()
            json.dump({"loss": loss.item()}, open(f"runs/{name}/metrics.json", "w"))
"""
MARKUP = "</script><img src=x onerror=alert(1)>\"'{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        skip_for_want_of("Chromium")
    with sync_playwright() as playwright:
        # No name resolves, so that the browser itself asks nobody either.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def open_report(browser):
    """Writes a report and opens it. The page may make no request, log nothing and open no dialog."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(60_000)
    page, events = context.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda item: events.append(item))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))

    def opened(*arguments):
        cli("report", *arguments, "-o", "../report.html")
        page.goto(Path("../report.html").resolve().as_uri())
        return page

    yield opened
    context.close()
    assert events == []


def names(page):
    return page.locator("[aria-expanded]:visible").all_inner_texts()


def save(folder, **fields):
    record = {"schema_version": 3, "captured_at": "2026-01-02T03:04:05Z", **fields}
    write(folder, {"environment.json": json.dumps(record)})


@pytest.mark.torch
def test_a_real_sweep_is_sorted_filtered_and_opened_by_keyboard_and_fits_a_phone(repo, open_report):
    commit(repo, {"train.py": SWEEP, "rows.txt": "512"})
    run(sys.executable, "train.py")
    page = open_report("runs")
    assert names(page) == ["base", "fast", "slow", "turned"]
    for ends in (["fast", "slow"], ["slow", "fast"]):
        page.get_by_role("button", name="loss").press("Enter")
        assert names(page)[::3] == ends
    assert page.locator("polyline").count() == 3
    assert "turned (rounding)" in page.locator("figcaption").inner_text()
    page.get_by_label("Filter the runs").fill("FAST ok")
    assert (names(page), page.locator("polyline:visible").count()) == (["fast"], 1)
    assert page.locator(".details:visible").count() == 0
    page.get_by_role("button", name="fast").press("Space")
    assert page.locator(".changes:visible tr", has_text="params.lr").locator("td").all_inner_texts() == [
        "0.1",
        "0.3",
    ]
    assert "The runs part at step 2, in the weights" in page.locator(".details:visible").inner_text()
    assert page.locator(".graph .run text").all_text_contents() == ["4 runs", "train.py"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert (
        "compared with slow" in open_report("runs", "--baseline", "runs/slow").locator("header").inner_text()
    )


def test_a_file_stands_for_its_pipeline_which_is_drawn_from_top_to_bottom(repo, tmp_path, open_report):
    commit(
        repo,
        {"step.py": "import sys; open(sys.argv[2], 'w').write(open(sys.argv[1]).read() * 2)", "raw.txt": "1"},
    )
    python = Venv(tmp_path / "venv").python
    chain = ["raw.txt", "prepare", "rows.txt", "train", "model.txt", "score", "score.txt"]
    for source, name, target in zip(chain[::2], chain[1::2], chain[2::2], strict=False):
        cli("run", "-o", f"runs/{name}", "--", python, "step.py", source, target)
    page = open_report("score.txt")
    labels = sorted(page.locator(".graph text:not(.detail)").all(), key=lambda text: text.bounding_box()["y"])
    assert [label.text_content() for label in labels] == chain
    assert page.locator(".edge").count() == 6 and "nothing to plot" in page.inner_text("main")
    page.get_by_role("button", name="train").click()
    assert "run.arguments.#1" in page.locator(".details:visible").inner_text()


def test_markup_in_a_parameter_a_path_or_a_commit_message_is_text(open_report):
    for name in ("a", "<b onclick=alert(1)>"):
        fields = {"params": {MARKUP: name + MARKUP}, "inputs": {MARKUP: {"sha256": name}}}
        fields["git"] = {"commit_hash": "a" * 40, "commit_message": MARKUP}
        save(f"runs/{name}", run={"command": [MARKUP], "cwd": "/", "started_at": None}, **fields)
    page = open_report("runs")
    assert names(page) == ["<b onclick=alert(1)>", "a"]
    page.get_by_role("button", name="a", exact=True).click()
    shown = page.locator(".details:visible").inner_text()
    assert f"aaaaaaaaaaaa {MARKUP}" in shown and f"params.{MARKUP}" in shown
    assert MARKUP in page.locator(".graph").text_content()
    assert (page.locator("img, b").count(), page.locator("script").count()) == (0, 1)


def test_one_run_and_a_damaged_one_each_give_a_page(open_report):
    save("runs/a", argv=["train.py", "--lr", "1"])
    page = open_report("runs")
    assert "train.py --lr 1" in page.locator(".details:visible").inner_text()
    assert "No run's files are known" in page.inner_text("main")
    write("runs/b", {"environment.json": '{"schema_version": 3, "capt'})
    assert "1 damaged" in open_report("runs").inner_text("header")
    assert "truncated" in open_report("runs/b").locator(".details:visible").inner_text()


def test_a_thousand_runs_can_be_sorted(open_report):
    for number in range(1000):
        save(f"runs/{number}", params={"lr": (number - 700) ** 2})
    page = open_report("runs")
    page.get_by_role("button", name="lr", exact=True).click()
    assert page.locator("[aria-expanded]").first.inner_text() == "700"
    assert Path("../report.html").stat().st_size < 2 << 20


def test_only_an_earlier_report_is_replaced():
    assert "no run was found" in cli("report", ".", status=2).stderr
    nshenv.save(nshenv.EnvironmentConfig(schema_version=3, seed=1), "runs/a/environment.json")
    write(".", {"notes.html": "mine"})
    assert "--force" in cli("report", "runs", "-o", "notes.html", status=2).stderr
    assert Path("notes.html").read_text() == "mine"
    assert [cli("report", "runs").stderr for _ in range(2)] == ["nshenv: Wrote report.html\n"] * 2
