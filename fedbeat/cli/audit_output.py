"""Writing an audit, and printing its findings."""

import argparse
from collections import Counter

from fedbeat.errors import require_between
from fedbeat.inference.run_data import stored_data_options
from fedbeat.reports.gallery import MAX_SUSPECTS
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.reports.terminal import MAX_CLASSES_SHOWN, print_table, warn_outside_guarantee
from fedbeat.review.audit import Audit, audit
from fedbeat.review.findings import ClientFinding


def run_audit(args: argparse.Namespace) -> None:
    require_between("--count", args.count, 1, MAX_SUSPECTS)
    result = audit(args.run, stored_data_options(args.run, args.source))
    if args.output.suffix.lower() == ".html":
        result.write_page(args.output, args.count, args.overwrite)
        advice = f"Wrote {args.output}, which holds private samples. Open it in a browser."
    else:
        result.write(args.output, args.with_inputs == "true", args.overwrite)
        advice = (
            f"Wrote {len(result.rows):,} labels to {args.output}, most suspect first. Fill in the "
            f"column `corrected`, and train again with --data.corrections {args.output}"
        )
    _print_findings(result)
    print(advice)
    warn_outside_guarantee(args.run, "The audit")


def _print_findings(result: Audit) -> None:
    noisiest = sorted(result.clients, key=lambda name: -result.noise_rates[name])
    print_table(
        ["client", "labels", "to check", "estimated noise rate", "range", "commonest mistake"],
        (
            _client_row(name, result.noise_rates[name], result.clients[name])
            for name in noisiest[:MAX_CLIENTS_SHOWN]
        ),
    )
    label_counts = Counter(row["label"] for row in result.rows)
    to_check = Counter(result.worth_checking)
    total = to_check.total()
    if total:
        rows = [
            [label, f"{label_counts[label]:,}", f"{count:,}"]
            for label, count in to_check.most_common(MAX_CLASSES_SHOWN)
        ]
        print_table(["label", "labels", "to check"], rows)
    print(
        f"Labels more likely wrong than right, and so worth checking: {total:,}. A surprising "
        "outcome is not a wrong label: where classes overlap, a model disputes sound labels too. "
        "A range runs from what there is evidence for up to all that the model disputes."
    )
    if result.disputed_shares is not None:
        trained_rate, held_out_rate = result.disputed_shares
        print(
            f"The model has trained on most of these labels, and may have learnt wrong ones. It "
            f"disputes {trained_rate:.1%} of those, and {held_out_rate:.1%} of the held-out ones."
        )


def _client_row(name: str, rate: float, finding: ClientFinding) -> list[str]:
    commonest_mistake = (
        "labels {1} where it is {0}".format(*finding.commonest_mistake)
        if finding.commonest_mistake
        else ""
    )
    counts = f"{finding.labels:,}", f"{finding.worth_checking:,}"
    span = f"{finding.low:.0%} to {finding.high:.0%}"
    title = f"{name} (outvoted)" if finding.is_outvoted else name
    return [title, *counts, f"{rate:.1%}", span, commonest_mistake]
