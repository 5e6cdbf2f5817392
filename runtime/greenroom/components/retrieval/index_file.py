"""One tenant's collection in an index's SQLite file. Every call blocks, and has a connection of its own.

It uses APSW, which brings its own SQLite, because many builds of Python's sqlite3 cannot load extensions.
The table is an ordinary one: sqlite-vec's virtual table also scans every vector, and filters only on fixed columns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from greenroom.components.retrieval.protocols import LOADED_FROM
from greenroom.core.codec import Codec, json_form, pack, unpack
from greenroom.core.extras import needing_extra
from greenroom.schema.documents import Document
from greenroom.schema.errors import InvalidInput, StoreError

with needing_extra("retrieval"):
    import apsw
    import sqlite_vec

_FORMAT = int.from_bytes(b"GRi1")
_BUSY_MILLISECONDS = 30_000
_DOCUMENT: Codec[Document] = Codec(Document)
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS documents (
        tenant TEXT NOT NULL, collection TEXT NOT NULL, searchable INTEGER NOT NULL, id TEXT NOT NULL,
        source TEXT NOT NULL, revision TEXT NOT NULL, model TEXT, metadata BLOB NOT NULL, vector BLOB,
        document BLOB NOT NULL, PRIMARY KEY (tenant, collection, searchable, id)
    );
    CREATE INDEX IF NOT EXISTS by_source ON documents (tenant, collection, source, searchable, revision);
    PRAGMA application_id = {_FORMAT};
"""
_OURS = "tenant = ? AND collection = ?"


@dataclass(frozen=True)
class IndexFile:
    """One tenant's collection in an index's SQLite file."""

    path: Path
    tenant: str
    collection: str
    model: str

    def write(self, documents: Sequence[Document], vectors: dict[str, list[float]] | None, prune: bool) -> None:
        """Without `vectors`, which go by text, the documents are kept only to be fetched by id."""
        searchable, ours = vectors is not None, (self.tenant, self.collection)
        with self._transaction("IMMEDIATE") as db:
            if prune:
                db.execute(f"DELETE FROM documents WHERE {_OURS} AND searchable = 1", ours)
            self._require_same_folders(db, documents, searchable)
            db.executemany(
                f"DELETE FROM documents WHERE {_OURS} AND source = ? AND searchable = ? AND revision != ?",
                [(*ours, source, searchable, revision) for source, revision in set(map(_version, documents))],
            )
            db.executemany(
                f"DELETE FROM documents WHERE {_OURS} AND searchable = ? AND id = ?",
                [(*ours, searchable, each.id) for each in documents],
            )
            if vectors:
                self._require_comparable(db, next(iter(vectors.values())))
            for each in documents:
                if vectors is None or each.text in vectors:
                    data = _DOCUMENT.dump(replace(each, score=None))
                    vector = sqlite_vec.serialize_float32(vectors[each.text]) if vectors else None
                    filtered_on = pack(json_form(data["metadata"]))
                    row = (searchable, each.id, *_version(each), self.model, filtered_on, vector, pack(data))
                    db.execute("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*ours, *row))
            if prune:
                kept = f"SELECT source FROM documents WHERE {_OURS} AND searchable = 1"
                db.execute(f"DELETE FROM documents WHERE {_OURS} AND source NOT IN ({kept})", ours * 2)

    def delete(self, ids: Sequence[str]) -> None:
        with self._transaction("IMMEDIATE") as db:
            for match in ("source = ?", "searchable IN (0, 1) AND id = ?"):
                rows = [(self.tenant, self.collection, each) for each in ids]
                db.executemany(f"DELETE FROM documents WHERE {_OURS} AND {match}", rows)

    def get(self, ids: Sequence[str]) -> list[Document]:
        with self._transaction("DEFERRED") as db:
            rows = db.executemany(
                f"SELECT document FROM documents WHERE {_OURS} AND searchable = 0 AND id = ?",
                [(self.tenant, self.collection, each) for each in ids],
            )
            return [_DOCUMENT.load(unpack(packed)) for (packed,) in rows]

    def nearest(self, vector: list[float], top_k: int, accepts: Callable[[Any], bool] | None) -> list[Document]:
        with self._transaction("DEFERRED") as db:
            self._require_comparable(db, vector)
            if accepts:
                db.create_scalar_function("accepts", lambda *packed: accepts(unpack(packed[0])), 1)
            rows = db.execute(
                f"SELECT document, 1 - vec_distance_cosine(vector, ?) AS score FROM documents WHERE {_OURS} "
                f"AND searchable = 1 {'AND accepts(metadata)' if accepts else ''} ORDER BY score DESC, id LIMIT ?",
                (sqlite_vec.serialize_float32(vector), self.tenant, self.collection, top_k),
            )
            return [replace(_DOCUMENT.load(unpack(packed)), score=score) for packed, score in rows]

    def _require_same_folders(self, db: apsw.Connection, documents: Sequence[Document], searchable: bool) -> None:
        query = f"SELECT metadata FROM documents WHERE {_OURS} AND source = ? AND searchable = ? LIMIT 1"
        folders = {_version(each)[0]: each.metadata[LOADED_FROM] for each in documents if LOADED_FROM in each.metadata}
        for source, folder in folders.items():
            packed = db.execute(query, (self.tenant, self.collection, source, searchable)).get
            if packed and (held := unpack(packed).get(LOADED_FROM, folder)) != folder:
                raise InvalidInput(
                    f"{source!r} from {folder} would replace the one from {held}. To keep both, load them through "
                    "one FolderLoader on a folder above them, or use two collections. If the folder has moved, "
                    "first remove its documents with index.delete(ids)."
                )

    def _require_comparable(self, db: apsw.Connection, vector: list[float]) -> None:
        query = f"SELECT model, vec_length(vector) FROM documents WHERE {_OURS} AND searchable = 1 LIMIT 1"
        held = db.execute(query, (self.tenant, self.collection)).get
        if held and held != (self.model, len(vector)):
            raise InvalidInput(
                f"Collection {self.collection!r} holds vectors from {held[0]!r} ({held[1]} dimensions), not from "
                f"{self.model!r} ({len(vector)}). Use that embedder, or index everything again with prune=True."
            )

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[apsw.Connection]:
        writing = mode == "IMMEDIATE"
        try:
            if writing:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if not self.path.exists():
                    self.path.touch(0o600)
            elif not self.path.exists():
                raise StoreError(f"There is no index at {self.path}. Check the path, or index some documents first.")
            with closing(apsw.Connection(str(self.path))) as db:
                db.set_busy_timeout(_BUSY_MILLISECONDS)
                db.enable_load_extension(True)
                db.load_extension(sqlite_vec.loadable_path())
                db.enable_load_extension(False)
                db.execute(f"BEGIN {mode}")
                if db.pragma("application_id") != _FORMAT:
                    if db.execute("SELECT count(*) FROM sqlite_schema").get:
                        raise StoreError(f"{self.path} is some other database. Give the index a file of its own.")
                    if not writing:
                        raise StoreError(f"The index at {self.path} is empty. Index some documents first.")
                    db.execute(_TABLES)
                yield db
                db.execute("COMMIT")
        except (apsw.Error, OSError) as error:
            raise StoreError(f"Cannot use the index at {self.path}: {error}") from None


def _version(document: Document) -> tuple[str, str]:
    return (document.origin.source, document.origin.revision) if document.origin else (document.id, "")
