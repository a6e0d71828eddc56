"""All that fedbeat needs of Flower's private modules, which is why its minor version is pinned.

Both ends take their tasks from Flower's runtime routes themselves. So no app bundle is ever run.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from flwr.app import Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto import control_pb2, fab_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as KEY_HEADER
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

__all__ = ["KEY_HEADER", "Grid", "ObjectPullError", "task_at"]

# Flower starts no run without a bundle.
BUNDLE = {
    "pyproject.toml": b"""
[project]
name = "fedbeat"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedbeat"
[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"
""",
    "app.py": b"",
}
# Flower cuts an array into objects of this size, and wraps them in a few more.
OBJECT_BYTES, WRAPPERS = 5 * 2**20, 6


class Grid:
    """A new run at a SuperLink, whose nodes may be limited to the keys that are given by name."""

    def __init__(self, address: str, authority: bytes | None, keys: Mapping[str, bytes]) -> None:
        place = address, authority is None, authority
        with ControlHttpClient.from_server_address(*place, []) as control:
            for name, key in keys.items():
                control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key, name=name))
            bundle = fab_pb2.Fab(content=build_fab_from_files(BUNDLE)[0])
            control.StartRun(control_pb2.StartRunRequest(fab=bundle))
        token = _acquire(place, TaskType.SERVER_APP)
        self._client, self._grid = _client(place, token), HttpGrid(*place, token=token)
        self._grid._retry_invoker.max_tries = 1
        self._heartbeat = _heartbeat(self._client)
        self._task = _begin(self._client)
        self._grid.set_run(run_from_proto(self._task.run))

    def nodes(self) -> dict[int, str]:
        """The nodes that are online, each with the name of its key, if any."""
        return {node.node_id: node.name for node in self._grid.get_nodes()}

    def push(self, contents: Mapping[int, RecordDict], ttl: float) -> dict[int, str]:
        """The id of the message to each node. It is empty for a node that is gone."""
        messages = [Message(content, node, "query", ttl=ttl) for node, content in contents.items()]
        return dict(zip(contents, self._grid.push_messages(messages), strict=True))

    def pull(self, sent: str, most_bytes: int, seconds: float) -> Message | None:
        """The reply to a message, if it has come. One that is too large raises `OverflowError`."""
        found = self._client.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=[sent]))
        for tree in found.message_object_trees:
            if len(list(iterate_object_tree(tree))) > most_bytes / OBJECT_BYTES + WRAPPERS:
                raise OverflowError
            return _inflate(self._client, self._task, tree, seconds)
        return None

    def close(self) -> None:
        self._heartbeat.stop()


@contextmanager
def task_at(address: str) -> Iterator[tuple[RecordDict, list[RecordDict]] | None]:
    """A SuperNode's next message, if it has one, and a list to put the reply into."""
    place = address, True, None
    if not (token := _acquire(place, TaskType.CLIENT_APP)):
        yield None
        return
    with _client(place, token) as client:
        heartbeat, replies = _heartbeat(client), list[RecordDict]()
        try:
            task = _begin(client)
            request = runtime_pb2.PullAppMessagesRequest()
            while not (trees := client.PullMessages(request).message_object_trees):
                time.sleep(0.05)  # The node announces a task just before it stores the message.
            message, context = (
                _inflate(client, task, trees[0], None),
                context_from_proto(task.context),
            )
            yield message.content, replies
            push_message(client, Message(replies[0], reply_to=message), context)
            push_task_output(client, context, "completed", "")
        finally:
            heartbeat.stop()


def _client(place: tuple[str, bool, bytes | None], token: str = "") -> RuntimeHttpClient:
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient.from_server_address(*place, interceptors)


def _acquire(place: tuple[str, bool, bytes | None], kind: TaskType) -> str:
    with _client(place) as client:
        return client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token


def _begin(client: RuntimeHttpClient) -> Any:
    task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
    TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
    TaskIdentity.node_id = task.context.node_id
    return task


def _heartbeat(client: RuntimeHttpClient) -> HeartbeatSender:
    def beat() -> bool:
        with suppress(httpx.HTTPError):
            return client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest()).success
        return False

    sender = HeartbeatSender(beat)
    sender.start()
    return sender


def _inflate(client: RuntimeHttpClient, task: Any, tree: Any, seconds: float | None) -> Message:
    own = Node(node_id=task.context.node_id), task.run.run_id
    message = pull_and_inflate_object_from_tree(
        tree,
        calls.make_pull_object_fn_protobuf(client.PullObject, *own),
        calls.make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, *own),
        return_type=Message,
        max_time=seconds,
        max_tries_per_object=None,
        initial_backoff=0.05,
        backoff_cap=0.5,
    )
    message.metadata.__dict__["_message_id"] = tree.object_id
    return message
