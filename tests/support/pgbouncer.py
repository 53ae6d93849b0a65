"""A private PgBouncer in transaction mode."""

import signal

from tests.support.server import Server
from tests.support.tools import need


class PgBouncer(Server):
    """`with PgBouncer(postgres) as pooler`, then `pooler.url(database_url)`."""

    stop_signal = signal.SIGKILL  # what SIGTERM means depends on the version

    def __init__(self, postgres, pool_size=10):
        self.postgres = postgres
        self.pool_size = pool_size

    def prepare(self):
        # Round robin gives each transaction another session, so whatever leans on session state fails.
        (self.folder / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={self.postgres.port} user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
server_login_retry = 1
default_pool_size = {self.pool_size}
max_client_conn = 500
""")

    def command(self):
        return [need("pgbouncer", "apt-get install pgbouncer"), "pgbouncer.ini"]

    def url(self, direct_url):
        return direct_url.replace(f":{self.postgres.port}/", f":{self.port}/")
