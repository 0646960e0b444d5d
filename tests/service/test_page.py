"""The page, in Chromium."""

import base64
import hashlib
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from edge_uq.explanation.reasons import PLAIN_WORDS, VERDICT_WORDS

playwright = pytest.importorskip("playwright.sync_api")

DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        assert not faults


def drop(page, files):
    page.evaluate(DROP, [[name, list(content)] for name, content in files.items()])


def settled(page):
    page.get_by_text("Waiting for the answer").last.wait_for(state="detached")
    return page.locator("article").all()


def test_each_dropped_picture_gets_its_own_answer_and_its_name_stays_text(page, serving, small, png):
    url, asked, complaints = serving(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)
    files = {"<img src=x><b>a.png": png("mel"), "notes.txt": b"no picture", "b.png": png("other")}
    drop(page, files)
    first, unreadable, last = settled(page)
    assert page.locator("article .name").all_inner_texts() == list(files)
    assert "No answer: image: not a JPEG" in unreadable.inner_text() and not unreadable.locator(".verdict").count()
    for card, content in ((first, png("mel")), (last, png("other"))):
        expected = small.explain(content)
        result, shown = expected.result, card.locator(".shown").get_attribute("src").partition(",")[2]
        assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(shown))), expected.shown)
        assert card.locator(".verdict").inner_text() == VERDICT_WORDS[result.verdict]
        assert card.locator(".reasons li").all_inner_texts() == [PLAIN_WORDS[reason] for reason in result.reasons]
        likeliest = card.locator(".probabilities tr").first
        assert likeliest.locator("th").inner_text() == result.label
        percent = float(likeliest.locator(".percent").inner_text().strip("> %"))
        assert percent == pytest.approx(100 * result.probabilities[result.label], abs=0.11)
        assert card.locator(".scores tr").count() == len(expected.scores)
        assert card.locator(".heat").evaluate("image => image.decode().then(() => image.naturalWidth)") == 32
    assert last.locator(".reasons li").count()
    assert page.get_by_text("not a medical device").is_visible()
    assert all(address.startswith((url, "data:")) for address in asked)
    assert [text for text in complaints if "422" not in text] == []


def test_a_late_answer_never_lands_on_a_newer_picture(page, serving, png):
    page.goto(serving())
    delayed = []
    page.route("**/explain", lambda route: delayed.append(route), times=1)
    drop(page, {"same.png": png("mel")})
    page.get_by_text("Clear the answers").click()
    page.set_input_files("#files", {"name": "same.png", "mimeType": "image/png", "buffer": png("nv")})
    assert page.locator("article").count() == 1 and not page.locator(".verdict").count()
    delayed[0].continue_()
    (card,) = settled(page)
    assert hashlib.sha256(png("nv")).hexdigest()[:12] in card.inner_text()


def test_the_browser_lets_the_page_reach_no_other_origin(page, serving):
    page.goto(serving())
    blocked = """other => new Promise(resolve => {
        document.addEventListener("securitypolicyviolation", event => resolve(event.effectiveDirective));
        fetch(other, { mode: "no-cors" }).then(() => resolve("fetched"), () => setTimeout(resolve, 5000, "failed"));
    })"""
    assert page.evaluate(blocked, serving()) == "connect-src"


def test_it_asks_for_the_token(page, serving, png):
    page.goto(serving("a-token-for-the-tests"))
    drop(page, {"a.png": png()})
    assert "token is missing" in settled(page)[0].inner_text()
    page.fill("#token", "a-token-for-the-tests")
    page.press("#token", "Enter")
    page.get_by_text("passed its self-test").wait_for()
    drop(page, {"b.png": png()})
    page.locator("article:first-child .verdict").wait_for()
    assert not page.locator("#sign-in").is_visible()
