"""A site's answers to the coordinator."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.description.accounts import describe_own, describe_shared, format_of
from fedbeat.data.description.oddities import announce_oddities
from fedbeat.data.description.overview import overview
from fedbeat.data.description.questions import answer
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load, read_labelled
from fedbeat.data.population import Population
from fedbeat.data.source import encode, listed
from fedbeat.data.trained_rows import save_trained_rows
from fedbeat.data.verdicts.history import History, keep_verdicts
from fedbeat.errors import UserError, require
from fedbeat.federation.job import Job, config_of, stages_of
from fedbeat.federation.launching import launch
from fedbeat.federation.message import Message
from fedbeat.federation.private.coverage import as_covered, require_covered_site
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.opening import Opening
from fedbeat.federation.protocol import DESCRIPTION_STAGE, FAILURE, USER_ERROR, Call
from fedbeat.federation.stage import Method, Stage
from fedbeat.federation.trainer import StageTrainer
from fedbeat.federation.transport.worker import Worker
from fedbeat.methods.stages.personal import Alone
from fedbeat.privacy.options import Privacy
from fedbeat.settings import plain
from fedbeat.sites.column_order import list_agreed_columns
from fedbeat.sites.consent import (
    Consent,
    Objection,
    object_unless,
    require_affordable,
    require_own_format,
    require_own_terms,
    require_same_partners,
)
from fedbeat.sites.held import LastWeights
from fedbeat.sites.record import Record
from fedbeat.sites.roster import printable
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.terms import (
    SHARED_DATA_OPTIONS,
    SHARED_TRAINER_OPTIONS,
    mentioned,
    require_trusted,
)
from fedbeat.sites.wire import version

log = logging.getLogger(__name__)

# From a method and a network as a config holds them to the real things.
Build = Callable[[Mapping[str, Any], Mapping[str, Any] | None], tuple[Method, Blueprint | None]]


def introduce(
    data: FederatedData, name: str | None, limits: Privacy | None
) -> tuple[str, list[str]]:
    """The site's name and classes. A mistake in its data shows here, before it connects."""
    source = read_labelled(data)
    require(source.y.max() >= 0, f"No row of {source.name} has a label.")
    if limits and limits.epsilon:
        require_covered_site(data, source)
    if not name:
        names = encode(source.fields["client"])[1] if "client" in source.fields else ()
        names = tuple(filter(None, names))
        found = f"several clients: {listed(names, len(names))}" if names else "no column `client`"
        require(len(names) == 1, f"Give this site a --name. {source.name} has {found}.")
        name = names[0]
    return name, list(source.classes)


class Site:
    """Keeps its data loaded, and runs the code that is installed here.

    Args:
        trainer: Makes its trainer, given the options that the coordinator sets.
        own: The `method` and `network` of its own config, as plain options.
        allowed: Class paths and files that the coordinator may name, besides those in `own`.
        init_from: Its folder of the run that is updated, whose verdicts carry over.

    Attributes:
        outcome: None while the run goes on, then True, or the error to end with.
    """

    def __init__(
        self,
        folder: SiteFolder,
        classes: list[str],
        data: FederatedData,
        trainer: Callable[..., StageTrainer],
        own: Mapping[str, Any],
        allowed: Collection[str],
        build: Build,
        consent: Consent,
        init_from: str | None = None,
    ) -> None:
        self._folder, self._classes, self._own = folder, classes, own
        self._own_data = data
        self._trainer, self._build, self._consent = trainer, build, consent
        self._history = History.of(folder.path, init_from=init_from)
        self._allowed = {*allowed, *mentioned(own)}
        self._loaded: tuple[FederatedData, int, Population] | None = None
        self._job: Job | None = None
        self._worker: Worker | None = None
        self._announced = "", 0
        self._is_greeted, self._weights = False, LastWeights()
        self._privacy: Privacy | None = None
        self._guard: Guard | None = None
        self.record = Record(folder.path, folder.name, data.group_column)
        self.outcome: bool | UserError | None = None

    @property
    def _has_epsilon(self) -> bool:
        return bool(self._privacy and self._privacy.epsilon)

    def answer(self, message: Message) -> Message:
        """The one way out of a site."""
        call = _call_in(message) if message.scalars.get("verb") == "task" else None
        message = self._weights.restored(message) if call else message
        reply = self._reply(message, call)
        self.record.note(message, call, reply, self._guard)
        if self.outcome is not None:
            self.record.write(self._guard)
        return reply

    def _reply(self, message: Message, call: Call | None) -> Message:
        is_admitted = self._is_greeted and (self._guard or not self._privacy)
        is_opening = call is not None and call.stage == DESCRIPTION_STAGE
        # What answers each verb, and what must have happened before.
        steps: dict[str, tuple[Callable[[Message], Message | None], object]] = {
            "hello": (self._hello, True),
            "dismiss": (self._dismiss, True),
            "wait": (self._wait, self._worker),
            "enlist": (self._enlist, self._privacy),
            "describe": (self._describe, is_admitted),
            "count": (self._count, self._loaded and not self._privacy),
            "brief": (self._brief, self._loaded),
            "task": (self._open, self._guard) if is_opening else (self._task, self._worker),
            "result": (self._result, self._worker),
            "finish": (self._finish, self._worker),
        }
        step, is_due = steps.get(verb := str(message.scalars.get("verb")), (self._hello, False))
        if not is_due:
            return Message(scalars={"mistake": f"It was asked for {verb} out of turn."})
        try:
            return step(message) or Message()
        except Objection as error:
            self.outcome = error
            return Message(scalars={"mistake": str(error)})
        except UserError as error:  # Its text may quote the data.
            self.outcome = error
            return Message(scalars={"mistake": "Its data or options are at fault. It says why."})

    def _hello(self, message: Message) -> Message:
        if (theirs := printable(message.scalars.get("version"))) != version():
            self.outcome = UserError(
                f"The coordinator runs {theirs}, and this site runs {version()}. Install the same."
            )
        privacy = self._consent.privacy_of(message.scalars.get("privacy"))
        if privacy != self._privacy:
            self._guard = self._loaded = self._worker = None
        self._is_greeted, self._privacy = True, privacy
        return Message(
            scalars={
                "version": version(),
                "name": self._folder.name,
                "token": self._folder.token,
                "classes": [] if privacy else self._classes,
                "has_public": self._own_data.public is not None,
            }
        )

    def _enlist(self, message: Message) -> None:
        assert self._privacy is not None
        sites = list(map(str, message.scalars["sites"]))
        if self._guard is None or self._guard.terms.sites != sites:
            self._guard = self._consent.guard(self._privacy, sites, self._folder)
            self._loaded = self._worker = None
        require_same_partners(self._guard, str(message.scalars["folders"]))

    def _open(self, message: Message) -> Message:
        """A task of the description, in a private run."""
        guard = self._guard
        assert guard is not None
        opening = Opening(lambda _: guard, self._classes, self._loaded[2] if self._loaded else None)
        own = Message(message.tensors, message.scalars["own"])
        return opening.answer(_call_in(message), self._folder.name, own)

    def _describe(self, message: Message) -> Message:
        terms, own = message.scalars, plain(self._own_data)
        object_unless(
            terms["has_encoder"] == bool(own["encoder"]),
            "Either all or none of the coordinator and the sites must have --data.encoder.",
        )
        options = {name: terms["data"][name] for name in SHARED_DATA_OPTIONS}
        options["text"] = {**options["text"], "glove": own["text"]["glove"]}
        if "public" in terms and not own["public"]:
            options["public"] = str(
                self._folder.keep_public(terms["public"], message.tensors["public"])
            )
        data, seed = FederatedData.from_plain({**own, **options}), int(terms["seed"])
        data = as_covered(data, self._privacy, {})
        if self._has_epsilon:
            require_own_terms(self._own_data, terms["data"], terms["has_groups"])
        if self._loaded is None or self._loaded[:2] != (data, seed):
            is_resumed = self._folder.is_of(str(terms["id"]))
            self._history = replace(self._history, keeps_schema=is_resumed)
            population = self._load(data, seed)
            if self._guard and self._has_epsilon:
                require_affordable(self._guard, data, population)
            self._loaded = data, seed, population
        population = self._loaded[2]
        shared = describe_shared(population, anywhere=True)
        if self._privacy:
            written = format_of(population) if self._has_epsilon else None
            return Message(scalars={"shared": shared, "format": written})
        account = describe_own(population, self._folder.name)
        fingerprint = population.fingerprint["data.source"]
        return Message(scalars={"account": account, "shared": shared, "fingerprint": fingerprint})

    def _count(self, message: Message) -> Message:
        assert self._loaded is not None
        counts = answer(self._loaded[2], self._folder.name, message.scalars["question"])
        return Message(scalars={"counts": counts})

    def _load(self, data: FederatedData, seed: int) -> Population:
        return load(data, seed, self._folder.name, self._trainer().fabric.device, self._history)

    def _brief(self, message: Message) -> Message:
        terms = message.scalars
        assert self._loaded is not None
        data, seed, population = self._loaded
        method, network = self._chosen(terms["method"], terms["network"])
        own = {"tokenizer": plain(population.tokenizer), "encoder": plain(population.encoder)}
        own["rules"] = plain(population.rules)
        description = Description.from_plain({**terms["description"], **own})
        if self._guard and self._has_epsilon:
            require_own_format(description, population)
            object_unless(
                self._folder.is_of(str(terms["id"]))
                or not self._guard.ledger.has_dropped_replies(),
                "This site's folder is that of another run. Resume that, or give a new --run_dir.",
            )
        if (listed_data := list_agreed_columns(data, population.source, description)) != data:
            data, population = listed_data, self._load(listed_data, seed)
        self._require_trusted(terms["trainer"]["steps"])
        shared = {name: terms["trainer"][name] for name in SHARED_TRAINER_OPTIONS}
        trainer = self._trainer(**shared, privacy=self._privacy)
        network = network and network.with_defaults()
        config = config_of(method, data, network, seed, trainer.recorded)
        description = method.reading(description, network)
        stages = stages_of(method, description, network, terms["is_update"])
        job = Job(seed, config, population.as_described(description), description, stages)
        self._folder.open(str(terms["id"]), job)
        keep_verdicts(population.verdicts, self._folder.path)
        if not self._has_epsilon:
            save_trained_rows(population, self._folder.path)
        self.record.columns = description.columns
        oddities = announce_oddities(job.population, description) if self._job is None else []
        if self._job is None:
            log.info("%s", overview(job.population, description))
        self._job, self._worker = job, launch(trainer, job, self._folder.path, self._guard)[0]
        return Message(scalars={"oddities": [] if self._privacy else [o.text for o in oddities]})

    def _chosen(self, method: Any, network: Any) -> tuple[Method, Blueprint | None]:
        """The coordinator's choice, but for a network that never leaves this site."""
        self._require_trusted({"class_path": method["class_path"]})
        personal = getattr(Blueprint(method["class_path"]).target, "personal_options", None)
        own, given = self._own, dict(method["init_args"])
        is_same = own["method"]["class_path"] == method["class_path"]
        mine = {name: is_same and own["method"]["init_args"][name] for name in personal or ()}
        if personal is not None and (own["network"] or any(mine.values())):
            given = {name: each for name, each in given.items() if name not in mine}
            given |= {name: each for name, each in mine.items() if each}
            network = own["network"] or network
        method = {"class_path": method["class_path"], "init_args": given}
        self._require_trusted([method, network])
        return self._build(method, network)

    def _task(self, message: Message) -> Message:
        assert self._worker is not None
        call = _call_in(message)
        for task in (call.task, call.before):
            object_unless(not task.startswith("_"), f"{task} is no task.")
        stage = self._stage(call.stage)
        if 1 <= call.round <= stage.rounds and self._announced != (call.stage, call.round):
            self._announced = call.stage, call.round
            log.info("%s, round %d", *self._announced)
        self._catch_up(stage.needs or ())
        own = Message(message.tensors, message.scalars["own"])
        reply = self._worker.answer(call, self._folder.name, own)
        if error := reply.scalars.get(FAILURE) or reply.scalars.get(USER_ERROR):
            log.warning("%s failed:\n%s", call.task, error)  # It may quote the data, so stays here.
            return Message(scalars={FAILURE: "its own output has the error."})
        return reply

    def _result(self, message: Message) -> None:
        assert self._job is not None
        stage, arguments = message.scalars["stage"], message.scalars["arguments"]
        self._catch_up([self._stage(stage).name])
        arguments = _with_own_encoder(arguments, self._job.description)
        encoder = self._job.description.encoder
        self._require_trusted(arguments, [encoder.name] if encoder else [])
        details = {**message.scalars["details"], "settings": self._stage(stage).settings()}
        self._folder.keep_stage(stage, message.tensors, arguments, details)

    def _stage(self, name: str) -> Stage[Any]:
        assert self._job is not None
        stages = {each.name: each for each in self._job.stages}
        object_unless(name in stages, "The method has no such stage here.")
        return stages[name]

    def _catch_up(self, finished: Collection[str]) -> None:
        """Carry this site's own network through any stage that it was away for."""
        assert self._worker is not None
        for stage in map(self._stage, finished):
            if isinstance(stage, Alone) and not self._folder.has_state_in(stage.name):
                self._catch_up(stage.needs)
                call = Call(stage.name, "hand_over", stage.rounds + 1, 1)
                self._worker.answer(call, self._folder.name, Message())

    def _finish(self, message: Message) -> None:
        assert self._job is not None
        self._folder.finish(message.scalars["summary"], message.scalars["metrics"], self._job)
        self.outcome = True

    def _wait(self, message: Message) -> None:
        absent = printable(", ".join(map(str, message.scalars["sites"])))
        log.warning("The run is waiting for %s. It will then play this round again.", absent)

    def _dismiss(self, message: Message) -> None:
        self.outcome = self.outcome or UserError(printable(message.scalars["error"]))

    def _require_trusted(self, options: Any, more: Collection[str] = ()) -> None:
        try:
            require_trusted(options, {*self._allowed, *more})
        except UserError as error:
            raise Objection(str(error)) from None


def _call_in(message: Message) -> Call:
    parts = zip(fields(Call), message.scalars["call"], strict=True)
    return Call(*(field.type(each) for field, each in parts))  # type: ignore[operator]


def _with_own_encoder(arguments: Any, description: Description) -> Any:
    """A fine-tuned network names its encoder, which may lie in another folder here."""
    network = (arguments or {}).get("network", {}).get("init_args", {})
    if description.encoder and "pretrained" in network:
        network["pretrained"] = description.encoder.arguments
    return arguments
