"""Extend `Averaging`, so that clients send something beside their weights.

That is shorter than a whole stage, since `Averaging` already builds, scores and checkpoints the
model, and has `keep_best`. Here the server sums how far the clients' weights moved, and sends that
back in the next round. `fb.SCAFFOLD` and `fb.CoTeaching` are written in this way.
"""

from dataclasses import dataclass, field, replace

import fedbeat as fb


@dataclass(frozen=True)
class State(fb.GlobalModel):
    """The state of `Averaging` with one more field. Give it a default, and set it by keyword."""

    moved: dict = field(default_factory=dict)


class Watching(fb.Averaging):
    state_type = State

    def round(self, server, state):
        # A group keeps further tensors apart from the weights, under the names `moved/<name>`.
        like = fb.Message.of_groups(moved=state.weights).tensors
        message = fb.Message.of_groups(last=state.moved)
        state, totals = self.aggregate(server, state, server.choose(), message, like)
        return replace(state, moved=totals.group("moved"))

    def train(self, client, message):
        """Run on a client, where `message.group("last")` holds the last round's sum."""
        module = client.module(self.build, message.weights)
        before = fb.weights_of(module)
        client.fit(module, client.train, self.plan)
        after = fb.weights_of(module)
        moved = fb.Message.of_groups(moved={name: after[name] - before[name] for name in after})
        return fb.Message({**after, **moved.tensors}, {"count": len(client.train)})


@dataclass(frozen=True)
class Watched(fb.Method):
    def stages(self, description, network):
        module = fb.Blueprint(fb.NoisyClassifier, network=fb.network_for(description, network))
        return [Watching("train", fb.Plan(rounds=3, lr=0.1), module)]


def main():
    print(fb.FederatedTrainer().fit(Watched(), fb.FederatedData("digits"), "MLP").test_accuracy)


if __name__ == "__main__":
    main()
