"""The commands, programs and configs in the docs run as they are written."""

import re
import runpy
import shlex
import shutil
import sys
import tomllib
import types
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest

from fedbeat.cli.comparison_file import ComparisonFile
from fedbeat.cli.experiment import Experiment
from tests.hospitals import write_hospitals
from tests.own import write_patients, write_rows
from tests.runs import ROOT
from tests.study_files import paste_mappings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its commands take hours, and their configs are tested cut down.
SLOW = "results.md"


@pytest.fixture(autouse=True)
def _own_files():
    write_patients("patients.csv", count=60)
    write_rows("new.csv", [{"dose": 99, "age": 30, "ward": "A"}])
    write_hospitals(Path("hospitals"))
    shutil.copy("hospitals/va.csv", "new_patients.csv")
    write_rows("corrections.csv", [{"id": "c0-3", "corrected": "yes"}])


def write_tutorial_files():
    shutil.rmtree("hospitals")
    runpy.run_path(str(ROOT / "examples/hospitals.py"), run_name="__main__")


def blocks(language, name=None):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = [(page, pattern.findall(page.read_text())) for page in PAGES if page.name != SLOW]
    found = [(page, own) for page, own in found if name in (None, page.name)]
    return [pytest.param(each, id=page.name) for page, own in found for each in own]


@pytest.mark.parametrize("program", blocks("python"))
@pytest.mark.slow
def test_a_program_runs_and_prints(program, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    exec(program, vars(sys.modules["example"]))
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", sorted({b.id for b in blocks("bash")}))
@pytest.mark.slow
def test_a_pages_commands_succeed_in_order(page, cli):
    script = "".join(each.values[0] for each in blocks("bash") if each.id == page)
    if page == "README.md":
        Path("patients.csv").unlink()
        Path("new.csv").unlink()
        runpy.run_path(str(ROOT / "examples/patients.py"), run_name="__main__")
    if page == "tutorial.md":
        write_tutorial_files()
        paste_mappings((ROOT / "docs" / page).read_text())
        write_rows("corrections.csv", [{"id": "N003", "corrected": "yes"}])
    for line in script.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program != "make":
            status, _, error = cli(*arguments)
            assert (program, status) == ("fedbeat", 0), error


def test_the_tutorial_shows_the_message_that_its_files_get(cli):
    write_tutorial_files()
    command, _, shown = blocks("console", "tutorial.md")[0].values[0].partition("\n")
    status, _, error = cli(command.removeprefix("$ fedbeat "))
    assert (status, error.split()) == (2, shown.split())


@pytest.mark.parametrize("config", [b for b in blocks("yaml") if b.values[0].startswith("data:")])
def test_a_config_is_valid(config):
    Path("example.yaml").write_text(config)
    _, data, _ = Experiment(["--config", "example.yaml"]).parts
    assert data.source == "digits"


@pytest.mark.parametrize("file", [b for b in blocks("yaml") if "\nmethods:" in b.values[0]])
def test_a_comparison_file_is_valid(file):
    Path("example.yaml").write_text(file)
    cells = [Experiment(f).parts for f in ComparisonFile.read(Path("example.yaml")).flags.values()]
    assert len({repr(cell) for cell in cells}) == len(cells) > 1


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}


def test_the_pages_that_programs_and_configs_name_exist():
    patterns = ("fedbeat/**/*.py", "benchmarks/**/*.py", "configs/**/*.yaml", "deploy/*")
    source = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    pages = {f"docs/{page.name}" for page in PAGES}
    assert set(re.findall(r"docs/[\w-]+\.md", source)) <= pages


def test_the_claims_of_privacy_name_tests_that_exist():
    page = (ROOT / "docs/privacy.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert set(re.findall(r"`(test_\w+)`", page)) <= set(re.findall(r"def (test_\w+)", source))
    claims = re.search(r"^\|---.*\n((\|.*\n)+)", page, re.MULTILINE)[1].splitlines()
    assert all("`test_" in claim for claim in claims)


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (own for name, own in project["optional-dependencies"].items() if name != "dev")
    declared = {
        re.match(r"[\w-]+", each)[0].lower() for each in chain(project["dependencies"], *extras)
    }
    source = "\n".join(path.read_text() for path in ROOT.glob("fedbeat/**/*.py"))
    lines = re.findall(
        r"^ *(?:import (\w+)[\w. ]*$|from (\w+)[\w.]* import )", source, re.MULTILINE
    )
    providers = packages_distributions()
    for module in {*chain(*lines)} - {"", "fedbeat", *sys.stdlib_module_names}:
        assert declared & {each.lower().replace("_", "-") for each in providers[module]}, module
