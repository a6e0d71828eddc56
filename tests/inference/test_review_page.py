"""The review page. The trial in a browser needs Chromium on the PATH."""

import codecs
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load
from tests.own import read_rows, write_photos, write_rows
from tests.runs import fit

HOSTILE = '</script><img src=x onerror="document.title=1">, "{{ 1 }}"\n=1+1'
CLASSES = ["=bad", "good, <b>", "so-sö"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def reviewed_run(count):
    labels = np.random.default_rng(0).choice(CLASSES, count)
    rows = [
        {"id": f"={at}", "client": f"<c{at % 2}>", "text": f"{HOSTILE} {at}", "label": label}
        for at, label in enumerate(labels)
    ]
    write_rows("d.csv", rows)
    fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData("d.csv"), run_dir="r")


def content_of(page):
    return json.loads(re.search(r'id="content">(.*?)</script>', Path(page).read_text())[1])


def test_the_page_holds_the_top_suspects_as_text_and_needs_nothing_else(cli):
    reviewed_run(40)
    assert cli("audit r --output review.html --count 7")[0] == 0
    page, suspects = Path("review.html").read_text(), content_of("review.html")["suspects"]
    assert page.count("</script>") == 2 and "://" not in page and "private data" in page
    assert [each["row"] for each in suspects] == [each["row"] for each in fb.audit("r").rows[:7]]
    assert all(each["text"] == f"{HOSTILE} {each['row']}" for each in suspects)
    assert all(each["suggested"] != each["label"] for each in suspects)


def test_images_are_inside_the_page():
    write_photos("photos")
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData("photos", clients=2))
    fb.audit(run).write_page("review.html")
    first = content_of("review.html")["suspects"][0]
    assert first["image"].startswith("data:image/png") and ".png · row" in first["name"]


@pytest.mark.slow
def test_a_review_of_a_thousand_suspects_survives_a_new_page_and_is_read_back():
    from playwright.sync_api import sync_playwright

    reviewed_run(1200)
    fb.audit("r").write_page("review.html")
    suspects, errors = content_of("review.html")["suspects"], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page()
        page.on("pageerror", errors.append)
        page.goto(Path("review.html").absolute().as_uri())
        assert page.locator("article").count() == 1000 and not page.locator("main img").count()
        assert page.locator(".sample").first.text_content() == suspects[0]["text"]
        for key in ("a", "c", "d", "d", "u", "r", "End", "Enter"):
            page.keyboard.press(key)
        page.reload()
        assert page.locator("#progress").text_content() == "4 of 1000 reviewed"
        write_rows("d.csv", read_rows("d.csv")[::-1])
        fb.audit("r").write_page("review.html")
        page.reload()
        decided = page.locator("article.done .sample").all_text_contents()
        assert sorted(decided) == sorted(suspect["text"] for suspect in suspects[:4])
        write_rows("d.csv", read_rows("d.csv")[::-1])
        fb.audit("r").write_page("review.html")
        page.reload()
        page.select_option("#client", "<c1>")
        page.select_option("#label", label=CLASSES[0])
        wanted = [each for each in suspects if (each["client"], each["label"]) == ("<c1>", 0)]
        assert page.locator("article:visible").count() == len(wanted)
        page.keyboard.press("c")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as("corrections.csv")
        assert not errors and page.title() == "Review labels · fedbeat"
    population = load(fb.FederatedData("d.csv", corrections="corrections.csv", holdout=0), 0)
    labels = dict(
        zip(population.pooled.rows.tolist(), population.pooled.labels.tolist(), strict=True)
    )
    expected = [suspects[0]["suggested"], suspects[1]["label"], None, 2]
    assert [labels.get(each["row"]) for each in suspects[:4]] == expected
    filtered = next(each for each in wanted if each not in suspects[:4])
    assert population.is_checked[filtered["row"]] and population.is_checked.sum() == 5
    lines = read_rows("corrections.csv")
    assert all(line["id"].startswith("'=") and line["fingerprint"] for line in lines)
    assert Path("corrections.csv").read_bytes().startswith(codecs.BOM_UTF8)
