"""Write a whole stage, with server state, private state, scoring and a checkpoint.

The server tracks how often each class is a label, and training takes those class frequencies out of
the logits. Each client also counts its visits, to show private state. The docstrings of `fb.Stage`,
`fb.Server` and `fb.Client` describe all that a stage can use.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fedbeat as fb


class Adjusted(fb.Classifier):
    def training_step(self, batch, batch_idx):
        x, noisy_label = batch
        return F.cross_entropy(self(x) + self.log_counts, noisy_label)


@dataclass(frozen=True)
class State:
    """The server's memory: tensors and plain values, which are saved after every round."""

    weights: dict
    counts: torch.Tensor


@dataclass(frozen=True)
class Adjusting(fb.Stage):
    name: str
    plan: fb.Plan
    network: fb.Blueprint

    state_type = State

    @property
    def rounds(self):
        return self.plan.rounds

    def build(self):
        return Adjusted(self.network, self.plan.optimizer_blueprint())

    # On the server

    def start(self, server):
        return State(fb.weights_of(self.build()), torch.ones(server.description.num_classes))

    def round(self, server, state):
        message = fb.Message.of_groups(prior={"counts": state.counts})
        clients = server.choose(self.plan.participation)
        # The replies' weights are averaged, and the tensors that `like` names are summed.
        like = {"counts": state.counts}
        totals = server.aggregate(self.train, message, clients, weights=state.weights, like=like)
        return State(totals.weights, totals.tensors["counts"] + 1)

    def evaluate(self, server, state):
        server.test(self.test, fb.Message(state.weights))

    def checkpoint(self, server, state):
        """Return what `predict` and `export` load."""
        return {"state_dict": state.weights, "hyper_parameters": {"network": self.network}}

    # On a client

    def train(self, client, message):
        module = client.module(self.build, message.weights)
        # The module serves other clients too, so its attributes are set in every visit.
        module.log_counts = message.group("prior")["counts"].log().to(client.device)
        client.fit(module, client.train, self.plan)

        visits = (client.load() or {"visits": 0})["visits"] + 1
        client.save({"visits": visits})  # The client's memory, which never leaves it.
        client.report("visits", visits, 1)  # A metric for the logs: a total and a count.

        counts = client.train.labels.bincount(minlength=client.description.num_classes).float()
        # The scalar `count` is the reply's weight in the average.
        return fb.Message({**fb.weights_of(module), "counts": counts}, {"count": len(client.train)})

    def test(self, client, message):
        logits = client.predict(client.module(self.build, message.weights), client.test)
        client.report("test_accuracy", (logits.argmax(1) == client.test.labels).sum(), len(logits))


@dataclass(frozen=True)
class FedAdjusted(fb.Method):
    train: fb.Plan = fb.Plan(rounds=3, lr=0.1)

    def stages(self, description, network):
        return [Adjusting("train", self.train, fb.network_for(description, network))]


def main():
    # The trainer's options, such as compression, apply to a new stage without any code for them.
    trainer = fb.FederatedTrainer(compress="int8")
    run = trainer.fit(FedAdjusted(), fb.FederatedData("digits"), "MLP")
    print(fb.Predictor(run).classes, run.figure("visits"))
    print(run.test_accuracy)


if __name__ == "__main__":
    main()
