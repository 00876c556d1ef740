"""Runs the proxy on a port: until it is stopped, or in a thread beside other work."""

import asyncio
import gc
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import uvicorn

from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import InvalidInput, TurnBudgetError
from turnbudget.proxy.app import create_app
from turnbudget.proxy.options import Options

GRACE_SECONDS = 10  # for the replies under way, once it is told to stop
IDLE_SECONDS = 120  # longer than clients keep a connection, so that none sends on one just as it closes


class Server:
    """It listens from the start, so `url` can be handed out at once. Port 0 is any free one."""

    def __init__(self, builder: ContextBuilder, options: Options, port: int = 0) -> None:
        upstream = urlsplit(options.upstream)
        address = "127.0.0.1" if options.host == "localhost" else options.host
        if upstream.port == port and upstream.hostname in (address, "localhost"):
            raise InvalidInput(
                "--upstream is the proxy's own address: give the provider's, or another --port"
            )
        config = uvicorn.Config(
            create_app(builder, options),
            loop="asyncio",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # a query may hold a key
            proxy_headers=False,
            server_header=False,  # the provider's own are passed on
            date_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._server, self._socket = uvicorn.Server(config), _listening(options.host, port)
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """For a process that does nothing else."""
        # Parsing long histories sets off full collections, which need not go through every module again.
        gc.freeze()
        self._serve()

    def _serve(self) -> None:
        asyncio.run(self._server.serve([self._socket]))

    @contextmanager
    def in_background(self) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, name="turnbudget-proxy")
        thread.start()
        try:
            while not self._server.started:
                if not thread.is_alive():
                    raise TurnBudgetError("the proxy failed to start")
                time.sleep(0.005)
            yield
        finally:
            self._server.should_exit = True
            thread.join()


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InvalidInput(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    # Connections inherit this. Without it, each small event of a stream may wait for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
