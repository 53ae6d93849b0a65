"""A private MariaDB from the machine's binaries."""

import uuid

from sqlalchemy.exc import OperationalError

from tests.support.server import Server
from tests.support.sql import sql
from tests.support.tools import need

HOW = "apt-get install mariadb-server"
SMALL = ["--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0", "--innodb-use-native-aio=0"]


class MariaDB(Server):
    """`with MariaDB() as server`. `root` logs in without a password."""

    def _options(self):
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}", *SMALL]

    def prepare(self):
        login = "--auth-root-authentication-method=normal"
        self.run(need("mariadb-install-db", HOW), *self._options(), login, "--skip-test-db")

    def command(self):
        place = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
        return [need("mariadbd", HOW), *self._options(), *place, "--character-set-server=utf8mb4"]

    def ready(self):
        try:
            return sql(self.url(), "SELECT 1")
        except OperationalError:
            return False

    def url(self, database="mysql", user="root"):
        return f"mysql+pymysql://{user}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)
