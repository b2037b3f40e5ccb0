"""A throwaway PostgreSQL server on loopback."""

import contextlib
import itertools
import os
import pathlib
import pwd
import shutil
import socket
import subprocess
import tempfile

PASSWORD = "canary-of-the-database"


def find_programs():
    folders = sorted(pathlib.Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which("initdb", path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    return found and pathlib.Path(found).resolve().parent


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


class Server:
    def __init__(self, programs, folder, durable):
        self._programs = programs
        self._folder = folder
        self._names = itertools.count()
        self._as_user = {}
        self._settings = f"-h 127.0.0.1 -k '' -c max_connections=200 -c fsync={durable}"
        self.port = free_port()
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-U turns -A password --pwfile password -E UTF8 --locale C --no-sync"
        self._run("initdb", "-D", "data", *options.split())

    def _run(self, program, *args):
        command = [self._programs / program, *args]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True, **self._as_user)

    def start(self):
        self._run(
            "pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"{self._settings} -p {self.port}"
        )

    def stop(self):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def url(self, database="postgres"):
        return f"postgresql://turns:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        import psycopg

        name = f"test_{next(self._names)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextlib.contextmanager
def running_server(programs, *, durable=False):
    with tempfile.TemporaryDirectory(prefix="trioturns-postgres-", dir="/tmp") as folder:
        server = Server(programs, pathlib.Path(folder), durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()
