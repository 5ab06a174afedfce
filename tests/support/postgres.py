"""PostgreSQL and PgBouncer of their own on loopback, from Debian's packages or from PATH."""

import getpass
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.processes import LOOPBACK, Process, free_port, is_listening

PASSWORD = "s3cret-of-the-tests"


def _programs() -> Path:
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        raise FileNotFoundError("install PostgreSQL; .ci/run lists the Debian packages")
    return Path(found).resolve().parent


class Postgres(Process):
    """`terminate()` and `start()` make an outage."""

    def __init__(self) -> None:
        self.port = free_port()
        self._names = (f"findings{number}" for number in itertools.count())
        # PostgreSQL refuses to run as root, and no other user can enter pytest's folders.
        self._folder = folder = Path(tempfile.mkdtemp(prefix="spanguard-postgres-"))
        user = "nobody" if os.geteuid() == 0 else getpass.getuser()
        shutil.chown(folder, user)
        become = ["setpriv", f"--reuid={user}"] if os.geteuid() == 0 else []
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        options = ["--username=hop", "--auth=scram-sha-256", "--no-sync", "--pwfile=password"]
        initdb = [*become, _programs() / "initdb", *options, "data"]
        subprocess.run(initdb, check=True, cwd=folder, stdout=subprocess.DEVNULL)
        command = [*become, _programs() / "postgres", "-D", folder / "data", "-k", "", "-F"]
        command += ["-h", LOOPBACK, "-p", str(self.port)]
        super().__init__(command, folder / "log", ready=self._answers)

    def __exit__(self, *error) -> None:
        super().__exit__(*error)
        shutil.rmtree(self._folder)

    def terminate(self, timeout: float = 30) -> int:
        # On SIGTERM alone it would wait for its clients to leave.
        self.send_signal(signal.SIGINT)
        return super().terminate(timeout)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://hop:{PASSWORD}@{LOOPBACK}:{self.port}/{database}"

    def new_database(self) -> str:
        """Return the URL of an empty database."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := next(self._names))}")
        return self.url(name)

    def _answers(self) -> bool:
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True


class PgBouncer(Process):
    """In transaction mode, with one session for each database, which all its clients share."""

    def __init__(self, server: Postgres, folder: Path) -> None:
        self.port = free_port()
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not program:
            raise FileNotFoundError("install pgbouncer; .ci/run lists the Debian packages")
        (settings := folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={LOOPBACK} port={server.port} user=hop password={PASSWORD}\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        # It refuses to run as root too, but reads its settings first.
        command = [program, *["--user=nobody"] * (os.geteuid() == 0), settings]
        super().__init__(command, folder / "pgbouncer.log", ready=lambda: is_listening(self.port))

    def url(self, database: str) -> str:
        return f"postgresql://hop@{LOOPBACK}:{self.port}/{database}"
