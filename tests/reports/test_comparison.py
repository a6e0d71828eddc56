import csv
import json
from pathlib import Path

import pytest

from fedbeat.files import write_csv
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.scores import Entry
from fedbeat.reports.table_formats import to_latex, to_markdown, write_tables
from fedbeat.runs.run import FORMAT_VERSION

STAMP = {"format_version": FORMAT_VERSION}


def comparison(accuracies):
    entries = []
    for number, (method, by_seed) in enumerate(accuracies.items()):
        for seed, accuracy in enumerate(by_seed):
            path = Path(f"{number}-{seed}")
            path.mkdir()
            stages = {
                "train": {"test_accuracy": accuracy, "clients": {}},
                "control": {"test_accuracy": 0.01, "clients": {}},
            }
            summary = {
                "finished": accuracy is not None,
                "yardsticks": ["control"],
                "stages": stages,
            }
            (path / "summary.json").write_text(json.dumps({**STAMP, **summary}))
            data = {"clients": {}, "description": {"classes": ["a", "b"], "client_tests": False}}
            (path / "data.json").write_text(json.dumps({**STAMP, **data}))
            entries.append(Entry(method, "", seed, path, is_bound=method == "bound"))
    return Comparison("results up", entries)


def test_differences_are_paired_by_seed_and_a_bound_is_no_rival():
    results = comparison({"a": [0.5, 0.7, 0.9], "b": [0.49, 0.68, 0.87], "bound": [1, 1, 1]})
    scores = results.scores()
    assert vars(scores["a"].value) == pytest.approx({"mean": 0.7, "deviation": 0.2, "seeds": 3})
    assert vars(scores["a"].lead) == pytest.approx({"mean": 0.02, "deviation": 0.01, "seeds": 3})
    assert [score.rival for score in scores.values()] == ["b", "a", "a"]
    assert "| a | **70.0 ± 20.0** |" in to_markdown(results.tables())
    assert "| b | −2.0 ± 1.0 to a |" in to_markdown(results.tables())
    assert r"a & \textbf{70.0 $\pm$ 20.0} \\" in to_latex(results.tables())


def test_a_missing_seed_is_shown_and_left_out_of_the_pairs():
    results = comparison({"a": [0.5, 0.7, 0.9], "b": [None, 0.6, 0.6]})
    assert results.scores()["b"].lead.mean == pytest.approx(-0.2)
    assert "60.0 ± 0.0 (2 of 3)" in to_markdown(results.tables())


def test_names_stay_text_in_every_format():
    results = comparison({r"=1+1 | <b> \input{x} 5%_": [0.5]})
    write_tables(results, Path())
    assert r"=1+1 \| \<b\> \\input{x} 5%\_" in Path("table.md").read_text()
    assert r"\textbackslash{}input\{x\} 5\%\_" in Path("table.tex").read_text()
    for name in ("table.csv", "runs.csv"):
        (row,) = csv.DictReader(Path(name).read_text().splitlines())
        assert row["method"].startswith("'=1+1")


def test_formulas_get_an_apostrophe_and_numbers_do_not():
    kept, marked = ["-1", "+2.5", "-1e-3", "a=b", ""], ["=A1", "-1+1", "@x", " =1", "\tx", "+"]
    write_csv(Path("cells.csv"), [{"n": 1, "cell": cell} for cell in kept + marked])
    cells = [row["cell"] for row in csv.DictReader(Path("cells.csv").read_text().splitlines())]
    assert cells == kept + [f"'{cell}" for cell in marked]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (r"Ours_2, $\tau_{1} = \frac{1}{2}$", r"Ours\_2, $\tau_{1} = \frac{1}{2}$"),
        ("$5 or $6", r"\$5 or \$6"),
        (r"$\text{\input x}$", r"\$\textbackslash{}text\{\textbackslash{}input x\}\$"),
        (r"$\text{^^5c}$", r"\$\textbackslash{}text\{\textasciicircum{}"),
        ("$a{$", r"\$a\{\$"),
    ],
)
def test_a_harmless_formula_in_a_methods_name_is_typeset(name, written):
    assert f"    {written}" in to_latex(comparison({name: [0.5]}).tables())
