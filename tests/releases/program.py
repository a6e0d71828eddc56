"""A user's program, written against release 0.1.0. Its public names must keep working."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fedbeat as fb


class Smoothed(fb.Classifier):
    def training_step(self, batch, batch_idx):
        x, label = batch
        loss = F.cross_entropy(self(x), label, label_smoothing=0.1)
        self.log("loss", loss)
        return loss


class EquallyWeighted(fb.Averaging):
    """Overrides the server's side and a task of a shipped stage."""

    def round(self, server, state):
        return self.average(server, state, server.choose(self.plan.participation))

    def train(self, client, message):
        return fb.Message(super().train(client, message).tensors, {"count": 1})


@dataclass(frozen=True)
class Model:
    weights: dict


@dataclass(frozen=True)
class Polish(fb.Stage):
    """Merges single replies by hand, and keeps private state."""

    name: str
    module: fb.Blueprint
    plan: fb.Plan

    state_type = Model

    @property
    def rounds(self):
        return self.plan.rounds

    def start(self, server):
        return Model(server.result("first").weights)

    def round(self, server, state):
        mean, sent = server.merger(), state.weights
        for _, reply in server.stream(self.train, fb.Message(sent), like=sent, numbers=["count"]):
            mean.add(server.clipped(reply.tensors, sent), reply.scalars["count"])
        visits = server.exchange(self.tell)
        server.log("visits", sum(reply.scalars["visits"] for reply in visits.values()))
        return Model(mean.mean())

    def evaluate(self, server, state):
        server.test(self.test, fb.Message(state.weights))

    def checkpoint(self, server, state):
        network = self.module.init_args["network"]
        spelled = {"class_path": "fedbeat.MLP", "init_args": network.init_args}
        return {"state_dict": state.weights, "hyper_parameters": {"network": spelled}}

    def build(self):
        return self.module(optimizer=self.plan.optimizer_blueprint())

    def train(self, client, message):
        module = client.module(self.build, message.tensors)
        client.fit(module, client.train, self.plan)
        client.save({"visits": (client.load() or {"visits": 0})["visits"] + 1})
        return fb.Message(fb.weights_of(module), {"count": len(client.train)})

    def tell(self, client, message):
        return fb.Message(scalars={"visits": client.load()["visits"]})

    def test(self, client, message):
        logits = client.predict(client.module(self.build, message.tensors), client.test)
        client.report("test_accuracy", (logits.argmax(1) == client.test.labels).sum(), len(logits))


@dataclass(frozen=True)
class Mine(fb.Method):
    train: fb.Plan = fb.Plan(rounds=3, lr=0.05)

    def stages(self, description, network):
        module = fb.Blueprint(Smoothed, network=fb.network_for(description, network))
        first = EquallyWeighted("first", self.train, module, keep_best=True)
        return [first, Polish("polish", module, self.train)]


class Agreements(list):
    def on_round_end(self, row):
        if row["stage"] == "first":
            self.append(row["holdout_agreement"])


def main():
    data, seen = fb.FederatedData("digits", clients=3, noise=fb.PairFlip(0.1)), Agreements()
    trainer = fb.FederatedTrainer("cpu", callbacks=[seen], progress=False, clip=5.0)
    run = trainer.fit(Mine(), data, "MLP", seed=1, run_dir="mine")
    assert run.test_accuracy > 0.8 and len(seen) == 3
    assert run.figure("visits") == 9
    assert trainer.test(Mine(), data, "MLP", run_dir="mine").overall["test_accuracy"] > 0.8

    images = torch.zeros(2, 8, 8, 1, dtype=torch.uint8)
    assert fb.Predictor(run).probabilities(images).shape == (2, 10)
    assert set(fb.Predictor(run)(images)[0]) == {"label", "confidence"}
    audit = fb.audit(run)
    assert len(audit.rows) == 1437 and all(0 < rate < 1 for rate in audit.noise_rates.values())
    audit.write("audit.csv")

    methods = [Mine(), fb.FedAvg(fb.Plan(rounds=1))]
    comparison = fb.compare(methods, data, "MLP", run_dir="both", seeds=[1], workers=1)
    assert comparison.scores()["Mine"].rival == "FedAvg"
    assert fb.plots.curves(comparison) is not None
    assert fb.report(comparison, output="report.html", gallery=audit.gallery(2)).exists()


if __name__ == "__main__":
    main()
