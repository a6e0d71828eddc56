"""A small exchange between four real sites, beside a plain HTTPS request to each of four servers.

    python -m benchmarks.exchanges

Both send 4 kB each way, by TLS on the loopback. The plain ones are Python's own client and server.
"""

import multiprocessing
import ssl
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import numpy as np
import torch

import fedbeat as fb
from benchmarks.parties import free_port, run_together
from benchmarks.tables import print_table, ratio

SITES, BYTES, EXCHANGES, ROUNDS, REPEATS = "abcd", 4096, 200, 7, 3
METHOD = "benchmarks.exchanges.Echoes"


@dataclass(frozen=True)
class Echoing(fb.Stage[fb.GlobalModel]):
    name: str = "echo"
    state_type: ClassVar[type] = fb.GlobalModel

    @property
    def rounds(self) -> int:
        return ROUNDS

    def start(self, server: fb.Server) -> fb.GlobalModel:
        return fb.GlobalModel({})

    def round(self, server: fb.Server, state: fb.GlobalModel) -> fb.GlobalModel:
        for _ in range(EXCHANGES):
            message = fb.Message({"values": torch.rand(BYTES // 4)})
            server.aggregate(self.echo, message, like=message.tensors)
        return state

    def echo(self, client: fb.Client, message: fb.Message) -> fb.Message:
        return message


@dataclass(frozen=True)
class Echoes(fb.Method):
    def stages(self, description: Any, network: Any) -> list[fb.Stage[Any]]:
        return [Echoing()]


class Echo(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_POST(self) -> None:
        content = self.rfile.read(BYTES)
        self.send_response_only(200)
        self.send_header("Content-Length", str(BYTES))
        self.end_headers()
        self.wfile.write(content)


def between_sites(folder: Path) -> float:
    """The seconds of one exchange."""
    run_together(folder, f"keys {' '.join(SITES)} --host localhost --output keys")
    np.savez(folder / "rows.npz", x=np.arange(40.0).reshape(20, 2), y=np.arange(20) % 2)
    address = f"--address localhost:{free_port()} --trainer.privacy.secure false"
    join = f"join {address} --data.source rows.npz --allow {METHOD}"
    run_together(
        folder,
        f"serve {address} --keys keys/coordinator --method {METHOD} --run_dir coordinator",
        *(f"{join} --keys keys/{name} --name {name}" for name in SITES),
    )
    return median(row["seconds"] for row in fb.Run(folder / "coordinator").metrics) / EXCHANGES


def by_https(keys: Path, stays_open: bool) -> float:
    """The seconds of a request to each server."""
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.load_cert_chain(keys / "coordinator/server.crt", keys / "coordinator/server.key")
    asking = ssl.create_default_context(cafile=keys / SITES[0] / "ca.crt")
    with ExitStack() as stack:
        connections, seconds = [], []
        for _ in SITES:
            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Echo))
            server.socket = serving.wrap_socket(server.socket, server_side=True)
            process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
            process.start()
            stack.callback(process.kill)
            connection = HTTPSConnection("localhost", server.server_port, context=asking)
            connections.append(stack.enter_context(closing(connection)))
        count = EXCHANGES if stays_open else EXCHANGES // 10  # Handshakes are slow.
        for _ in range(ROUNDS):
            began = time.perf_counter()
            for connection in connections * count:
                connection.request("POST", "/", bytes(BYTES))
                connection.getresponse().read()
                if not stays_open:
                    connection.close()
            seconds.append((time.perf_counter() - began) / count)
    return median(seconds)


def main() -> None:
    turns = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            ours, keys = between_sites(Path(folder)), Path(folder, "keys")
            turns.append((ours, by_https(keys, stays_open=False), by_https(keys, stays_open=True)))
    names = "fedbeat", "HTTPS, a new connection each time", "HTTPS, connections kept open"
    times = dict(zip(names, zip(*turns, strict=True), strict=True))
    rows = {
        name: [f"{1000 * median(own):.2f}", ratio(times["fedbeat"], own, float)]
        for name, own in times.items()
    }
    print_table(["Milliseconds", "fedbeat ÷ this"], rows)


if __name__ == "__main__":
    main()
