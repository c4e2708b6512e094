"""A SQLite database as an episode's records."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from ..verifiers.attempt import Tables


def copy_database(source: Path, target: Path, records: Tables) -> None:
    """`source` is a database, or a `.sql` script that builds one. `records` are laid over its rows."""
    with closing(sqlite3.connect(target)) as copy, copy:
        if source.suffix == ".sql":
            copy.executescript(source.read_text(encoding="utf-8-sig"))
        else:
            with closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as original:
                original.backup(copy)
        for table, rows in records.items():
            keys = _key_columns(copy, table)
            for key, record in rows.items():
                values = dict(zip(keys, key.split("/", len(keys) - 1), strict=False)) | record
                _upsert(copy, table, keys, values)


def read_database(path: Path) -> Tables:
    """A record's id is its primary key, with `/` between several columns, or else its rowid."""
    tables: Tables = {}
    with closing(sqlite3.connect(path)) as database:
        listed = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite~_%' ESCAPE '~'"
        for (table,) in database.execute(listed).fetchall():
            keys = _key_columns(database, table)
            rows = database.execute(f"SELECT {', '.join(map(_quoted, keys))}, * FROM {_quoted(table)}")
            names = [column[0] for column in rows.description[len(keys) :]]
            tables[table] = {
                "/".join(map(str, row[: len(keys)])): dict(zip(names, row[len(keys) :], strict=True)) for row in rows
            }
    return tables


def _upsert(database: sqlite3.Connection, table: str, keys: list[str], values: dict[str, object]) -> None:
    cells = [json.dumps(each) if isinstance(each, dict | list) else each for each in values.values()]
    columns, where = list(map(_quoted, values)), " AND ".join(f"{_quoted(key)} = ?" for key in keys)
    update = f"UPDATE {_quoted(table)} SET {', '.join(f'{each} = ?' for each in columns)} WHERE {where}"
    if not database.execute(update, [*cells, *(values[key] for key in keys)]).rowcount:
        database.execute(
            f"INSERT INTO {_quoted(table)} ({', '.join(columns)}) VALUES ({', '.join('?' * len(cells))})", cells
        )


def _key_columns(database: sqlite3.Connection, table: str) -> list[str]:
    keys = database.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [table])
    return [name for (name,) in keys] or ["rowid"]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
