"""The content of a site's replies in readable form, for a dry run. It is never sent or stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbeat.data.description.quantiles import Histogram
from fedbeat.data.description.questions import answer
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.population import Population
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.protocol import DESCRIPTION_STAGE, METRICS, SUM_REQUEST, Call
from fedbeat.privacy.masks import MASKED
from fedbeat.privacy.options import Privacy
from fedbeat.sites.record import LINE_WIDTH, Record, wrap
from fedbeat.sites.reply_summary import CLEAR, meaning_of, name_protection
from fedbeat.sites.wire import sanitize

# Of a longer list of numbers, or of a task's tensors, only this many are shown.
MAX_SHOWN = 10
MAX_NAMES_SHOWN = 1000
HEADINGS = {
    "clear": "IN THE CLEAR: the coordinator reads this as it is",
    "masked": "MASKED: this site's part, which can be read only as a total with all others'",
    "noised": "NOISED: this site's part, shown here before its noise",
}
# What the questions that describe the data ask for, other than those about categories and numbers.
QUESTIONS = {
    "count_unusual": "rows that have a value, and rows with another value than the usual one",
    "count_unlisted": "rows with a gap or with a category that is not named",
    "count_tokens": "texts that hold each word, by its hash, so a guessed word can be tested",
}


class Transcript(Record):
    """A record that also keeps the first value of each field, as it is before any mask or noise."""

    def __init__(self, run_dir: Path, site: str, population: Callable[[], Population]) -> None:
        super().__init__(run_dir, site, None)
        self._population = population
        self._privacy = Privacy()
        # By protection, by title and by field.
        self._fields: dict[str, dict[str, dict[str, str]]] = {name: {} for name in HEADINGS}

    def add(self, order: Message, call: Call | None, reply: Message, guard: Guard | None) -> None:
        super().add(order, call, reply, guard)
        if guard:
            guard.on_result, self._privacy = self._add_protected, guard.terms.privacy
        if name_protection(call, reply, guard) != CLEAR:
            return
        if question := order.scalars.get("question"):
            self._add_counts("clear", question, reply.scalars["counts"])
        else:
            self._add_reply("clear", _title_of(call) if call else order.scalars["verb"], reply)

    def paragraphs(self) -> Iterator[str]:
        for protection, by_title in self._fields.items():
            lines = [HEADINGS[protection], "-" * LINE_WIDTH]
            if protection == "noised" and self._privacy.secure:
                lines[0] += " and its mask"
            for title, fields in by_title.items():
                lines.append(wrap(title))
                lines += [wrap(f"{name}: {text}", "    ") for name, text in fields.items()]
            if by_title:
                yield "\n".join(lines)

    def _add_protected(self, call: Call, message: Message, result: Message) -> None:
        """Keep the parts of a task's result that the guard goes on to mask or noise."""
        if self._privacy.epsilon:
            if call.noise:
                self._add_reply("noised", _title_of(call), Message(result.tensors))
        elif call.stage == DESCRIPTION_STAGE and "question" in message.scalars:
            self._add_counts("masked", message.scalars["question"], result.scalars)
        else:
            is_sparse = "sparse" in message.scalars.get(SUM_REQUEST, {})
            scalars = result.scalars if is_sparse else {METRICS: result.scalars.get(METRICS)}
            tensors = result.tensors if call.step == MASKED else {}
            self._add_reply("masked", _title_of(call), Message(tensors, scalars))

    def _add_reply(self, protection: str, title: str, reply: Message) -> None:
        for name, tensor in reply.tensors.items():
            field, fields = name.removeprefix("asked/"), self._fields[protection].get(title, {})
            if len(fields) >= MAX_SHOWN and field not in fields:
                self._keep(protection, title, "…", "more tensors")
            elif tensor.numel():
                values = _format_list(tensor.flatten()[:MAX_SHOWN].tolist(), tensor.numel())
                self._keep(protection, title, field, values)
        for name, value in reply.scalars.items():
            if text := _format(value):
                self._keep(protection, title, "metrics" if name == METRICS else name, text)

    def _add_counts(
        self, protection: str, question: Mapping[str, Any], counts: Mapping[str, Any]
    ) -> None:
        """Keep an answer about the data, with names for its hashes and values for its bins."""
        task = question["task"]
        if task == "count_categories":
            self._add_categories(protection, question["salt"], counts)
        elif task == "count_numbers":
            title = "numbers: each bin by the value at its edge, with its count of rows"
            for column, origin in question["origins"].items():
                name = f"{column}, more finely around {origin:g}" if origin else column
                bins = _format_bins(Histogram.of(counts[column], origin))
                self._keep(protection, title, name, bins)
        elif task == "count_outcomes":
            self._add_outcomes(protection, question["origin"], counts)
        elif task == "count_tokens":
            shown = [f"#{token} ({count})" for token, count in list(counts.items())[:MAX_SHOWN]]
            self._keep(protection, QUESTIONS[task], "words", _format_list(shown, len(counts)))
        elif task != "name_categories":  # Which are named depends on the real partners' rows.
            self._add_reply(protection, QUESTIONS.get(task, task), Message(scalars=counts))

    def _add_outcomes(self, protection: str, origin: float, counts: Mapping[str, Any]) -> None:
        title = "outcomes: each bin by its edge, or each time rounded up, with its count of rows"
        for name, by_key in counts.items():
            if name == "values":
                field = f"values, more finely around {origin:g}" if origin else name
                self._keep(protection, title, field, _format_bins(Histogram.of(by_key, origin)))
            else:
                shown = [f"{key} ({count:,})" for key, count in list(by_key.items())[:MAX_SHOWN]]
                self._keep(protection, title, name, _format_list(shown, len(by_key)))

    def _add_categories(self, protection: str, salt: str, by_hash: Mapping[str, Any]) -> None:
        question = {"task": "name_categories", "hashes": by_hash, "salt": salt}
        titles = {
            True: "categories that are named, with their counts of rows",
            False: "categories that are counted under a hash, and named only if the other sites' "
            f"rows bring them to {MIN_COUNT}",
        }
        for column, counts in answer(self._population(), self.site, question).items():
            for is_common, title in titles.items():
                names = [
                    f"{name} ({count:,})"
                    for name, count in counts.items()
                    if (count >= MIN_COUNT) == is_common
                ]
                if names:
                    self._keep(protection, title, column, ", ".join(names))

    def _keep(self, protection: str, title: str, field: str, text: str) -> None:
        fields = self._fields[protection].setdefault(title, {})
        fields.setdefault(sanitize(field), "".join(filter(str.isprintable, text)))


def _title_of(call: Call) -> str:
    meaning = meaning_of(call)
    return f"{call.stage}, {call.task}" + (f": {meaning}" if meaning else "")


def _format_bins(histogram: Histogram) -> str:
    """List the bins. Of many, the lowest and the highest are shown, since those are the rarest."""
    pairs = zip(histogram.edges + histogram.origin, histogram.counts, strict=True)
    bins = [f"{edge:.10g} ({count:,})" for edge, count in pairs]
    if len(bins) > MAX_SHOWN:
        half = MAX_SHOWN // 2
        bins[half:-half] = [f"… {len(bins) - 2 * half} more …"]
    return ", ".join(bins + [f"gaps ({histogram.gaps:,})"] * bool(histogram.gaps))


def _format(value: Any) -> str:
    """Write nested plain data on one line. What is empty or None gives no text."""
    if isinstance(value, Mapping):
        entries = ((name, _format(entry)) for name, entry in value.items())
        text = ", ".join(f"{name}: {entry}" for name, entry in entries if entry)
        return text and f"({text})"
    if hasattr(value, "tolist"):
        return _format(value.tolist())
    if isinstance(value, list | tuple):
        is_names = all(isinstance(entry, str) for entry in value)
        text = _format_list(value[: MAX_NAMES_SHOWN if is_names else MAX_SHOWN], len(value))
        return text and f"[{text}]"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_list(shown: Sequence[Any], length: int) -> str:
    rest = [f"… {length - len(shown):,} more"] * (length > len(shown))
    return ", ".join([*filter(None, map(_format, shown)), *rest])
