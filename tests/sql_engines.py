"""The three SQL engines, each behind a function from a query and a table to its answers."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pandas as pd

_TYPES = {"f": "DOUBLE PRECISION", "i": "BIGINT", "b": "BOOLEAN", "M": "TIMESTAMP"}


def postgres_programs():
    """The folder of PostgreSQL's server programs, which Debian keeps off the path."""
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(program).parent for program in reversed(found) if program), None)


@contextlib.contextmanager
def postgres():
    """Start a server that has no port, only a socket in a private folder, and connect to it."""
    import psycopg

    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            command = [postgres_programs() / program, "-D", f"{folder}/data", *words]
            environment = {k: v for k, v in os.environ.items() if not k.startswith("PG")}
            options = {"user": user, "cwd": folder, "env": environment}
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)

        run("initdb", "--no-sync", "--auth=trust", "--username=tester", "-E", "UTF8", "--locale=C")
        settings = f"-c listen_addresses='' -c unix_socket_directories={folder} -c fsync=off"
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", settings)
        try:
            address = {"host": folder, "port": 5432, "user": "tester", "dbname": "postgres"}
            with psycopg.connect(**address, autocommit=True) as connection:
                yield connection
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")


@contextlib.contextmanager
def connected(dialect):
    if dialect == "postgres":
        with postgres() as connection:
            yield Engine(dialect, connection)
    else:
        module = sqlite3 if dialect == "sqlite" else __import__("duckdb")
        with contextlib.closing(module.connect(":memory:")) as connection:
            yield Engine(dialect, connection)


class Engine:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def load(self, rows, types=None):
        """Make the table `input`. A column has the type in `types`, or else that of its dtype."""
        is_postgres = self.dialect == "postgres"  # or it puts short rows into gaps, out of order
        with self.connection.transaction() if is_postgres else contextlib.nullcontext():
            self._load(rows, types)

    def _load(self, rows, types):
        types = [(types or {}).get(n, _TYPES.get(rows[n].dtype.kind, "TEXT")) for n in rows]
        names = ['"' + name.replace('"', '""') + '"' for name in rows]
        run = self.connection.execute
        run("DROP TABLE IF EXISTS input")
        run(f"CREATE TABLE input ({', '.join(map(' '.join, zip(names, types, strict=True)))})")
        if self.dialect == "duckdb":
            import pyarrow as pa

            table = pa.table({f"c{i}": pa.array(self._cells(rows[n])) for i, n in enumerate(rows)})
            self.connection.register("given", table)
            run("INSERT INTO input SELECT * FROM given")
            return
        records = zip(*(self._cells(rows[name]) for name in rows), strict=True)
        if self.dialect == "sqlite":
            places = ", ".join("?" * len(names))
            self.connection.executemany(f"INSERT INTO input VALUES ({places})", records)
            return
        with self.connection.cursor().copy("COPY input FROM STDIN") as copy:
            for record in records:
                copy.write_row(record)
        run("ANALYZE input")

    @staticmethod
    def _cells(column):
        """A float's NaN stays one at every other row, since engines tell it from NULL."""
        cells = column.astype(str) if column.dtype.kind == "M" else column
        keeps_nan = column.dtype.kind == "f"
        each = enumerate(zip(cells.tolist(), column.isna(), strict=True))
        return [None if gone and not (keeps_nan and i % 2) else cell for i, (cell, gone) in each]

    def answers(self, query):
        cursor = self.connection.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[each[0] for each in cursor.description])
