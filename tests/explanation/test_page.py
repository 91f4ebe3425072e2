"""The page, in Chromium."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from standalone.programs import text_of

import braze

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
HOSTILE = "</script><img src=x onerror=window.hacked=1><!--$data&amp;"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. It must log no error, and ask for no other file."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 800}), []
    for event in ("pageerror", "console", "request"):
        page.on(event, lambda what: events.append(getattr(what, "url", what)))

    def show(explanation):
        explanation.save(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert events == [(tmp_path / "report.html").as_uri()]


@pytest.fixture(scope="module")
def deep():
    def loss(layers, x):
        for weights in layers:
            x = jnp.tanh(x @ weights)
        return x.sum()

    matrix = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    return braze.explain(jax.grad(loss), [matrix] * 80, matrix, target="sim")


def test_hundreds_of_steps_fit_the_window(show, deep):
    page = show(deep)
    assert len(deep.steps) > 300
    expect(page.locator("#rows tr")).to_have_count(len(deep.steps))
    expect(page.locator("#memory rect")).to_have_count(len(deep.temporaries))
    assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [1280, 800]

    width = page.locator("#memory").bounding_box()["width"]
    page.locator("#memory").click(position={"x": 0.75 * width, "y": 5})
    expect(page.locator("tr.chosen td").first).not_to_have_text("0")
    expect(page.locator("tr.chosen")).to_be_in_viewport()
    assert int(page.locator("tr.chosen td").first.inner_text()) == pytest.approx(0.75 * len(deep.steps), abs=2)


def test_the_graph_the_keys_and_the_history_move_between_steps(show, deep):
    page, step = show(deep), next(step for step in deep.steps[20:] if step.ir and step.reads and step.stops)
    heading, producer = page.locator("#detail h2"), step.reads[0].step
    page.locator("#rows tr").nth(step.number).click()
    expect(heading).to_have_text(f"#{step.number} {step.name}")
    expect(page.locator("#detail")).to_contain_text(step.stops[0].reason)
    page.get_by_text("Tile IR").click()
    expect(page.locator("pre")).to_have_text(step.ir)
    page.locator(f'#graph a[href="#{producer}"]').click()
    expect(heading).to_contain_text(f"#{producer} ")
    page.go_back()
    expect(heading).to_contain_text(f"#{step.number} ")
    page.keyboard.press("ArrowDown")
    expect(heading).to_contain_text(f"#{step.number + 1} ")


def test_filtering_and_sorting(show, deep):
    page = show(deep)
    page.get_by_role("button", name="bytes").click()
    assert deep.steps[int(page.locator("#rows td").first.inner_text())].bytes == max(s.bytes for s in deep.steps)
    page.get_by_label("Filter").fill("MATMUL")
    expect(page.locator("#rows tr:visible")).to_have_count(sum("matmul" in step.name for step in deep.steps))


def test_names_from_the_program_stay_text(show, monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)
    text = re.sub(r"module @\w+", f'module @"{HOSTILE}"', text_of(lambda x: x + 1, 1.0)).replace(__file__, HOSTILE)
    page = show(braze.explain(text, target="host"))
    for place in ("h1", "#detail"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    expect(page.get_by_role("button", name="time")).to_be_visible()
    assert HOSTILE in page.title() and not page.locator("img").count() and not page.evaluate("window.hacked")


def test_a_program_without_steps(show):
    expect(show(braze.explain(lambda: (), target="sim")).locator("h1")).to_contain_text("no work")
