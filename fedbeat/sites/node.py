"""Keeping a site connected: its SuperNode is started again whenever the coordinator is."""

import logging
import time
from pathlib import Path

import httpx

from fedbeat.errors import UserError
from fedbeat.sites.address import Address
from fedbeat.sites.flower import ObjectPullError, task_at
from fedbeat.sites.gateway import UNKNOWN_KEY
from fedbeat.sites.keys import AUTHORITY, SITE_KEY
from fedbeat.sites.processes import Program
from fedbeat.sites.site import Site
from fedbeat.sites.wire import Garbled, from_records, to_records

log = logging.getLogger(__name__)

# Signs in a SuperNode's last words that trying again is of no use.
HOPELESS = {
    f"'{UNKNOWN_KEY} ": "The coordinator has not registered this site's key, or expects --keys.",
    "certificate": "The coordinator's certificate is not for this address, or not from ca.crt.",
    "[ssl": "There is no TLS at this address. Give --keys to both ends, or to neither.",
    "private key": f"{SITE_KEY} is no ECDSA key in OpenSSH's format.",
    "version": "This site's Flower does not suit the coordinator's. Install the same version.",
}
LAST_REPLY_SECONDS = 10


def attend(site: Site, address: Address, keys: Path | None, folder: Path) -> None:
    """Answer the coordinator until it ends the run."""
    flags = [f"--superlink={address}", "--insecure"]
    if keys:
        flags[1:] = [
            f"--root-certificates={keys / AUTHORITY}",
            f"--auth-supernode-private-key={keys / SITE_KEY}",
        ]
    log.info("Waiting for the coordinator at %s.", address)
    while site.outcome is None:
        with Program("flower-supernode", flags, folder) as node:
            node.wait_until_listening()
            while node.is_running and site.outcome is None:
                _answer_next(site, node)
            _await_delivery(node)
        if site.outcome is None:
            _require_hope(node)
            log.info("The coordinator is gone, or not ready for this site. Trying again.")
            time.sleep(1)
    if isinstance(site.outcome, UserError):
        raise site.outcome


def _answer_next(site: Site, node: Program) -> None:
    node.spoke.wait(2)
    node.spoke.clear()
    try:
        with task_at(node.address) as task:
            if task is not None:
                content, replies = task
                replies.append(to_records(site.answer(from_records(content))))
                node.last_lines.clear()
    except (httpx.HTTPError, ObjectPullError):
        pass  # The node has ended, or the message was withdrawn.
    except Garbled as error:
        raise UserError("The coordinator's messages cannot be read. Is it fedbeat's?") from error


def _await_delivery(node: Program) -> None:
    deadline = time.monotonic() + LAST_REPLY_SECONDS
    while node.is_running and time.monotonic() < deadline:
        if any("Sent successfully" in line for line in list(node.last_lines)):
            return
        time.sleep(0.05)


def _require_hope(node: Program) -> None:
    last_words = "\n".join(node.last_lines).lower().partition("exit code")[2]
    for sign, reason in HOPELESS.items():
        if sign in last_words:
            raise UserError(f"{reason} See {node.log}.")
