"""A site's replies to the coordinator's orders."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description.anomalies import log_anomalies
from fedbeat.data.description.overview import overview
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import read_labelled
from fedbeat.data.population import Population
from fedbeat.data.source import Source, encode
from fedbeat.data.study.differences import check_site
from fedbeat.data.study.totals import Totals
from fedbeat.data.trained_rows import save_trained_rows
from fedbeat.data.verdicts.history import save_verdicts
from fedbeat.errors import UserError, require
from fedbeat.federation.job import Job, config_of, stages_of
from fedbeat.federation.launching import launch
from fedbeat.federation.message import Message
from fedbeat.federation.private.coverage import require_covered_site
from fedbeat.federation.private.describing import DescriptionResponder
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.protocol import DESCRIPTION_STAGE, Call
from fedbeat.federation.stage import Method
from fedbeat.federation.tracking.progress import ProgressDisplay
from fedbeat.federation.trainer import StageTrainer
from fedbeat.federation.transport.weight_cache import WeightCache
from fedbeat.listing import format_list
from fedbeat.notices import Serious
from fedbeat.privacy.masks import MASKED
from fedbeat.privacy.options import Privacy
from fedbeat.settings import plain
from fedbeat.sites.consent import Consent, Objection, object_unless, require_same_partners
from fedbeat.sites.outcome_kind import SiteOutcome, require_no_disclosure, with_outcome_terms
from fedbeat.sites.record import Record
from fedbeat.sites.site_data import SiteData
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.site_worker import SiteWorker
from fedbeat.sites.terms import (
    SHARED_TRAINER_OPTIONS,
    ClassSpec,
    choose_method_and_network,
    require_trusted,
    strings_in,
)
from fedbeat.sites.transport import unpack_task
from fedbeat.sites.wire import sanitize, sanitize_lines, version

log = logging.getLogger(__name__)

BuildMethod = Callable[[ClassSpec, ClassSpec | None], tuple[Method, Blueprint | None]]


def introduce(
    data: FederatedData, name: str | None, limits: Privacy | None
) -> tuple[str, SiteOutcome]:
    """Return the site's name and outcome. A mistake in its data shows here, before it connects."""
    source = read_labelled(data, site=name)
    require(source.y.max() >= 0, f"No row of {source.name} has a label.")
    if limits and limits.epsilon:
        require_covered_site(data, source)
    return name or name_in_data(source), SiteOutcome(source.target, list(source.class_names))


def name_in_data(source: Source) -> str:
    """Return the one client that a site's data names."""
    values = encode(source.fields["client"])[1] if "client" in source.fields else ()
    names = list(filter(None, values))
    fault = f"several clients: {format_list(names)}" if names else "no column `client`"
    require(len(names) == 1, f"Give this site a --name. {source.name} has {fault}.")
    return names[0]


class Site:
    """Answers each order in its turn, and records every reply.

    Args:
        own_outcome: As the site's own options read it, or None if that needs the coordinator's.
        make_trainer: Makes the site's trainer, given the options that the coordinator sets.
        site_config: The `method` and `network` of the site's own config, as plain options.
        allowed: Class paths and files that the coordinator may name, besides those in that config.
        build_method: Instantiates a method and a network from their plain options.
        init_from: The site's folder of the run that is updated, whose verdicts carry over.

    Attributes:
        outcome: None while the run goes on, then True, or the error to end with.
    """

    def __init__(
        self,
        folder: SiteFolder,
        own_outcome: SiteOutcome | None,
        data: FederatedData,
        make_trainer: Callable[..., StageTrainer],
        site_config: Mapping[str, Any],
        allowed: Collection[str],
        build_method: BuildMethod,
        consent: Consent,
        init_from: str | None = None,
    ) -> None:
        self._folder = folder
        self._own_outcome = self._outcome_as_read = own_outcome
        self._data = SiteData(data, folder, make_trainer, init_from)
        self._make_trainer = make_trainer
        self._site_config = site_config
        self._allowed = {*allowed, *strings_in(site_config)}
        self._build_method = build_method
        self._consent = consent
        self.display: ProgressDisplay | None = None
        self._weights = WeightCache()
        self._options_as_read = data
        self._settled_names: list[str] = []
        self._is_greeted = False
        self._has_printed_overview = False
        self._privacy: Privacy | None = None
        self._guard: Guard | None = None
        self._worker: SiteWorker | None = None
        self.record = Record(folder.path, folder.name, data.group_column)
        self.record.description = folder.description
        self.outcome: bool | UserError | None = None

    def population(self) -> Population:
        """Return the site's data, which is loaded once the coordinator has asked about it."""
        assert self._data.loaded is not None
        return self._data.loaded.population

    def answer(self, order: Message) -> Message:
        """Return the reply to an order. Nothing leaves a site in any other way."""
        order = self._weights.restore(order)
        call = unpack_task(order)[0] if order.scalars.get("verb") == "task" else None
        reply = self._reply(order, call)
        self.record.add(order, call, reply, self._guard)
        if self.outcome is not None:
            self.record.write(self._guard)
        return reply

    def _reply(self, order: Message, call: Call | None) -> Message:
        verb = str(order.scalars.get("verb"))
        handler = self._available_handlers(call).get(verb)
        if handler is None:
            return Message(scalars={"mistake": f"It was asked for {verb} out of turn."})
        if call and call.step == MASKED and self._guard and self._guard.terms.privacy.secure:
            self._folder.keep_cohort(self._guard.terms.sites)
        try:
            reply = handler(order) or Message()
        except Objection as error:
            self.outcome = error
            return Message(scalars={"mistake": str(error)})
        except UserError as error:  # Its text may quote the data, so it stays here.
            self.outcome = error
            return Message(scalars={"mistake": "Its data or options are at fault. It says why."})
        if verb == "finish":
            self.outcome = True
        return reply

    def _available_handlers(
        self, call: Call | None
    ) -> dict[str, Callable[[Message], Message | None]]:
        """Return the handler of each verb whose earlier steps have happened."""
        handlers: dict[str, Callable[[Message], Message | None]] = {
            "hello": self._hello,
            "dismiss": self._dismiss,
        }
        if self._is_greeted:
            handlers["outcome"] = self._settle_outcome
        if self._privacy:
            handlers["enlist"] = self._enlist
        if self._is_greeted and (self._guard or not self._privacy):
            handlers["describe"] = self._describe
        if self._data.loaded:
            handlers["brief"] = self._brief
            if not self._privacy:
                handlers["count"] = self._data.count
        if self._worker:
            handlers["result"] = self._worker.store_result
            handlers["finish"] = self._worker.finish
        if call and call.stage == DESCRIPTION_STAGE:
            if self._guard:
                handlers["task"] = self._describe_privately
        elif self._worker:
            handlers["task"] = self._worker.run_task
        return handlers

    def _hello(self, order: Message) -> Message:
        their_version = sanitize(order.scalars.get("version"))
        if their_version != version():
            self.outcome = UserError(
                f"The coordinator runs {their_version}, and this site runs {version()}. "
                "Install the same."
            )
        privacy = Privacy.of(order.scalars.get("privacy"))
        self._consent.accept_run(order.scalars.get("id"), privacy)
        found_kind = None
        if self.outcome is None:
            self._data.adopt_schema(order.scalars.get("schema"), bool(privacy and privacy.epsilon))
            found_kind = self._find_kind(order.scalars, privacy)
        is_news = privacy != self._privacy or not self._is_greeted
        if is_news and not (privacy and privacy.secure):
            log.warning(
                Serious("This run has no secure sums: the coordinator reads this site's replies.")
            )
        if privacy != self._privacy:
            self._start_over(guard=None)
        self._is_greeted = True
        self._privacy = privacy
        self.record.is_unprotected = privacy is None and self.outcome is None
        return Message(
            scalars={
                "version": version(),
                "name": self._folder.name,
                "token": self._folder.token,
                "target": order.scalars.get("target") or found_kind or "classes",
                "has_public": self._data.site_options.public is not None,
            }
        )

    def _find_kind(self, terms: Mapping[str, Any], privacy: Privacy | None) -> str | None:
        """Return the kind that the data shows. None leaves doubtful numbers to the other sites."""
        try:
            return self._read_by(terms, privacy).kind
        except UserError as error:
            if terms.get("target") or isinstance(error, Objection):
                raise
            try:
                self._read_by({"target": "number"}, privacy)
            except UserError:
                raise error from None
        return None

    def _read_by(self, terms: Mapping[str, Any], privacy: Privacy | None) -> SiteOutcome:
        """Read the data by the coordinator's schema and outcome, before anything of it is sent."""
        options = self._data.site_options = with_outcome_terms(self._data.study_options, terms)
        if options != self._options_as_read or self._outcome_as_read is None:
            if options.schema != self._options_as_read.schema:
                log.info("The coordinator has a schema. This site's data is checked against it.")
            self._start_over(self._guard)
            outcome = introduce(options, self._folder.name, privacy)[1]
            if not options.classes:  # Declared names are known already.
                require_no_disclosure(self._own_outcome, outcome)
            self._options_as_read, self._outcome_as_read = options, outcome
            self.record.group_column = options.group_column
        return self._outcome_as_read

    def _settle_outcome(self, order: Message) -> Message:
        """Accept the run's kind of outcome. Without masks, reply with the classes or tags."""
        kind, names = self._read_by(order.scalars, self._privacy)
        object_unless(
            kind == order.scalars["target"],
            f"The run predicts classes, and this site reads its outcome as {kind}. Give the same "
            "--data.target to `serve` and to every `join`.",
        )
        self._settled_names = names
        return Message(scalars={"classes": [] if self._privacy else names})

    def _enlist(self, order: Message) -> None:
        assert self._privacy is not None
        self._consent.accept_run(str(order.scalars["id"]), self._privacy)
        sites = list(map(str, order.scalars["sites"]))
        guard = self._guard
        if guard is None or guard.terms.sites != sites:
            guard = self._consent.make_guard(self._privacy, sites, self._folder)
            self._start_over(guard)
            self._privacy.warn_of_two_sites(len(sites))
        guard.enlist(str(order.scalars["id"]))
        require_same_partners(guard, str(order.scalars["folders"]))

    def _start_over(self, guard: Guard | None) -> None:
        """Drop whatever was prepared under other terms of privacy."""
        self._guard = guard
        self._data.loaded = None
        self._worker = None

    def _describe(self, order: Message) -> Message:
        self._consent.accept_run(str(order.scalars["id"]), self._privacy)
        return self._data.describe(order, self._guard)

    def _describe_privately(self, order: Message) -> Message:
        guard, loaded = self._guard, self._data.loaded
        assert guard is not None
        opening = DescriptionResponder(
            lambda _: guard, self._settled_names, loaded.population if loaded else None
        )
        call, message = unpack_task(order)
        return opening.answer(call, self._folder.name, message)

    def _brief(self, order: Message) -> Message:
        """Build the job that the coordinator describes, and get ready for its tasks."""
        terms = order.scalars
        self._consent.accept_run(str(terms["id"]), self._privacy)
        object_unless(
            not self._guard or self._guard.run_id == terms["id"],
            "This site was enlisted for another run.",
        )
        specs = choose_method_and_network(
            terms["method"], terms["network"], self._site_config, self._allowed
        )
        method, network = self._build_method(*specs)
        network = network and network.with_defaults()
        (data, seed, population), description = self._data.apply_description(order, self._guard)
        if terms.get("totals") is not None:
            # Under ε a refusal would tell of the site's rows, and no budget pays for that.
            may_stop = not (self._privacy and self._privacy.epsilon)
            check_site(population, description, Totals(**terms["totals"]), may_stop)
        require_trusted(terms["trainer"]["steps"], self._allowed)
        shared_options = {name: terms["trainer"][name] for name in SHARED_TRAINER_OPTIONS}
        trainer = self._make_trainer(**shared_options, privacy=self._privacy)

        config = config_of(method, data, network, seed, trainer.recorded)
        description = method.reading(description, network)
        stages = stages_of(method, description, network, terms["is_update"])
        job = Job(seed, config, population.as_described(description), description, stages)
        self._folder.open(str(terms["id"]), job, terms.get("revisions", []))
        save_verdicts(population.verdicts, self._folder.path)
        if not (self._privacy and self._privacy.epsilon):
            save_trained_rows(population, self._folder.path)
        self.record.columns = description.columns
        self.record.description = plain(description)

        oddities = []
        if not self._has_printed_overview:
            oddities = [oddity.text for oddity in log_anomalies(job.population, description)]
            log.info("%s", overview(job.population, description))
        worker = launch(trainer, job, self._folder.path, self._guard)[0]
        self._worker = SiteWorker(job, worker, self._folder, self._allowed, self.display)
        self._has_printed_overview = True
        return Message(scalars={"oddities": [] if self._privacy else oddities})

    def _dismiss(self, order: Message) -> None:
        self.outcome = self.outcome or UserError(sanitize_lines(order.scalars["error"]))
