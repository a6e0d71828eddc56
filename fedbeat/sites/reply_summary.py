"""One line of a site's record: what a reply holds and how it is protected, read off the reply."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.protocol import METRICS, SUM_REQUEST, TALLY, Call
from fedbeat.privacy.masks import MASKED
from fedbeat.sites.wire import sanitize

MAX_TENSORS_LISTED = 6
CLEAR, EMPTY, PUBLIC_KEYS = "IN THE CLEAR", "empty", "public keys, with nothing of the data"
# What tasks send, by "task" or "stage: task".
# `record.txt` shows one reply of each task, so a meaning must cover all of the task's replies.
_SURE_COUNTS = "if labels are corrected, counts of labels against the predictions that are sure"
MEANINGS = {
    "classes": "which classes or tags occur",
    "size": "the number of rows or groups",
    "magnitudes": "how many of each column's values are of each magnitude",
    "outcomes": "counts of the outcome's values, or of its events and censored times, in bins",
    "offsets": "the sum of each column",
    "distances": "the sum of each column's distances from its centre",
    "account": "the number of rows, and the columns' names and types",
    "count_values": (
        "counts of values and outcomes in bins, of hashed names and words, and of common names"
    ),
    "count_terms": "in how many texts each hashed term occurs",
    "count_labels": "the count of each label",
    "slope": "the sum of the rows' gradients",
    "try_temperatures": "sums of the model's confidence less its hits",
    "sum_calibration": "counts of errors in bins, or sums of gradients or of tags and predictions",
    "calibrate: sum_up": (
        "counts of rows by their prediction and by their error, interval of time or tags, all in "
        "bins; for a number, how likely it is that labels are off by each factor; for checked "
        "tags, how many were missing"
    ),
    "rough: sum_up": "as `learners` does, for the quick model that outcomes are screened by",
    "screen: weigh": "that model's loss, and sums of the rows' gradients and of their products",
    "screen: sum_up": (
        "counts of rows by their prediction and their error, in bins, and how likely it is that "
        "labels are off by each factor"
    ),
    "screen: mend": "how many labels are taken to be wrong",
    "blend: sum_errors": "histograms of the size of the model's errors, by bins of each input",
    "train": "what training on the rows made of the model",
    "class_losses": (
        "which labels occur, and the model's mean loss on the rows of each, even if that is one row"
    ),
    "collaborate: score": (
        "this site's network's outputs on public samples and, in RHFL, its loss on the site's rows"
    ),
    "retrain: score": "this site's network's outputs on public samples",
    "collaborate: count": _SURE_COUNTS,
    "collaborate: learn": _SURE_COUNTS,
    TALLY: (
        "the round's metrics: sums of losses, errors and hits, counts by class or in bins of the "
        "prediction and the outcome, and any estimate of T"
    ),
    "learners: sum_up": (
        "at first, sums of the inputs' products or, for texts, in how many each hashed term "
        "occurs, and for trees the labels' counts or sum, and the count of each input's values on "
        "a fine grid; then, for each fold, sums of the rows' losses, gradients and Hessians, for "
        "trees by node and by bucket of an input"
    ),
    "count_rows": (
        "the number of gaps in each column, of rows without one, and of rows that are used: in "
        "all, with each category, and with another number than the median"
    ),
    "sum_likelihoods": (
        "the sums of the rows' log-likelihoods, gradients and Hessians, at coefficients that the "
        "coordinator chooses; they can show a row that alone has some category or pair of "
        "categories, a lone event, and any row that extreme coefficients pick out"
    ),
    "conclude": (
        "the sums of the rows' log-likelihoods, gradients and Hessians at the estimate and, with "
        "groups, of the products of the groups' gradients, which can show a group if there are few"
    ),
    "sum_classes": (
        "for each label, its count and the sum of its rows' inputs or of a network's logits, and "
        "the sum of all their squares"
    ),
    "vote": "whether this site's labels agree with the others' model, or how far they do not",
    "vote_secretly": (
        "whether this site's labels contradict the others' model, roughly how strongly, and if so "
        "whether it insists on them"
    ),
    "blend: weigh": (
        "the blend's loss, and sums of the rows' gradients and of their products, for its weights "
        "and, with classes, for T, the matrix of how labels go wrong"
    ),
    "blend: sum_up": "for each fold, sums of the rows' losses, gradients and Hessians through T",
    "checks: sum_up": "for each fold, sums of the checked rows' losses, gradients and Hessians",
    "checks: validate": "the loss of the checked rows, under several settings",
    "checks: count_words": "in how many checked texts each hashed term occurs",
    "checks: search": (
        "for each category, common word and cut of a number, how many checked rows have it, and "
        "rounded sums of how surprising their verdicts were"
    ),
    "relearn: sum_up": "as `learners` does, for beliefs in place of labels",
    "reblend: weigh": "the blend's loss, and sums of the rows' gradients and of their products",
    "reblend: hand_over": "zeros",
    "assess: sum_up": "sums of how often the model is believed to be right, and is by the checks",
    "blend: count": "how often each predicted class meets each label",
    "blend: hand_over": (
        "zeros or, with evidence of wrong labels, the number of labels, how many of them are "
        "likely wrong, and how often each likely true class meets each label"
    ),
}


def summarize_reply(
    order: Message, call: Call | None, reply: Message, guard: Guard | None
) -> dict[str, Any]:
    """Return the columns of `sent.csv` after the time. `call` is None unless this is a task."""
    return {
        "kind": sanitize(_name_kind(order, call)),
        "round": call.round if call else "",
        "protection": name_protection(call, reply, guard),
        "bytes": reply.nbytes,
        "content": sanitize("; ".join(_describe_content(order, call, reply))),
    }


def meaning_of(call: Call) -> str | None:
    return MEANINGS.get(f"{call.stage}: {call.task}") or MEANINGS.get(call.task)


def _name_kind(order: Message, call: Call | None) -> str:
    if call is None:
        return str(order.scalars.get("verb"))
    is_key_exchange = call.step not in ("", MASKED)
    return f"secure sum: {call.step}" if is_key_exchange else f"{call.stage}: {call.task}"


def name_protection(call: Call | None, reply: Message, guard: Guard | None) -> str:
    if not (reply.tensors or any(reply.scalars.values())):
        return EMPTY
    if call and call.step and "content" in reply.scalars:
        return PUBLIC_KEYS
    if not (call and guard and reply.tensors):
        return CLEAR
    protections = {"noised": guard.terms.privacy.epsilon, "masked": call.step == MASKED}
    return " and ".join(name for name, applies in protections.items() if applies) or CLEAR


def _describe_content(order: Message, call: Call | None, reply: Message) -> Iterator[str]:
    if "counts" in reply.scalars and not call:  # Its keys are hashes and bins by the thousand.
        yield MEANINGS["count_values"]
        return
    meaning = call and meaning_of(call)
    if meaning and reply.tensors:
        yield meaning
    tensors = {name: tensor for name, tensor in reply.tensors.items() if tensor.numel()}
    if len(tensors) > MAX_TENSORS_LISTED:
        numbers = sum(tensor.numel() for tensor in tensors.values())
        yield f"{len(tensors)} tensors with {numbers:,} numbers"
    else:
        for name, tensor in tensors.items():
            yield f"{name}: {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    if tensors and call and isinstance(request := order.scalars["own"].get(SUM_REQUEST), dict):
        yield f"which encode {_list_summands(call, request)}"
    for name, value in reply.scalars.items():
        if value and name != "content":
            yield _describe_scalar(name, value)


def _list_summands(call: Call, request: Mapping[str, Any]) -> str:
    """Name what the coordinator asked to have packed into a private sum."""
    tensor_names = list(request.get("like", ()))
    names = ["the weights' change"] if call.weights else []
    names += tensor_names[:MAX_TENSORS_LISTED]
    if len(tensor_names) > MAX_TENSORS_LISTED:
        names.append(f"{len(tensor_names) - MAX_TENSORS_LISTED} more tensors")
    names += [name.lstrip("_") for name in request.get("numbers", ())]
    return ", ".join(names) or "names and their totals"


def _describe_scalar(name: str, value: Any) -> str:
    """Name a scalar and, if it is a dict, its keys. An account's `sums` are listed one by one."""
    title = "metrics" if name == METRICS else name.lstrip("_")
    if not isinstance(value, dict):
        return title
    keys = []
    for key, entry in value.items():
        keys += list(entry) if key == "sums" and name != METRICS else [key]
    return f"{title} ({', '.join(keys)})"
