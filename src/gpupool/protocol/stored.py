"""Files that lie in a store, and the requests by which a node's folder serves as one.

A store is a bucket or a folder. It holds a file either plainly, as one object under the file's name, or as pieces that
are named by their content. Volumes and users' buckets are plain. What a job saves is in pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpupool.protocol.tree import Layout, below
from gpupool.protocol.wire import Empty, Message, Rpc
from gpupool.util.files import digest_of
from gpupool.util.frozen import frozen

PIECE_BYTES = 8 << 20
"""The most that one request moves."""
MOST_FILES = 2_000_000
"""In one source of data. A node holds their names in memory."""
UPLOADS = "uploads"
"""The folder, in the stack's bucket or else in the head's own, that has one for each local folder that jobs read."""

Piece = tuple[str, int]
"""An object's key, whose last part is the digest of its content, and its size."""


@frozen()
class Place:
    """Where a store is."""

    url: str
    """`s3://bucket/prefix`, `gs://bucket/prefix` or a folder. A relative folder lies in its node's own."""
    region: str | None = None
    endpoint: str | None = None
    """Of a bucket's service, if that is not the one that the node's own settings name."""
    by_role: bool = False
    """A node reaches this bucket by its own role."""
    node: str | None = None
    """The only node that sees this folder. The others reach its agent at `host` and `port`."""
    host: str | None = None
    port: int | None = None

    @property
    def scheme(self) -> str | None:
        """`s3` or `gs`, or None for a folder."""
        scheme, is_bucket, _ = self.url.partition("://")
        return scheme if is_bucket and scheme.isalnum() else None

    def below(self, name: str) -> Place:
        """The place of a folder in it."""
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")


@frozen()
class Span:
    """A stretch of one object."""

    key: str
    offset: int
    size: int
    version: str | None = None
    """What the object must still be. With None, any will do."""


@frozen()
class StoredFile:
    """One file in a store: the plain object `key`, or else `pieces`."""

    size: int
    mode: int
    modified: int
    """In nanoseconds."""
    version: str
    """Changes whenever the content does. It is empty for a log that is still growing."""
    key: str | None = None
    pieces: list[Piece] | None = None
    inherited: bool | None = None
    """The node got it from an earlier attempt, and has not changed it."""

    @property
    def content(self) -> str:
        """A name for its bytes: two files that have the same one are equal."""
        if self.pieces is None:
            return digest_of([self.version or [self.key, self.modified], self.size])
        return digest_of([piece_digest(key) for key, _ in self.pieces])

    def spans(self) -> Iterator[tuple[int, Span]]:
        """What to read for the whole file, each with its offset in the file."""
        if self.key is not None:
            for offset in range(0, self.size, PIECE_BYTES):
                yield offset, Span(self.key, offset, min(PIECE_BYTES, self.size - offset), self.version or None)
        offset = 0
        for key, size in self.pieces or ():
            yield offset, Span(key, 0, size)
            offset += size


def piece_digest(key: str) -> str:
    """The digest that a piece's content must have."""
    return key.rpartition("/")[2]


@dataclass
class Listing(Message):
    """A folder in a store, by relative name. The last three fields are those of a `Tree`."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    folders: dict[str, tuple[int, int]] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """Its folders and links."""
        return {"folders": self.folders, "links": self.links}

    @property
    def size(self) -> int:
        """Of all its files."""
        return sum(file.size for file in self.files.values())

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing at all."""
        return not (self.files or self.folders or self.links or self.missing)

    def below(self, folder: str) -> Listing:
        """The part that lies in one of its folders. For "", that is all."""
        if not folder:
            return self
        return Listing(
            below(folder, self.files),
            below(folder, self.folders),
            below(folder, self.links),
            below(folder, self.missing),
        )

    def update(self, other: Listing) -> None:
        """Add all that another has."""
        self.files |= other.files
        self.folders |= other.folders
        self.links |= other.links
        self.missing |= other.missing

    def under(self, folder: str) -> Listing:
        """The same, with every name in `folder`."""
        return Listing(
            {f"{folder}/{name}": file for name, file in self.files.items()},
            {f"{folder}/{name}": status for name, status in self.folders.items()},
            {f"{folder}/{name}": target for name, target in self.links.items()},
            {f"{folder}/{name}": why for name, why in self.missing.items()},
        )


@frozen()
class ListStored(Rpc[Listing]):
    """Ask for the file or the folder `name` in a store."""

    op = "list_stored"
    place: Place
    name: str
    most: int


@frozen()
class SpansRead(Message):
    """The spans that were `found`, one after another."""

    found: list[bool]
    body: bytes = b""


@frozen()
class GetStored(Rpc[SpansRead]):
    """Read from a store."""

    op = "get_stored"
    place: Place
    spans: list[Span]


@frozen()
class Versions(Message):
    """The version of each object that was stored, by its key."""

    by_key: dict[str, str]


@frozen()
class PutStored(Rpc[Versions]):
    """Write to a store. The files follow."""

    op = "put_stored"
    place: Place


@frozen()
class DeleteStored(Rpc[Empty]):
    """Remove objects from a store, and the folders that this empties."""

    op = "delete_stored"
    place: Place
    keys: list[str]


@frozen()
class JobOutput(Message):
    """A job's output as it comes home, and the store in which its objects lie."""

    place: Place
    listing: Listing
    saved: dict[str, float]
    """When each node of its latest attempt last saved a change."""


@frozen()
class GetOutput(Rpc[JobOutput]):
    """Ask a job's head what its output is now."""

    op = "get_output"
    job: str
