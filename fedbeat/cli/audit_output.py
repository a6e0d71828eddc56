"""Writing an audit, and printing its findings."""

import argparse
import shlex
from collections.abc import Mapping
from dataclasses import asdict

from fedbeat.errors import require, require_at_least, require_between
from fedbeat.inference.run_data import stored_data_options
from fedbeat.reports import wrong_labels
from fedbeat.reports.gallery import MAX_SUSPECTS
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN
from fedbeat.reports.terminal import MAX_CLASSES_SHOWN, print_table, warn_outside_guarantee
from fedbeat.review.audit import SUSPECTS_ON_A_PAGE, Audit, audit
from fedbeat.review.findings import Finding

HEADINGS = ("labels", "disputed by the model", "checked", "wrong")
MAX_MISTAKES_SHOWN, MAX_IMPOSSIBLE_SHOWN = 3, 10


def run_audit(args: argparse.Namespace) -> None:
    is_page, output = args.output.suffix.lower() == ".html", args.output
    require(None in (args.budget, args.count), "Give either --budget or --count, not both.")
    require_at_least("--budget", args.budget, 1)
    for flag, count in (("--count", args.count), ("--budget", args.budget if is_page else None)):
        if count is not None:
            require_between(flag, count, 1, MAX_SUSPECTS)
    result = audit(args.run, stored_data_options(args.run, args.source))
    if is_page:
        result.write_page(output, args.count or SUSPECTS_ON_A_PAGE, args.overwrite, args.budget)
        advice = f"Wrote {output}, which holds private samples. Open it in a browser."
    else:
        result.write(output, args.with_inputs == "true", args.overwrite, args.budget)
        advice = _advice_for_table(result, args)
    _print_findings(result, has_budget=bool(args.budget))
    print(advice)
    warn_outside_guarantee(args.run, "The audit")


def _advice_for_table(result: Audit, args: argparse.Namespace) -> str:
    if args.budget:
        advice = (
            f"Wrote {len(result.draw(args.budget)):,} rows to check to {args.output}. From the "
            f"top, write under `corrected` {result.notation.advice}, also where the label is "
            "right. You may stop anywhere."
        )
    else:
        advice = (
            f"Wrote {len(result.rows):,} labels to {args.output}, most suspect first. Under "
            f"`corrected`, write {result.notation.advice}, as far as you check."
        )
    options = ["--init_from", str(args.run.path), "--data.corrections", str(args.output)]
    command = "join ..." if args.run.data["role"] == "site" else "fit"
    return f"{advice} Then:\n  fedbeat {command} {shlex.join(options)} --run_dir NEW"


def _print_findings(result: Audit, has_budget: bool) -> None:
    if (findings := result.findings) is None:
        return
    noisiest = sorted(findings.clients, key=lambda name: -result.noise_rates[name])
    noisiest = noisiest[:MAX_CLIENTS_SHOWN]
    rows = [[_client_title(result, name), *_cells(findings.clients[name])] for name in noisiest]
    print_table(["client", *HEADINGS], rows)
    if findings.classes:
        print_table(["label", *HEADINGS], _class_rows(findings.classes))
    _print_impossible(result)
    for text in result.miscodings.values():
        print(text)
    for name in noisiest[:MAX_MISTAKES_SHOWN] if result.is_calibrated else ():
        if mistake := result.commonest_mistake(name):
            print("Client {0} most often labels '{2}' where it is '{1}'.".format(name, *mistake))
    overall = findings.overall
    if overall.wrong.estimate is not None:
        counts = overall.labels, overall.checked, overall.found
        print(wrong_labels.describe_checks(asdict(overall.wrong), *counts))
    else:
        # Disputes bound the share of wrong classes, but not of numbers that are a little off.
        run, disputed = result.run, result.disputed_unseen if findings.classes else (None, 0)
        *sentences, command = wrong_labels.describe_unchecked(run, str(run.path), *disputed)
        print(*sentences, *([] if has_budget else [command]), sep="\n")
    if not findings.classes:
        print(
            "The scores rank the labels. The model disputes those that score above 0.5, and its "
            f"own errors are among them: {sum(result.worth_checking.values()):,}."
        )
    elif not result.is_calibrated:
        print(
            "The scores rank the labels. They are calibrated only after a run has learnt from "
            "drawn checks, on this very data."
        )
    _print_votes(result)
    if result.disputed_shares is not None:
        trained_rate, held_out_rate = result.disputed_shares
        print(
            f"The model has trained on most of these labels, and may have learnt wrong ones. It "
            f"disputes {trained_rate:.1%} of those, and {held_out_rate:.1%} of the held-out ones."
        )


def _print_impossible(result: Audit) -> None:
    if reasons := list(result.impossible.items()):
        print(f"Labels that seem impossible: {len(reasons):,}. The column `impossible` says why.")
    for where, reason in reasons[:MAX_IMPOSSIBLE_SHOWN]:
        print(f"  {where}: {reason}")


def _print_votes(result: Audit) -> None:
    if (votes := result.votes) is None:
        return
    noisiest = sorted(votes.annotators.items(), key=lambda pair: -pair[1].wrong_share)
    rows = [[name, f"{count:,}", f"{share:.0%}"] for name, (count, share) in noisiest]
    if rows:
        print_table(["annotator", "votes", "likely wrong"], rows[:MAX_CLIENTS_SHOWN])
    contested = int(votes.is_contested.sum())
    print(
        f"{contested:,} rows are votes on an item that has several, and each item has one "
        f"suggestion. At least {votes.fewest_wrong:,} labels are wrong, since they disagree."
    )


def _class_rows(classes: Mapping[str, Finding]) -> list[list[str]]:
    worst = sorted(
        classes, key=lambda name: -(classes[name].wrong.estimate or classes[name].disputed)
    )
    return [[name, *_cells(classes[name])] for name in worst[:MAX_CLASSES_SHOWN]]


def _cells(finding: Finding) -> list[str]:
    wrong = wrong_labels.format_share(asdict(finding.wrong))
    return [f"{finding.labels:,}", f"{finding.disputed:.0%}", f"{finding.checked:,}", wrong]


def _client_title(result: Audit, name: str) -> str:
    return f"{name} (outvoted)" if name in result.outvoted else name
