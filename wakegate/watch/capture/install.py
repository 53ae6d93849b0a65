"""Makes each source's triggers match the settings: `wakegate migrate`, and the SQL that `--print` shows."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import structlog

from wakegate.routine.errors import Invalid
from wakegate.settings.root import Settings
from wakegate.watch.capture.kinds import KINDS, kind_of
from wakegate.watch.capture.naming import slug
from wakegate.watch.catalog import Catalog
from wakegate.watch.errors import SourceError
from wakegate.watch.sources.source import Snapshot, Source

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Step:
    summary: str
    statements: list[str]


@dataclass(frozen=True, slots=True)
class _Site:
    title: str
    source: Source
    entities: list[str]


def install(settings: Settings) -> list[str]:
    """Add, mend and remove triggers, in one transaction a source. Returns a line for each thing done.

    Raises Invalid or SourceError. It touches nothing that is already right.
    """
    done = []
    with closing(_catalog(settings)) as catalog:
        for site in _sites(catalog):
            if _planned(catalog, site):
                with _reaching(site), writing(site.source) as snapshot:
                    # Planned again under the lock, since another `migrate` may have come first.
                    for step in _steps(catalog, site, snapshot):
                        for statement in step.statements:
                            snapshot.connection.execute(statement)
                        done.append(f"{site.title}: {step.summary}")
    return done


def install_new(settings: Settings) -> None:
    """For `wakegate run` on a SQLite store, which migrates itself: capture its tables that never were.

    It mends and removes nothing, so a lost trigger still shows as an error.
    """
    own = [name for name, each in settings.entities.items() if each.capture and not each.source]
    with closing(_catalog(settings)) as catalog:
        for name in own:
            source = catalog.source(name)
            try:
                with writing(source) as snapshot:
                    if slug(name) not in KINDS["sqlite"].triggers.installed(snapshot):
                        entity = catalog.entity(snapshot, name)
                        for statement in kind_of(entity).triggers.installation(snapshot, entity):
                            snapshot.connection.execute(statement)
            except (Invalid, SourceError) as error:
                log.warning("capture_not_installed", entity=name, cause=str(error))


def install_sql(settings: Settings) -> str:
    """What `install` would run now, for a DBA. It only reads the sources. Empty if there is nothing to do."""
    lines = []
    with closing(_catalog(settings)) as catalog:
        for site in _sites(catalog):
            if steps := _planned(catalog, site):
                lines += [_comment(f"Change capture: run this in {site.title}."), "BEGIN;"]
                for step in steps:
                    lines += [_comment(step.summary), *(f"{each};" for each in step.statements)]
                lines += ["COMMIT;", ""]
    return "\n".join(lines)


@contextmanager
def writing(source: Source) -> Iterator[Snapshot]:
    with source.connect() as connection:
        connection.execute(KINDS[source.dialect.name].triggers.BEGIN)
        yield Snapshot(source, connection, None)
        connection.execute("COMMIT")


def _catalog(settings: Settings) -> Catalog:
    return Catalog(settings, settings.database_url.get_secret_value())


def _sites(catalog: Catalog) -> Iterator[_Site]:
    """Every database that may have triggers, those of entities that are gone from the settings too."""
    settings, captured = catalog.settings, defaultdict(list)
    for name, entity in settings.entities.items():
        if entity.capture:
            captured[(entity.source or "").casefold()].append(name)
    urls = {"": settings.database_url} | {name: each.url for name, each in settings.sources.items()}
    for name, url in urls.items():
        entities = captured[name.casefold()]
        if url.get_secret_value().strip().startswith(tuple(KINDS)):
            with closing(Source(url.get_secret_value())) as source:
                yield _Site(f'source "{name}"' if name else "wakegate's own database", source, entities)
        elif entities:
            raise Invalid(
                f'entity "{entities[0]}": capture needs PostgreSQL or SQLite; set `capture = false`'
            )


def _planned(catalog: Catalog, site: _Site) -> list[Step]:
    try:
        with _reaching(site), site.source.snapshot() as snapshot:
            return _steps(catalog, site, snapshot)
    except SourceError as error:
        if site.entities:
            raise
        log.warning("old_triggers_not_looked_for", cause=str(error))
        return []


def _steps(catalog: Catalog, site: _Site, snapshot: Snapshot) -> list[Step]:
    triggers = KINDS[site.source.dialect.name].triggers
    # By all the settings' entities, since two sources may be one database.
    wanted = {slug(name) for name, each in catalog.settings.entities.items() if each.capture}
    unwanted = sorted(set(triggers.installed(snapshot)) - wanted)
    steps = [Step(f"remove the capture {name}", triggers.removal(name)) for name in unwanted]
    for name in site.entities:
        entity = catalog.entity(snapshot, name)
        if statements := kind_of(entity).triggers.installation(snapshot, entity):
            steps.append(Step(f'capture entity "{name}" on {entity.sql}', statements))
    return steps


@contextmanager
def _reaching(site: _Site) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        is_refused = any(words in str(error) for words in ("permission", "must ", "read-only", "readonly"))
        mend = "; have a DBA run the SQL of `wakegate migrate --print`" if is_refused else ""
        raise SourceError(f"capture in {site.title}: {error}{mend}") from None


def _comment(text: str) -> str:
    return "-- " + " ".join(text.split())
