"""A site's data, loaded with the options that the coordinator sets for all sites."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fedbeat.data.description import Description
from fedbeat.data.description.exchange import describe_shared, format_of, summarize_client
from fedbeat.data.description.questions import answer
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load, read_labelled
from fedbeat.data.population import Population
from fedbeat.data.readers.checks import require_classes
from fedbeat.data.source import Source
from fedbeat.data.study.declared import StudySchema
from fedbeat.data.study.schema_file import read_schema
from fedbeat.data.verdicts.history import History
from fedbeat.errors import require
from fedbeat.federation.message import Message
from fedbeat.federation.private.coverage import restrict_for_privacy
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.trainer import StageTrainer
from fedbeat.settings import differences, plain
from fedbeat.sites.column_consent import require_no_withheld_column
from fedbeat.sites.consent import (
    object_unless,
    require_affordable,
    require_matching_format,
    require_same_guarantee,
)
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.terms import SHARED_DATA_OPTIONS, strings_in
from fedbeat.sites.wire import sanitize

# A schema's names appear in a site's messages, so they may hold nothing that steers a terminal.
TERMINAL_CODE = re.compile("[\\x1b\\x9b\\x9d]")


class LoadedData(NamedTuple):
    options: FederatedData
    seed: int
    population: Population


class SiteData:
    """Keeps the data loaded across reconnections. Methods get a `guard` in a private run.

    Attributes:
        study_options: The site's own options, with the coordinator's schema.
        site_options: Those, with the run's kind of outcome.
    """

    def __init__(
        self,
        site_options: FederatedData,
        folder: SiteFolder,
        make_trainer: Callable[[], StageTrainer],
        init_from: str | None,
    ) -> None:
        self.site_options = self.study_options = self._given_options = site_options
        self.loaded: LoadedData | None = None
        self._has_tried_schema = False
        self._folder = folder
        self._make_trainer = make_trainer
        self._history = History.of(folder.path, init_from=init_from)

    def adopt_schema(self, content: object, has_epsilon: bool) -> None:
        """Add the coordinator's schema to the site's options, unless the site has its own copy."""
        # As text it would be a path, and the coordinator may not have a file read here.
        is_sound = isinstance(content, dict | None)
        is_sound &= not any(map(TERMINAL_CODE.search, strings_in(content)))
        object_unless(is_sound, "The coordinator's schema is malformed.")
        given, name = self._given_options, self._folder.name
        if not isinstance(content, dict):
            self.study_options = given
        elif given.schema is not None:
            _require_same_schema(given.study, read_schema(content))
        elif (adopted := replace(given, schema=content)).schema != self.study_options.schema:
            if has_epsilon:
                adopted.study.require_public()
                # Whether the file fits is an answer without noise, so the site gives only one.
                object_unless(
                    not self._has_tried_schema,
                    "The coordinator's schema has changed. Under ε, join anew to accept that.",
                )
            self._has_tried_schema = True
            source = read_labelled(adopted, site=name)
            require_no_withheld_column(given, adopted, source, name)
            if source.target == "classes" and source.labels is not None and not adopted.classes:
                # Only the site itself may say that rare numbers are classes, which are named.
                require_classes(source, is_certain=given.target == "classes", is_site=True)
            self.study_options = adopted

    def describe(self, order: Message, guard: Guard | None) -> Message:
        """Load the data, unless it is loaded with these options, and return the site's account."""
        terms, seed = order.scalars, int(order.scalars["seed"])
        privacy = guard.terms.privacy if guard else None
        options = restrict_for_privacy(self._merge_options(order), privacy, {})
        has_epsilon = bool(privacy and privacy.epsilon)
        if has_epsilon:
            object_unless(
                not terms.get("categorical"), "Under ε, only this site types its columns."
            )
            require_same_guarantee(self.site_options, terms["data"], terms["has_groups"])
        if self.loaded is None or (self.loaded.options, self.loaded.seed) != (options, seed):
            is_resumed = self._folder.belongs_to(str(terms["id"]))
            self._history = replace(self._history, keeps_schema=is_resumed)
            loaded = self._load(options, seed)
            if guard and has_epsilon:
                is_exact = not is_resumed or self._folder.description["allows_exact_bound"]
                is_plain_auto = terms["is_plain_auto"]
                require_affordable(guard, options, loaded.population, is_plain_auto, is_exact)
            self.loaded = loaded
        population = self.loaded.population
        shared = describe_shared(population, anywhere=True)
        if privacy:
            data_format = format_of(population) if has_epsilon else None
            return Message(scalars={"shared": shared, "format": data_format})
        account = summarize_client(population, self._folder.name)
        fingerprint = population.fingerprint["data.source"]
        return Message(scalars={"account": account, "shared": shared, "fingerprint": fingerprint})

    def count(self, order: Message) -> Message:
        assert self.loaded is not None
        counts = answer(self.loaded.population, self._folder.name, order.scalars["question"])
        return Message(scalars={"counts": counts})

    def apply_description(
        self, brief: Message, guard: Guard | None
    ) -> tuple[LoadedData, Description]:
        """Return the data to train on, and the agreed description with this site's own readers."""
        assert self.loaded is not None
        options, seed, population = self.loaded
        local = {
            name: plain(getattr(population, name)) for name in ("tokenizer", "encoder", "rules")
        }
        description = Description.from_plain({**brief.scalars["description"], **local})
        if guard and guard.terms.privacy.epsilon:
            require_matching_format(description, population)
            is_resumed = self._folder.belongs_to(str(brief.scalars["id"]))
            object_unless(
                is_resumed or not guard.ledger.has_dropped_replies(),
                "This site's folder is that of another run. Resume that, or give a new --run_dir.",
            )
        ordered = _order_columns_beside_text(options, population.source, description)
        return (self.loaded if ordered == options else self._load(ordered, seed)), description

    def _merge_options(self, order: Message) -> FederatedData:
        """Return the site's options, with those that the coordinator sets in their place."""
        terms, local = order.scalars, self.site_options.as_plain()
        object_unless(
            terms["has_encoder"] == bool(local["encoder"]),
            "Either all or none of the coordinator and the sites must have --data.encoder.",
        )
        shared = {name: terms["data"][name] for name in SHARED_DATA_OPTIONS}
        shared["text"] = {**shared["text"], "glove": local["text"]["glove"]}
        if agreed := terms.get("categorical"):
            records = read_labelled(self.site_options, site=self._folder.name).records
            object_unless(
                set(agreed) <= {column.name for column in (records.columns if records else ())},
                "The coordinator asks for categories of a column that is no feature at this site.",
            )
            shared["categorical"] = list(dict.fromkeys([*(local["categorical"] or ()), *agreed]))
        if "public" in terms and not local["public"]:
            path = self._folder.save_public_data(terms["public"], order.tensors["public"])
            shared["public"] = str(path)
        return FederatedData.from_plain({**local, **shared})

    def _load(self, options: FederatedData, seed: int) -> LoadedData:
        device = self._make_trainer().fabric.device
        population = load(options, seed, self._folder.name, device, self._history)
        return LoadedData(options, seed, population)


def _require_same_schema(own: StudySchema, theirs: StudySchema) -> None:
    theirs = replace(theirs, inferred=own.inferred, public=own.public)
    changes = list(differences(own.as_written(), theirs.as_written()))
    if list(own.columns) != list(theirs.columns) and not changes:
        changes = ["the order of the columns"]
    require(
        not changes,
        f"The coordinator's schema differs from this site's: {sanitize('; '.join(changes))}. Get "
        "its file, or leave out --data.schema to accept what it sends.",
    )


def _order_columns_beside_text(
    options: FederatedData, source: Source, description: Description
) -> FederatedData:
    """Return the options with the features listed, if this site's file has them in another order.

    These cells become part of the text, so their order decides its tokens and its pairs of words.
    A table of features alone needs none of this, since its columns are laid out by name.
    """
    agreed_order = [column.name for column in description.beside_text]
    records = source.beside_text
    if records is None or agreed_order == [column.name for column in records.columns]:
        return options
    text_column = next(name for name in options.layout.names("text") if name in source.roles)
    return replace(options, features=[text_column, *agreed_order])
