"""A throwaway PostgreSQL cluster on loopback, with the default settings for durability."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

OWNER = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root


class Cluster:
    def __init__(self, folder: Path) -> None:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = shutil.which("initdb") or (debian and debian[-1])
        if not initdb:
            sys.exit("error: install PostgreSQL, or put its initdb on the PATH")
        self._folder, self._programs, password = folder, Path(initdb).parent, secrets.token_hex()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"postgresql://fleet:{password}@127.0.0.1:{self._port}/postgres"
        (folder / "password").write_text(password)
        for path in (folder, folder / "password") if OWNER else ():
            shutil.chown(path, OWNER)
        login = ("--username=fleet", "--pwfile=password", "--auth=scram-sha-256")
        self._run("initdb", "-D", "data", *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        self.version = self._run("postgres", "--version").split()[2]

    def start(self) -> None:
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k ''")

    def crash(self) -> None:
        """No checkpoint is written, so the next start recovers from the log."""
        self._run("pg_ctl", "stop", "-D", "data", "--mode=immediate")

    def _run(self, program: str, *arguments: str) -> str:
        line = [self._programs / program, *arguments]
        return subprocess.check_output(line, cwd=self._folder, user=OWNER, text=True)


@contextmanager
def running_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="turnbudget-postgresql.") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            with suppress(subprocess.CalledProcessError):  # it may be down already
                cluster.crash()
