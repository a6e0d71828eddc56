"""The review page. The trials in a browser need Chromium on the PATH."""

import base64
import codecs
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.inference.run_data import load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.review.page import write_review_page
from tests.own import read_rows, write_rows
from tests.pages import QUIET
from tests.runs import fit

HOSTILE = '</script><img src=x onerror="document.title=1">, "{{ 1 }}"\n=1+1'
CLASSES = ["=bad", "good, <b>", "so-sö"]
CLIENTS = ["<basel>", "cleveland"]
NO_STORAGE = "Object.defineProperty(window, 'localStorage', { get() { throw new Error() } })"
FILL_STORAGE = """() => {
  for (let size = 1 << 22, item = 0; size; item++)
    try { localStorage.setItem(item, "x".repeat(size)) } catch { size >>= 1 }
}"""


def train(source="d.csv", run_dir="r", **options):
    return fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData(source, **options), run_dir=run_dir)


def write_patients(classes=CLASSES, count=36):
    """Row n has the id n + 1, a dose of its own, and the clients and classes in turn."""
    rows = [
        {
            "id": row + 1,
            "client": CLIENTS[row % 2],
            "dose": 100.5 + row * 37 % 101,
            "<i>age": 20 + row * 7 % 31 if row % 5 else "",
            "label": classes[row % len(classes)],
        }
        for row in range(count)
    ]
    write_rows("d.csv", rows)


def write_page(rows=range(6), run_dir="r", is_drawn=False, **columns):
    """Write a page of these rows. It suggests the class after the label."""
    population = load_run_data(TrainedModel.of(run_dir))
    classes = population.classes
    next_class = dict(zip(classes, [*classes[1:], classes[0]], strict=True))
    lines = {line["row"]: line for line in fb.audit(run_dir).lines}
    to_check = [
        lines[row] | columns | {"suggested": next_class[lines[row]["label"]]} for row in rows
    ]
    earlier = [line for line in lines.values() if line["corrected"]]
    write_review_page(Path("p.html"), to_check, earlier, population, fb.Run(run_dir), is_drawn)
    return json.loads(re.search(r'id="content">(.*?)</script>', Path("p.html").read_text())[1])


def write_photos(size, **options):
    random = np.random.default_rng(0)
    for number in range(12):
        file = Path("photos", "ab"[number % 2], f"{number}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
            file, **options
        )


def image_bytes(card):
    return base64.b64decode(card["image"].partition(",")[2])


def test_the_page_needs_nothing_else_and_a_draw_holds_no_opinion():
    write_patients()
    train()
    first = write_page([5, 0])["cards"][0]
    assert (first["label"], first["suggested"]) == (CLASSES[2], CLASSES[0]) and "score" in first
    drawn = write_page([5, 0], is_drawn=True, chance=0.25, draw="first")["cards"]
    assert [card["name"] for card in drawn] == ["id 6 · row 5", "id 1 · row 0"]
    assert not any({"suggested", "score"} & card.keys() for card in drawn)
    page = Path("p.html").read_text()
    assert page.count("</script>") == 2 and "://" not in page and "private data" in page
    assert "fedbeat fit --init_from r --data.corrections corrections.csv --run_dir r-" in page


@pytest.mark.parametrize(
    ("classes", "keys"), [("012", "012"), (["-1", "1", "x"], "213"), ("abcdefghijk", "")]
)
def test_a_digit_never_stands_for_another_digit(classes, keys):
    write_patients(classes)
    train()
    assert "".join(entry["key"] for entry in write_page()["classes"]) == keys


def test_images_are_the_upright_originals_within_the_pages_size(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned by a quarter.
    write_photos((300, 200), exif=exif)
    train("photos", clients=2)
    assert Image.open(io.BytesIO(image_bytes(write_page()["cards"][0]))).size == (200, 300)
    monkeypatch.setattr("fedbeat.review.page.SAMPLES_SIZE", 30_000)
    sizes = [len(image_bytes(card)) for card in write_page()["cards"]]
    assert 15_000 < sum(sizes) <= 30_000


def test_a_text_that_is_too_long_for_the_page_says_so(monkeypatch):
    write_rows(
        "d.csv", [{"text": f"{n:02} " + "word " * 19 + "ok", "label": n % 2} for n in range(20)]
    )
    train(clients=2)
    monkeypatch.setattr("fedbeat.review.page.SAMPLES_SIZE", 7)
    assert write_page([3])["cards"][0]["text"] == "03 word… [93 more characters are not shown]"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def open_tab(browser):
    """Open p.html in a new tab of one browser profile. No script may fail."""
    context, errors = browser.new_context(has_touch=True), []
    context.set_default_timeout(10_000)

    def open_tab(script=""):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.add_init_script(script)
        page.goto(Path("p.html").absolute().as_uri())
        return page

    yield open_tab
    context.close()
    assert not errors


@pytest.fixture
def patients():
    write_patients()
    train()
    write_page()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def row_shown(page):
    return int(page.inner_text("#about").split()[-1]) if page.is_visible("#card") else None


def progress(page):
    return page.inner_text("#progress")


def saved_lines(page):
    with page.expect_download() as download:
        press(page, "s")
    download.value.save_as("corrections.csv")
    with Path("corrections.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def saved(page):
    """Save, and return what training then takes for each checked row: a class's number or None."""
    saved_lines(page)
    population = load(fb.FederatedData("d.csv", corrections="corrections.csv", holdout=0), 0)
    pooled = population.pooled
    labels = dict(zip(pooled.rows.tolist(), pooled.labels.tolist(), strict=True))
    return {row: labels.get(row) for row in population.checks.is_checked.nonzero()[:, 0].tolist()}


@pytest.mark.slow
def test_each_key_judges_the_row_on_the_screen_and_the_review_has_an_end(patients, open_tab):
    page = open_tab()
    assert page.inner_text("#run") == "r" and progress(page) == "0 of 6 checked"
    assert page.locator("#values th").all_inner_texts() == ["dose", "<i>age"]
    assert page.locator("#values td").all_inner_texts() == ["100.5", "missing"]
    press(page, "a ArrowRight d d u")
    assert row_shown(page) == 3
    page.reload()
    assert (row_shown(page), progress(page)) == (1, "2 of 6 checked")
    press(page, "c")
    assert row_shown(page) == 3
    press(page, "r Escape x Enter Space r s o Enter 1 c")
    assert row_shown(page) is None
    press(page, "d a 2 r")
    assert page.inner_text("#tally") == "2 labels right, 3 changed, 1 row dropped."
    assert saved(page) == {0: 1, 1: 1, 2: None, 3: 2, 4: 0, 5: 2}
    assert Path("corrections.csv").read_bytes().startswith(codecs.BOM_UTF8)


@pytest.mark.slow
def test_a_held_key_a_double_click_or_a_space_judges_no_further_row(patients, open_tab):
    page = open_tab()
    for _ in range(3):
        page.keyboard.down("c")
    page.keyboard.up("c")
    page.dblclick("text=Drop the row")
    press(page, "Space Enter Control+c")
    page.focus("#answers button")
    for _ in range(3):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    assert saved(page) == {0: 0, 1: None, 2: 2}


@pytest.mark.slow
def test_a_filter_takes_typing_has_an_end_and_hides_no_undo(patients, open_tab):
    page = open_tab()
    press(page, "d")
    page.click("#filter")
    page.keyboard.type("cleveland\n")
    assert progress(page) == "cleveland: 0 of 3 checked · 1 of 6 in all"
    press(page, "u")
    assert (row_shown(page), progress(page)) == (0, "0 of 6 checked")
    press(page, "f c Escape c c c d")
    assert page.inner_text("#end h2") == "No rows are left for cleveland"
    page.click("#unfilter")
    press(page, "f")
    page.select_option("#label-filter", CLASSES[2])
    press(page, "Escape a a")
    assert saved(page) == {1: 1, 2: 0, 3: 0, 5: 2}


@pytest.mark.slow
def test_a_draw_is_taken_in_order_and_keeps_its_columns(patients, open_tab):
    write_page([7, 2, 9], is_drawn=True, chance=0.0123456789, draw="d1", given=CLASSES[1])
    page = open_tab()
    press(page, "ArrowRight a")
    assert row_shown(page) == 7 and not re.search("suggested|likely|d1", page.inner_text("body"))
    press(page, "c 1 ArrowLeft ArrowLeft ArrowRight ArrowRight ArrowRight")
    assert (row_shown(page), progress(page)) == (9, "2 of 3 checked")
    lines = saved_lines(page)
    assert [(line["row"], line["corrected"]) for line in lines] == [
        ("7", CLASSES[1]),
        ("2", "'=bad"),
    ]
    cells = {(line["chance"], line["draw"], line["given"]) for line in lines}
    assert cells == {("0.0123456789", "d1", CLASSES[1])} and "--init_from r" in page.inner_text(
        "#saved"
    )
    press(page, "f")
    assert page.is_visible("#client-filter") and not page.is_visible("#label-filter")


@pytest.mark.slow
def test_verdicts_follow_their_rows_to_a_page_of_changed_data(patients, open_tab):
    page = open_tab()
    press(page, "a d c")
    rows = read_rows("d.csv")
    rows = [rows[0] | {"dose": 1.25}, *rows]
    write_rows("d.csv", [row | {"id": number} for number, row in enumerate(rows, 1)])
    write_page([0, 1, 2, 4])
    page.reload()
    assert (row_shown(page), progress(page)) == (0, "2 of 4 checked")
    assert "1 verdict." in page.inner_text("#elsewhere")
    press(page, "3")
    assert saved(page) == {0: 2, 1: 1, 2: None, 3: 2}

    write_rows("d.csv", [row | {"weight": 0.5 * len(row["id"])} for row in read_rows("d.csv")])
    train(run_dir="again")
    write_page(run_dir="again")
    page.reload()
    assert "4 verdicts on this data from another run, r." in page.inner_text("#other-run")
    page.click("#adopt")
    assert saved(page) == {0: 2, 1: 1, 2: None, 3: 2}


@pytest.mark.slow
def test_two_tabs_share_their_verdicts_and_undo_only_their_own(patients, open_tab):
    first, second = open_tab(), open_tab()
    press(first, "c c")
    second.wait_for_selector("text=2 of 6 checked")
    assert row_shown(second) == 0
    press(second, "d a")
    first.wait_for_selector("text=3 of 6 checked")
    press(first, "u u")
    assert saved(first) == {0: None, 2: 0}
    second.wait_for_selector("text=2 of 6 checked")
    second.evaluate("localStorage.clear()")
    assert saved(second) == {0: None, 2: 0}


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["full", "off"])
def test_without_storage_the_page_warns_and_keeps_its_verdicts(patients, open_tab, storage):
    page, questions = open_tab(NO_STORAGE if storage == "off" else ""), []
    page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.accept()))
    press(page, "c")
    if storage == "full":
        assert not page.is_visible("#unstored")
        page.evaluate(FILL_STORAGE)
    press(page, "d a u")
    page.reload()
    assert questions == ["beforeunload"] and page.is_visible("#unstored")
    assert saved(page) == {0: 0, 1: None}


@pytest.mark.slow
def test_earlier_verdicts_can_be_seen_and_changed(open_tab):
    write_patients()
    write_rows("first.csv", [{"row": row, "corrected": "drop"} for row in (8, 9)])
    train(corrections="first.csv")
    write_page()
    page = open_tab()
    press(page, "c c v")
    page.click("dialog button:has-text('row 9')")
    assert page.inner_text("#standing").strip() == "From an earlier review: Dropped"
    press(page, "2 v")
    page.click("dialog button:has-text('row 0')")
    page.click("#clear")
    assert progress(page) == "1 of 6 checked"
    assert saved(page) == {1: 1, 8: None, 9: 1}


@pytest.mark.slow
def test_users_text_stays_text_and_a_phone_shows_all_controls(open_tab):
    rows = [
        {"id": f"={row}", "text": f"{HOSTILE} {row}" + " long" * 900, "label": CLASSES[row % 3]}
        for row in range(30)
    ]
    write_rows("d.csv", [row | {"client": "<c>"} for row in rows])
    train()
    write_page()
    page = open_tab()
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.text_content("#text") == rows[0]["text"] and page.title() == "Check labels · r"
    page.eval_on_selector("#sample", "sample => sample.scrollTop = 500")
    for control in page.locator("#save, #undo, #progress, #answers button").all():
        box = control.bounding_box()
        assert 0 <= box["x"] <= 360 - box["width"] and 0 <= box["y"] <= 640 - box["height"]
    page.tap("text=The label is right")
    assert page.eval_on_selector("#sample", "sample => sample.scrollTop") == 0
    assert [(line["id"], line["corrected"]) for line in saved_lines(page)] == [("'=0", "'=bad")]


@pytest.mark.slow
def test_an_image_can_be_enlarged_and_no_key_judges_it_meanwhile(open_tab):
    write_photos((300, 200))
    train("photos", clients=2)
    write_page()
    page = open_tab()
    widths = [page.locator("#enlarge img").bounding_box()["width"]]
    for selector in ("#enlarge", ".viewer img"):
        page.click(selector)
        widths.append(page.locator(".viewer img").bounding_box()["width"])
    assert 300 < widths[0] < widths[1] < widths[2]
    press(page, "c Escape")
    assert progress(page) == "0 of 6 checked"


OTHER_OUTCOMES = {
    "number": (
        lambda row: {"label": row + 0.5},
        "c a 1 2 , 5 Enter r d Enter Escape 1 , 2 3 4 Enter Backspace Enter - 3 Enter d",
        "7",
        ["0.5", "7", "12.5", "1.23", "-3", "drop"],
    ),
    "survival": (
        lambda row: {"time": row + 1, "event": row % 2},
        "c a 9 Enter e Enter - 1 Enter Escape e 0 Enter d",
        "7 censored",
        ["1+", "7+", "9+", "4+", "0", "drop"],
    ),
    "labels": (
        lambda row: {"label": CLASSES[row % 3]},
        "c a 1 Enter 1 Enter r s o Enter Enter d",
        "so-sö",
        ["=bad", "so-sö", "=bad|so-sö", "|", "good, <b>|so-sö", "drop"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", OTHER_OUTCOMES)
def test_numbers_times_and_tags_are_corrected_by_keys(target, open_tab):
    cells, keys, suggested, outcomes = OTHER_OUTCOMES[target]
    write_rows("d.csv", [{"dose": row * 7 % 31 + 0.25, **cells(row)} for row in range(36)])
    options = {"target": target, "clients": 2, "classes": CLASSES if target == "labels" else None}
    run = train(**options)
    lines = {line["row"]: line for line in fb.audit(run).lines}
    to_check = [lines[row] | {"suggested": suggested} for row in range(6)]
    write_review_page(Path("p.html"), to_check, [], load_run_data(TrainedModel.of(run)), run)
    page = open_tab()
    press(page, keys)
    page.reload()
    assert progress(page) == "6 of 6 checked"
    saved_lines(page)
    population = load(fb.FederatedData("d.csv", corrections="corrections.csv", **options), 0)
    names = [*population.source.classes, "drop"]
    assert [names[position] for position in population.checks.labels[:6]] == outcomes
