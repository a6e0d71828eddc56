"""`audit`, and its findings for the terminal."""

import argparse
from collections import Counter

from fedbeat.errors import require_between
from fedbeat.inference.loading import moved_data
from fedbeat.reports.gallery import MAX_SUSPECTS
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.reports.terminal import MAX_CLASSES_SHOWN, print_table, warn_outside_guarantee
from fedbeat.review.audit import Audit, audit
from fedbeat.review.findings import ClientFinding


def run_audit(given: argparse.Namespace) -> None:
    require_between("--count", given.count, 1, MAX_SUSPECTS)
    found = audit(given.run, moved_data(given.run, given.source))
    if given.output.suffix.lower() == ".html":
        found.write_page(given.output, given.count, given.overwrite)
        advice = f"Wrote {given.output}, which holds private samples. Open it in a browser."
    else:
        found.write(given.output, given.with_inputs == "true", given.overwrite)
        advice = (
            f"Wrote {len(found.rows):,} labels to {given.output}, most suspect first. Fill in the "
            f"column `corrected`, and train again with --data.corrections {given.output}"
        )
    _print_findings(found)
    print(advice)
    warn_outside_guarantee(given.run, "The audit")


def _print_findings(found: Audit) -> None:
    noisiest = sorted(found.clients, key=lambda name: -found.noise_rates[name])
    print_table(
        ["client", "labels", "to check", "estimated noise rate", "range", "commonest mistake"],
        (
            _client_row(name, found.noise_rates[name], found.clients[name])
            for name in noisiest[:MAX_CLIENTS_SHOWN]
        ),
    )
    labels, to_check = Counter(row["label"] for row in found.rows), Counter(found.worth_checking)
    if total := to_check.total():
        rows = to_check.most_common(MAX_CLASSES_SHOWN)
        print_table(
            ["label", "labels", "to check"], ([c, f"{labels[c]:,}", f"{n:,}"] for c, n in rows)
        )
    print(
        f"Labels more likely wrong than right, and so worth checking: {total:,}. A surprising "
        "outcome is not a wrong label: where classes overlap, a model disputes sound labels too. "
        "A range runs from what there is evidence for up to all that the model disputes."
    )
    if found.memorising is not None:
        seen, unseen = found.memorising
        print(
            f"The model has trained on most of these labels, and may have learnt wrong ones. It "
            f"disputes {seen:.1%} of those, and {unseen:.1%} of the held-out ones."
        )


def _client_row(name: str, rate: float, own: ClientFinding) -> list[str]:
    habit = "labels {1} where it is {0}".format(*own.habit) if own.habit else ""
    counts = f"{own.labels:,}", f"{own.worth_checking:,}"
    span = f"{own.low:.0%} to {own.high:.0%}"
    return [name + " (outvoted)" * own.is_outvoted, *counts, f"{rate:.1%}", span, habit]
