"""Record what the installed fedbeat stores, for later releases to be tested against.

    python -m tests.releases.record

First list the version in `archives.RUNS_BY_RELEASE`. This writes `<version>.tar.xz`, with run
folders on made-up data, their predictions and their audits. An archive that exists keeps its
files, and gains only what it lacks. Reviews are made on the real page, which needs Chromium.
"""

import csv
import shutil
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import fedbeat as fb
from tests.own import read_rows, write_rows
from tests.releases.archives import LEDGER, RUNS_BY_RELEASE, archive_of, pack, unpack
from tests.releases.commands import (
    INTERRUPTED,
    ONE_THREAD,
    audited,
    federate,
    predictions,
    run,
    stop,
)
from tests.releases.sources import SITES, write_sources

PLANS = {
    "JointTransition": ("warmup", "joint"),
    "FedBeat": ("warmup", "estimate", "correct"),
    "FedMD": ("public", "private", "collaborate"),
}


def short(method):
    rounds = (f"--method.{plan}.rounds 2" for plan in PLANS[method])
    return " ".join([f"--method {method}", *rounds])


TABLE = "--data.source patients.csv"
TEXTS = "--data.source reviews.csv --data.clients 2"
SMALL_MLP = "--network MLP --network.hidden [8]"
UNMASKED = "--trainer.privacy.secure false"  # No sum can hide a single site.
STEPS = f"--trainer.server_optimizer adam --trainer.compress int8 {SMALL_MLP}"
DECLARED = '--data.classes ["=ill","-1"] --data.categorical [ward]'
JPEGS = f"--data.source jpegs --data.image_size 8 {short('JointTransition')} {SMALL_MLP}"
# By run folder: the flags of `fit`, and the input to predict.
FITS = {
    "table": (TABLE, "new.csv"),
    "text": (f"{TEXTS} {short('JointTransition')}", "reviews.csv"),
    "image": (f"--data.source photos {short('FedBeat')} --method.ensemble 2", "photos"),
    "fedmd": (f"{TABLE} --data.public_share 0.25 {SMALL_MLP} {short('FedMD')}", "patients.csv"),
    "stopped": (f"{TABLE} --data.test patients.csv", "new.csv"),
    "terms": (TEXTS, "reviews.csv"),
    "trees": (f"{TABLE} --method BoostedTrees", "new.csv"),
    "steps": (f"{TABLE} {short('JointTransition')} {STEPS}", "new.csv"),
    "secure": (f"{TABLE} {short('JointTransition')} --trainer.privacy.secure true", "new.csv"),
    "epsilon": (f"{TABLE} {DECLARED} --trainer.privacy.epsilon 8", "new.csv"),
    "excel": ("--data.source patients.xlsx", "patients.xlsx"),
    "excel-formats": ("--data.source formats.xlsx", "formats.xlsx"),
    "json": ("--data.source patients.json", "patients.json"),
    "jpeg": (JPEGS, "jpegs"),
    "parts": ("--data.source by-part", "by-part/north/test.csv"),
    "shards": ("--data.source by-shard", "new.csv"),
    "many-classes": ("--data.source classes.csv --method.trees false", "new-classes.csv"),
    "stopped-blend": (TABLE, "new.csv"),
    "stopped-late": ("--data.source patients.json", "patients.json"),
    "visits": ("--data.source visits.csv", "visits.csv"),
    "stopped-visits": ("--data.source visits.csv", "visits.csv"),
    "stopped-notes": ("--data.source notes.csv --data.clients 2", "notes.csv"),
    "anonymous": ("--data.source anonymous.csv", "new.csv"),
    "number": ("--data.source number.csv --data.target number", "new.csv"),
    "stopped-number": ("--data.source number.csv --data.target number", "new.csv"),
    "survival": ("--data.source survival.csv --data.target survival", "new.csv"),
    "labels": ("--data.source labels.csv --data.target labels", "new.csv"),
    "glm": (f"{TABLE} --method GLM", "patients.csv"),
    "study": (
        "--data.source units.csv --data.schema study.yaml --data.mapping mappings",
        "units.csv",
    ),
}
# These are stopped in the middle of a stage: after so many rounds, in all or of that stage.
STOPS = {
    **dict.fromkeys(("trees", "steps", "secure"), stop(1)),
    **dict.fromkeys(("stopped", "stopped-visits", "stopped-notes"), stop(3)),
    "stopped-number": stop(1, "learners"),
    "stopped-blend": stop(1, "blend"),
    "stopped-late": stop(2, "blend"),
}
# By run folder: the run whose labels were reviewed, in the audit's sheet or on its page.
REVIEWS = {
    "sheet-by-id": "table",
    "page-by-id": "table",
    "sheet-by-row": "anonymous",
    "page-by-row": "anonymous",
    "page-by-file": "jpeg",
}
# The verdicts on the most suspect labels, as the page's keys: accept, confirm and drop.
VERDICTS = "aacadaca"

PATIENT_SITES = {site: f"--data.source {site}.csv" for site in SITES}
VISIT_SITES = {site: f"--data.source visits-{site}.csv" for site in SITES}
SPENT, LIMIT = 2, 2.5
PATIENT_CLASSES, VISIT_CLASSES = '--data.classes ["=ill","-1"]', '--data.classes ["ill","well"]'
GROUPED = f"{VISIT_CLASSES} --data.group_column patient"
# By a site's folder: its source, its other flags, and the coordinator's. All share one ledger.
SPENDERS = {
    "spent-north": ("north.csv", "--data.categorical [ward]", PATIENT_CLASSES),
    "spent-south": ("visits-south.csv", f"{GROUPED} --data.categorical [diagnosis]", GROUPED),
    "spending-east": ("east.csv", "--data.categorical [ward]", PATIENT_CLASSES),
}
COMPARISON = """
data: {source: patients.csv, test_share: 0.2}
network: {class_path: MLP, init_args: {hidden: []}}
methods:
  FedAvg: {method: FedAvg, method.train.rounds: 2}
  GCE: {method: GCE, method.train.rounds: 2}
seeds: [1, 2]
"""


@contextmanager
def in_a_copy():
    """Work in a copy of the working directory, so that the stored folders stay as they are."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(".", copy, dirs_exist_ok=True)
        with chdir(copy):
            yield


def record_fit(name, flags, inputs):
    run(f"fit {flags} {ONE_THREAD} {STOPS.get(name, '')} --run_dir {name}", INTERRUPTED)
    assert fb.Run(name).summary["finished"] != (name in STOPS), name
    return {"flags": flags, "input": inputs}


def review_in_sheet(reviewed_run, path):
    run(f"audit {reviewed_run} --output {path}")
    rows = read_rows(path)
    for row, key in zip(rows, VERDICTS, strict=False):
        row["corrected"] = {"a": row["suggested"], "c": row["label"], "d": "drop"}[key]
    write_rows(path, rows)


def review_on_page(reviewed_run, path):
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page_path = Path(folder, "review.html")
        run(f"audit {reviewed_run} --output {page_path}")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        page.goto(page_path.as_uri())
        for key in VERDICTS:
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(path)


def record_reviewed(name):
    """A sheet's verdicts go into a fresh run, and a page's into an update of the reviewed one."""
    reviewed_run, review = REVIEWS[name], f"{name}.csv"
    flags, inputs = FITS[reviewed_run]
    if name.startswith("sheet"):
        review_in_sheet(reviewed_run, review)
    else:
        review_on_page(reviewed_run, review)
        flags = f"--init_from {reviewed_run}"
    return record_fit(name, f"{flags} --data.corrections {review}", inputs)


def record_checked():
    """Give each of 60 drawn rows the class that follows from its dose, and learn from that."""
    run("audit table --budget 60 --with_inputs true --output checked.csv")
    rows = read_rows("checked.csv")
    for row in rows:
        row["corrected"] = "-1" if float(row["dose"]) > 120 else "=ill"
    write_rows("checked.csv", rows)
    return record_fit("checked", "--init_from table --data.corrections checked.csv", "new.csv")


def spend(name, coordinator_flags="", status=0, shared=UNMASKED):
    """Let one site with a limit take part in a run of ε = `SPENT`."""
    prefix, site = name.split("-")
    source, flags, declared = SPENDERS[name]
    limits = f"--ledger {LEDGER} --trainer.privacy.epsilon {LIMIT}"
    site_flags = f"--name {site} --data.source {source} {flags} {limits} {shared}"
    asked = f"{declared} --trainer.privacy.epsilon {SPENT} {coordinator_flags} {shared}"
    federate(f"{prefix}-", {site: site_flags}, asked, status)


def record_folder(name):
    """Write one run's folder, and return its flags and the input that it is to predict."""
    if name in FITS:
        return record_fit(name, *FITS[name])
    if name in REVIEWS:
        return record_reviewed(name)
    if name == "checked":
        return record_checked()
    if name == "adapted":
        shutil.copytree("table", "adapted")
        run("adapt adapted")
    elif name == "north":
        federate("", PATIENT_SITES)
        federate("stopped-", PATIENT_SITES, stop(3), INTERRUPTED)
    elif name == "visits-north":
        federate("visits-", VISIT_SITES, stop(3), INTERRUPTED)
        return {"input": "visits.csv"}
    elif name == "spending-east":
        spend(name, stop(3), INTERRUPTED)
    else:
        spend(name)
        shutil.rmtree("spent-coordinator")
        return {"input": SPENDERS[name][0]}
    return {"input": "new.csv"}


def record_results(name, inputs):
    """Return what a run predicts and how it scores its labels, once it is finished."""
    if name == "spending-east":
        return {}  # The noise that it has yet to add is secret.
    with in_a_copy():
        if name in STOPS:
            run(f"fit {ONE_THREAD} --run_dir {name}")
        elif name == "visits-north":
            federate("visits-", VISIT_SITES)
        client = "north" if name == "adapted" else None
        return {"gives": predictions(name, inputs, client), "audit": audited(name)}


def header_of(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return next(csv.reader(file))


def record_outputs():
    """Write a comparison and a reviewed audit, and return the columns of every written table."""
    Path("comparison.yaml").write_text(COMPARISON)
    run("compare --config comparison.yaml --run_dir comparison --workers 1")
    run("predict table --input patients.csv --output predictions.csv")
    run("audit table --output audit.csv")
    rows = read_rows("audit.csv")
    for row in rows[:5]:
        row["corrected"] = row["suggested"]
    rows[5]["corrected"] = "drop"
    write_rows("reviewed.csv", rows)
    tables = ("predictions", "audit", "table/metrics", "comparison/table", "comparison/runs")
    return {name: header_of(f"{name}.csv") for name in tables}


def record(release):
    """Add to the release's archive what it lacks, by way of the empty working directory."""
    expected = unpack(release) if archive_of(release).exists() else {"runs": {}}
    runs = expected["runs"]
    if set(RUNS_BY_RELEASE[release]) - set(runs):
        with tempfile.TemporaryDirectory() as sources:
            with chdir(sources):
                write_sources()
            for source in Path(sources).iterdir():
                if not Path(source.name).exists():
                    shutil.move(source, source.name)
    for name in RUNS_BY_RELEASE[release]:
        stored = runs.get(name) or record_folder(name)
        runs[name] = record_results(name, stored["input"]) | stored
    if "columns" not in expected:
        expected["columns"] = record_outputs()
    pack(release, expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        record(fb.__version__)
