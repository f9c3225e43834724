"""The what-if page and the page of routes, in Chromium."""

import contextlib
import json
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from samples import customers, trained
from serving import STORED

import glassfold as gf

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

TAG, LEFT = "</script><img src=x onerror=alert(1)>", "<b>left</b>"
RULE = {"name": "<i>The young</i> stay", "always": "stayed", "where": "age<30"}
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-sync"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium")
    flags = [f"--{flag}" for flag in [*QUIET.split(), "disable-component-update"]]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def data():
    table = customers()[["spend", "colour", "age", "churn"]].rename(columns={"spend": TAG})
    return table.replace({"left": LEFT, "red": TAG})


@pytest.fixture(scope="module")
def model(data):
    return trained(data, "churn", net="forest", claims=[RULE])


@pytest.fixture(scope="module")
def url(model):
    with model.serve(port=0, wait=False) as service:
        yield service.url


@contextlib.contextmanager
def opened(browser, url):
    """A page, which must fetch only from the service, and break no rule of its policy."""
    page, faults = browser.new_page(), []
    page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
    expect(page.locator("#verdict")).to_have_attribute("aria-busy", "false")
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser, url):
    with opened(browser, url) as page:
        yield page


def box(page, name):
    return page.get_by_label(name, exact=True)


def shown_row(page):
    cells = {name: box(page, name).input_value() for name in (TAG, "colour", "age")}
    return {name: text if name == "colour" else float(text) for name, text in cells.items()}


def assert_shows_what_predict_gives(page, model):
    expect(page.locator("#verdict")).to_have_attribute("aria-busy", "false")
    answer = model.predict([shown_row(page)], reasons=5).to_dict()
    assert page.inner_text("#decision") == answer["predictions"][0]
    percent = float(page.inner_text("#detail").split()[-1].removesuffix("%"))
    assert percent == pytest.approx(100 * max(answer["probabilities"][0]), abs=0.1)
    reasons = [reason["feature"] for reason in answer["reasons"][0]]
    assert page.locator("#reasons th").all_inner_texts() == reasons
    return answer["predictions"][0]


def test_an_edit_shows_the_decision_and_its_reasons_with_names_as_text(page, model, data):
    box(page, "colour").select_option(TAG)
    decisions = []
    for spend in "130", "70":
        box(page, TAG).fill(spend)
        decisions.append(assert_shows_what_predict_gives(page, model))
    assert decisions == [LEFT, "stayed"]
    assert page.locator("main img, #decision b, #claims i").count() == 0
    page.locator("[type=range]").first.fill("140")
    assert assert_shows_what_predict_gives(page, model) == LEFT and shown_row(page)[TAG] == 140
    page.click("#reset")
    assert shown_row(page) not in data.drop(columns="churn").to_dict("records")


def test_it_says_whether_the_domain_and_each_claim_cover_the_row(page):
    for age, domain, claim in [
        ("25", "Inside", ": covers this row"),
        ("45", "Inside", ": does not cover this row"),
        ("5", "Outside the proved domain, in age", ": does not cover this row"),
    ]:
        box(page, "age").fill(age)
        expect(page.locator("#verdict")).to_have_attribute("aria-busy", "false")
        assert page.inner_text("#domain").startswith(domain)
        assert page.inner_text("#claims") == f"{RULE['name']} (where age<30){claim}"
    expect(box(page, "age")).to_have_attribute("aria-invalid", "true")
    box(page, "age").fill("1e40")
    expect(page.locator("#error")).to_contain_text("too large")
    expect(page.locator("#reasons")).to_be_hidden()


def test_by_keyboard_a_column_is_kept_and_the_change_is_made(page, model):
    before = assert_shows_what_predict_gives(page, model)
    start = shown_row(page)
    box(page, TAG).focus()
    for key in "Tab", "Space":
        page.keyboard.press(key)
    expect(page.locator("#apply")).to_be_visible()
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "apply":
            break
    page.keyboard.press("Enter")
    assert assert_shows_what_predict_gives(page, model) != before
    assert shown_row(page)[TAG] == start[TAG]
    for name in "colour", "age":
        box(page, f"keep {name}").check()
    expect(page.locator("#change")).to_contain_text("Nothing would")


def test_a_late_answer_is_never_shown_for_a_newer_row(page, model):
    held = []

    def next_held():
        while not held:
            page.wait_for_timeout(20)
        return held.pop()

    page.route("**/what-if", lambda route: held.append(route))
    box(page, "age").fill("5")
    late = next_held()
    box(page, "age").fill("50")
    late.continue_()
    newer = next_held()
    assert page.inner_text("#domain").startswith("Inside")
    expect(page.locator("#verdict")).to_have_attribute("aria-busy", "true")
    newer.continue_()
    assert_shows_what_predict_gives(page, model)


def test_a_row_is_pasted_on_a_narrow_screen(page):
    page.set_viewport_size({"width": 320, "height": 560})
    page.get_by_text("Paste a row").click()
    row = {TAG: 91.5, "colour": "green", "age": 33}
    for text in json.dumps(row), f"AGE\tcolour\t{TAG}\r\n33\tgreen\t91.5\r\n":
        page.click("#reset")
        page.fill("#pasted", text)
        page.click("#paste")
        assert shown_row(page) == row
        expect(page.locator("#domain")).to_contain_text("in colour")
    expect(page.locator("#decision")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.fill("#pasted", '{"age": 1}')
    page.click("#paste")
    assert "lacks" in page.inner_text("#paste-said") and shown_row(page) == row


def test_the_page_of_routes_sends_its_example(page):
    page.get_by_role("link", name="Routes").click()
    expect(page.locator("textarea").first).not_to_have_value("")
    assert TAG in page.inner_text("main") and page.locator("main img").count() == 0
    page.get_by_role("button", name="Send").first.click()
    expect(page.locator("pre").first).to_contain_text('"checksum"')


def test_a_page_of_another_site_is_refused(browser, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        form = f'<form method="post" action="{url}/predict" enctype="text/plain"><button></form>'
        page.set_content(form)
        with page.expect_response(f"{url}/predict") as sent:
            page.click("button")
        assert sent.value.status == 403
        page.close()
        other.shutdown()


def test_a_quantity_has_an_interval_and_a_range_to_reach_and_may_be_undecided(browser):
    model = gf.Model.load(STORED / "table-ensemble.gf")
    with (
        model.serve(port=0, strict=True, wait=False) as service,
        opened(browser, service.url) as page,
    ):
        assert "90% interval" in page.inner_text("#detail")
        assert float(page.input_value("#low")) > float(page.inner_text("#decision"))
        page.fill("#low", "-1e6")
        expect(page.locator("#change")).to_contain_text("already meets")
        page.locator(".field input:not([type])").first.fill("")
        expect(page.locator("#decision")).to_have_text("No decision")
