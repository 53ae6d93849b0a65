import random
import re
import sqlite3
from dataclasses import replace

import pytest

from tests.changes.filters import bench_on
from wakegate.changes.entity import Column
from wakegate.changes.source import QueryError
from wakegate.model.errors import Invalid
from wakegate.sources.sql.filter.compile import compile_filter


@pytest.fixture(scope="module", params=["postgres", "sqlite", "mariadb"])
def bench(request, tmp_path_factory):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('screen') / 'app.db'}"
    else:
        url = request.getfixturevalue(request.param).create_database()
    with bench_on(url) as opened:
        yield opened


EVERYWHERE = {
    "": [1, 2, 3, 4, 5],
    "STATUS = 'Done' -- finished": [2],
    "/* a */ tasks.n = - -1": [1],
    "Name = 'it''s 100%'": [2],
    "Name LIKE '%:x'": [3],
    "Name LIKE '%!%' ESCAPE '!'": [2],
    "Name LIKE '[URGENT] -- ;'": [4],
    "n > .5 AND n<2": [1],
    "n<-1": [4],
    "lower(Status) IN ('done', 'today')": [2, 3],
    "CASE WHEN n > 1 THEN 1 ELSE 0 END = 1": [2],
    "CAST(n AS DECIMAL(5, 2)) * 2 = 4": [2],
    "id IN (SELECT task_id FROM notes WHERE body = 'bye')": [1],
    "EXISTS (SELECT * FROM [Task Notes] x WHERE x.task_id = tasks.id)": [1, 4],
    "(SELECT count(*) FROM notes t WHERE t.task_id = Tasks.id) > 1": [1],
    "id IN (SELECT a.task_id FROM notes AS a JOIN notes b ON a.task_id = b.task_id AND a.id < b.id)": [1],
}
SQL_SERVER = {
    "[Status] = 'Done'": [2],
    "[Tasks].[Status] = N'Done' OR [n] IN (0)": [2, 5],
    "[Due Date] < GETDATE()": [1, 4],
    "ISNULL([Status], 'none') = 'none'": [4],
}
OWN = {
    "postgres": {
        "Name = 'a\\b :x'": [3],
        "coalesce(data -> 'a', '1') = '\"x\"' OR data ? 'b'": [1],
        "Name !~* '^wbc' AND n = ANY (ARRAY[1, 2])": [2],
        "\"Due Date\"::timestamp with time zone AT TIME ZONE 'UTC' < now() - interval '4' hour": [1, 4],
        "extract(month FROM [Due Date]) = 6 AND [Due Date] > date '2020-01-01'": [4],
        "n::double precision IS NOT DISTINCT FROM 2 AND Name COLLATE \"C\" > 'a'": [2],
        "(string_to_array(Name, ' '))[1] = 'WBC' AND Name <> ALL ('{a}'::text[])": [1],
    },
    "sqlite": {
        "Name = 'a\\b :x'": [3],
        "coalesce(data ->> '$.a', '') == 'x'": [1],
        "Status = 'done' COLLATE NOCASE AND Name GLOB 'it*'": [2],
        "datetime(`Due Date`) < datetime('now', '-4 hours')": [1, 4],
    },
    "mysql": {
        "Name = 'a\\\\b :x'": [3],
        "Name = 'it\\'s 100%' AND Name LIKE '%\\%'": [2],
        "n--1 = 2": [1],
        "ISNULL(Status)": [4],
        "`Due Date` < DATE_SUB(NOW(), INTERVAL 4 HOUR) AND TIMESTAMPDIFF(DAY, `Due Date`, NOW()) > 1": [1, 4],
    },
}


def test_w10_names_match_in_any_case_and_percent_is_text(bench):
    assert bench.matching("Status = 'Requested'") == [1, 5]
    assert bench.matching("Name LIKE 'WBC%'") == [1]


def test_accepted_filters_select_the_rows_that_they_describe(bench):
    expected = EVERYWHERE | SQL_SERVER | OWN[bench.dialect]
    assert {text: bench.matching(text) for text in expected} == expected


def test_a_column_may_be_named_by_a_word_that_only_other_databases_reserve(bench):
    for name in ("release", "show", "call", "qualify", "type", "year"):
        entity = replace(bench.entity, columns=(Column(name, "int"),))
        assert compile_filter(f"{name} = 1 OR abs({name}) > 2", entity, bench.lookup).columns == {name}


REFUSED = {
    "1=1; DROP TABLE t": 'no ";"',
    "1=1) OR (1=1": 'has no "("',
    "pg_sleep(9) IS NULL": "function pg_sleep()",
    "id IN (SELECT id FROM salaries)": '"salaries" is not a declared entity',
    "secret = 1": 'no visible column "secret"',
    "Statuss = 'x'": 'did you mean "Status"',
    "WHERE n = 1": "no WHERE before",
    "n = 1 AND": "not one SQL condition",
    "n = 1, n = 2": "not one SQL condition",
    "n = 1 UNION SELECT 1": "not one SQL condition",
    "Name = 'x": "not closed",
    "-- nothing": "no condition",
    "n = 1 /*! OR secret = 1 */": "plain comments",
    "n = 1\0": "NUL",
    "tasks IS NOT NULL": 'no visible column "tasks"',
    "t.n = 1": 'no table here is called "t"',
    "(tasks.*) IS NULL": "not declared",
    "xmin = 1 OR rowid = 1": "no visible column",
    "(1, 1) IN (SELECT * FROM notes)": "not declared",
    "EXISTS (SELECT 1 FROM notes WHERE n = 1)": 'no visible column "n"',
    "EXISTS (SELECT 1 FROM notes NATURAL JOIN tasks)": "NATURAL",
    "EXISTS (SELECT 1 FROM notes JOIN tasks USING (secret))": "USING",
    "EXISTS (SELECT 1 FROM notes, salaries)": "not a declared entity",
    "EXISTS (SELECT 1 FROM (SELECT 1) x)": "declared entities only",
    "EXISTS (SELECT 1 FROM notes FOR UPDATE)": "clause",
    "EXISTS (WITH x AS (SELECT 1) SELECT 1 FROM x)": "",
    "n IN salaries": "",
    "CAST('salaries' AS regclass) IS NULL": "regclass",
    "pg_catalog.lower(Name) = 'x'": "",
    "current_user = 'x'": "",
    "n = @x": "",
    "n = :x": "",
    "count(*) > 1": "needs a subquery",
    "Name = 'a' 'b'": "side by side",
    "Name LIKE '[A-C]%'": "set of characters",
    "CHARINDEX('a', Name) > 1": "use LIKE",
    "(" * 1500 + "n" + ")" * 1500: "nested too deeply",
    "date(" * 23 + "n" + ")" * 23: "nested too deeply",
    "n = 1 OR " * 500 + "n = 1": "4,000 characters",
}
ARITHMETIC = {"[Due Date] > GETDATE() - 1": "count in days", "Name + 'x' = 'y'": "does not join text"}
REFUSED_BY = {
    "postgres": {
        "Name = E'\\x41'": "plain",
        'Status = "Done"': "single quotes",
        "Name::regrole = 1": "regrole",
    },
    "sqlite": ARITHMETIC
    | {
        'Status = "Done"': "single quotes",
        "(SELECT date 'x' FROM tasks) = 1": "DATE",
        "CAST([Due Date] AS DATE) = '2020-01-01'": "cast to date",
    },
    "mysql": ARITHMETIC
    | {"\"Status\" = 'x'": "name or text", "Name || 'x' = 'y'": "CONCAT", "n XOR 1": "XOR"},
}


def test_w11_each_unsafe_or_misleading_filter_is_refused_with_its_cause(bench):
    wrong = {}
    for text, cause in (REFUSED | REFUSED_BY[bench.dialect]).items():
        try:
            wrong[text] = bench.compile_filter(text).sql
        except Invalid as error:
            if cause not in str(error):
                wrong[text] = str(error)
    assert wrong == {}


def test_a_filter_that_reads_the_clock_or_another_table_is_not_stable(bench):
    moving = ["[Due Date] < GETDATE()", "[Due Date] < current_date", "id IN (SELECT task_id FROM notes)"]
    moving += {
        "postgres": ["[Due Date] < 'Today'", "[Due Date] < ('no' || 'w')::date", "age([Due Date]) > '1 day'"],
        "sqlite": ["[Due Date] < date('now')", "[Due Date] < date()", "n < strftime('%s')"],
        "mysql": ["[Due Date] < CURDATE()", "n < UNIX_TIMESTAMP()"],
    }[bench.dialect]
    fixed = ["Status IN ('x', 'today')", "date([Due Date]) < '2021-01-01'", "Name = 'snow'"]
    assert [text for text in moving + fixed if bench.compile_filter(text).is_stable] == fixed


def test_the_anchor_is_an_equality_that_the_whole_filter_implies(bench):
    def equality(text):
        found = bench.compile_filter(text).equality
        return found and (found.column, found.literals)

    assert equality("Status = 'Done' AND (n = 7 AND id > 1)") == ("n", ("7",))
    assert equality("n IN (1, 2) OR (3 = n AND id > 1)") == ("n", ("1", "2", "3"))
    assert equality("n = 1 OR id = 2 AND n = 3 OR id = 4") is None
    assert equality("id BETWEEN 1 AND n = 1") is None
    assert equality("NOT n = 1") is None
    assert (
        bench.compile_filter("n = 1 AND id > 1").equality.rest
        == bench.compile_filter("n = 2 AND id > 1").equality.rest
    )
    assert bench.compile_filter("EXISTS (SELECT 1 FROM notes WHERE task_id = tasks.id)").columns == {"id"}


GRAMMAR = {
    "C": [
        *("C AND C", "C OR C", "NOT C", "(C)", "C AND C", "(C OR C)", "C IS NOT TRUE", "C = C"),
        *("N = N", "N <> N", "N<N", "N >= N", "N IN (N, N)", "N NOT IN (N)", "N BETWEEN N AND N"),
        *("N NOT BETWEEN N AND N", "N IS NULL", "S IS NOT NULL", "S = S", "S LIKE S", "S NOT LIKE S"),
        *("n = 1", "n IN (0, 2)", "2 = id", "{Status} = 'Requested'", "/* ' */ C", "C -- )\n"),
        *("N IN (SELECT task_id FROM notes)", "EXISTS (SELECT 1 FROM notes x WHERE x.task_id = tasks.n)"),
    ],
    "N": ["n", "id", "tasks.n", "0", "1", "2", "2.5", "NULL", "N + N", "N - N", "N * N", "- N", "(N)",
          "N % 2", "abs(N)", "length(S)", "coalesce(N, N)", "CASE WHEN C THEN N ELSE N END"],
    "S": ["{Status}", "{Name}", "'Done'", "'%'", "'_o%'", "'it''s%'", "'%\\\\%'", "'%:x'", "'-- ;'",
          "lower(S)", "substr(S, 2)", "trim(S)", "nullif(S, S)"],
}  # fmt: skip
NOISE = [
    "secret",
    "date",
    "salaries",
    "tasks",
    "*",
    ".",
    ",",
    "(",
    ")",
    "'",
    '"',
    "`",
    "[",
    "]",
    "\\",
    ";",
    "--",
]
NOISE += ["/*", "*/", "#", "SELECT", "FROM", "IN", "AS", "::", "day", "text", "interval", "notes", "$$", "N"]


def generated(rng, symbol="C", depth=4):
    choices = [each for each in GRAMMAR[symbol] if depth > 0 or not re.search(r"\b[CNS]\b", each)]
    return re.sub(r"\b[CNS]\b", lambda found: generated(rng, found[0], depth - 1), rng.choice(choices))


def garbled(rng, text):
    words = text.split(" ")
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(words))
        words[at : at + rng.randint(0, 1)] = [rng.choice(NOISE)]
    return " ".join(words)


def outcome(bench, condition, alias):
    try:
        return bench.ids(condition, alias)
    except QueryError:
        return None


def test_generated_filters_mean_what_was_written_and_read_nothing_undeclared(bench):
    rng, compared, read = random.Random(7), 0, set()
    if bench.dialect == "sqlite":
        watching = lambda action, *place: (action == sqlite3.SQLITE_READ and read.add(place[:2])) or 0  # noqa: E731
    for round_ in range(2500):
        quote = bench.entity.dialect.quote
        text = generated(rng, depth=rng.randint(1, 4)).format(Status=quote("Status"), Name=quote("Name"))
        text = garbled(rng, text) if round_ % 2 else text
        try:
            screened = bench.compile_filter(text)
        except Invalid:
            continue
        written = outcome(bench, text, "")
        if bench.dialect == "sqlite":
            bench.snapshot.connection.set_authorizer(watching)
        rendered = outcome(bench, screened.sql, "t")
        if bench.dialect == "sqlite":
            bench.snapshot.connection.set_authorizer(None)
        elif rendered is not None:
            assert not re.search('secret|salaries|[`".]date', plan_of(bench, screened.sql)), text
        if written is not None:
            compared += 1
            assert rendered == written, text
            for equality in screened.equalities:
                split = (
                    f"t.{quote(equality.column)} IN ({', '.join(equality.literals)}) AND ({equality.rest})"
                )
                assert bench.ids(split) == written, text
    assert compared > 700
    assert not [place for place in read if {"secret", "date", "salaries"} & set(place)]


def plan_of(bench, condition):
    """The statement as the server understood it, without its literals."""
    query = f"SELECT id FROM tasks t WHERE ({condition})"
    if bench.dialect == "mysql":
        is_mariadb = "MariaDB" in bench.snapshot.connection.get_server_info()
        bench.snapshot.rows(f"EXPLAIN {'EXTENDED' if is_mariadb else ''} {query}")
        plan = bench.snapshot.rows("SHOW WARNINGS")[-1][2]
        return re.sub(r"'(?:[^'\\]|\\.)*'", "", plan)
    lines = (row[0] for row in bench.snapshot.rows(f"EXPLAIN VERBOSE {query}"))
    return re.sub(r"'[^']*'", "", " ".join(line for line in lines if "Output:" not in line))


def test_filters_that_differ_in_literals_alone_are_read_as_each_would_be_alone(bench):
    chance = random.Random(18)
    numbers, texts = ["0", "1", "2", "007", "30001"], ["'Done'", "''", "'now'", "'a 1'", "'50[%]'", "'it''s'"]
    shapes = ["n = N AND Status <> T", "Name LIKE T OR n IN (N, -N)", "[Due Date] < T", "n > N.N -- N", "n=N"]
    shapes += ["CAST(Name AS CHAR(N)) = T", "LEN(Name) = N", "Name = T T", "n = Ne1", "Name = NT"]

    def read(text, entity):
        try:
            return compile_filter(text, entity, bench.lookup)
        except Invalid as error:
            return str(error)

    for _ in range(400):
        pick = {"N": numbers, "T": texts}
        text = re.sub(r"\b[NT](?![a-df-zA-SU-Z])", lambda m: chance.choice(pick[m[0]]), chance.choice(shapes))  # noqa: B023
        assert read(text, bench.entity) == read(text, replace(bench.entity)), text
