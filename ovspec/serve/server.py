"""Runs the app on uvicorn."""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Collection

import uvicorn

from ovspec.errors import InputError
from ovspec.serve.app import create_app
from ovspec.serve.models import Catalog
from ovspec.serve.service import Settings

log = logging.getLogger("ovspec")

_DRAIN_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. Nothing can connect until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if os.name != "nt":  # there this option would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    return listener


def exposure_warning(address: str, api_keys: Collection[str]) -> str | None:
    if api_keys or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Listening on {address} without --api-key: anyone who can reach this port can use the model."


def serve(catalog: Catalog, settings: Settings, listener: socket.socket) -> None:
    """A lone model is loaded at once, since every request will need it."""
    description = catalog.models[0].load() if len(catalog.models) == 1 else "each loads on first use"
    address, port = listener.getsockname()[:2]
    if warning := exposure_warning(address, settings.api_keys):
        log.warning("%s", warning)
    config = uvicorn.Config(
        create_app(catalog, settings),
        log_level="warning",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
    )
    # After draining, uvicorn raises the signal again. A drained server has succeeded.
    signal.signal(signal.SIGTERM, lambda *_: None)
    listener.listen(config.backlog)
    host = f"[{address}]" if ":" in address else address
    names = ", ".join(model.name for model in catalog.models)
    log.info("Serving %s at http://%s:%d/v1 (%s)", names, host, port, description)
    uvicorn.Server(config).run([listener])
