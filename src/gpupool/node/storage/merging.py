"""Makes one folder of what a job's nodes and attempts have saved: for a retry, or to bring home. It reads nothing.

No file is dropped for the sake of another. Where two want one name, the second gets NAME.from-ORIGIN.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from gpupool.node.storage.manifests import OUTPUT, WORK, Manifest, shown_name
from gpupool.protocol.job_folder import UNFINISHED, link_in_output, name_in_output, other_name
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.tree import is_log, parents_of

SameContent = Callable[[StoredFile, StoredFile], bool]


def same_digests(one: StoredFile, other: StoredFile) -> bool:
    """Whether two files are known to be equal, without reading them."""
    return one.size == other.size and (not one.size or one.content == other.content)


@dataclass
class _Merged:
    """One attempt's parts together."""

    listing: Listing = field(default_factory=Listing)
    """Each name with the file of the lowest node rank."""
    writers: dict[str, list[tuple[Manifest, StoredFile]]] = field(default_factory=dict)
    """For each name that several nodes have with different content, all of them."""


def _merge_parts(parts: list[Manifest], same: SameContent) -> _Merged:
    merged = _Merged()
    listing = merged.listing
    parts = sorted(parts, key=lambda part: part.node_rank)
    replaced = {item for part in parts for item in part.replaced.items()}
    replaced_names = {name for name, _ in replaced}
    written: dict[str, list[tuple[Manifest, StoredFile]]] = {}
    for part in parts:
        for name, file in part.listing.files.items():
            if not file.inherited:
                written.setdefault(name, []).append((part, file))
            elif (name, file.content) not in replaced:
                listing.files.setdefault(name, file)
        for name, target in part.listing.links.items():
            if (name, target) not in replaced:
                listing.links.setdefault(name, target)
        for name, status in part.listing.folders.items():
            listing.folders.setdefault(name, status)
        where = f" on {part.node}" if len(parts) > 1 or part.node_rank else ""
        listing.missing |= {name + where: why for name, why in part.listing.missing.items()}
    for name, files in written.items():
        listing.files[name] = first = files[0][1]
        if not all(same(first, file) for _, file in files[1:]):
            merged.writers[name] = files
    # A folder that one node has removed goes, unless another has put something in it.
    for name in (replaced_names & listing.folders.keys()) - parents_of([*listing.files, *listing.links]):
        del listing.folders[name]
    return merged


def state_for(parts: list[Manifest], node_rank: int) -> Listing:
    """What a retry's node starts with: every node's files, and of those that share a name the one of its own rank."""
    merged = _merge_parts(parts, same_digests)
    files = {name: replace(file, inherited=True) for name, file in merged.listing.files.items()}
    for name, writers in merged.writers.items():
        files[name] = next((file for part, file in writers if part.node_rank == node_rank), files[name])
    whole = {name: file for name, file in files.items() if not name.endswith(UNFINISHED)}
    return Listing(whole, merged.listing.folders, merged.listing.links)


def _one_attempt(parts: list[Manifest], same: SameContent, with_deleted: bool) -> Listing:
    merged = _merge_parts(parts, same)
    files = merged.listing.files
    for name, writers in merged.writers.items():
        distinct = [files[name]]
        for part, file in writers:
            if not any(same(file, other) for other in distinct):
                distinct.append(file)
                files[other_name(name, part.node)] = file
    for part in parts if with_deleted else ():
        for name, file in part.deleted.items():
            files.setdefault(name, file)
    return merged.listing


def _add_leftovers(
    listing: Listing, earlier: Listing, attempt: int, passed_on: set[tuple[str, str]], succeeded: bool
) -> None:
    """Add what an earlier attempt wrote after its last state, so that no later one got it."""
    for name, file in earlier.files.items():
        present = listing.files.get(name)
        names = (name, name.rpartition(".from-")[0])
        if any((each, file.content) in passed_on for each in names) or (present and same_digests(present, file)):
            continue
        # Beside a job's results, the half of a checkpoint must not pass for one of them.
        keeps_name = (not present or present.inherited) if is_log(name) else not (present or succeeded)
        listing.files[name if keeps_name else other_name(name, f"attempt-{attempt}")] = file


def _as_output(part: Manifest, same: SameContent) -> Manifest:
    """A part as its output folder alone, with what was in its working folder moved into that."""
    output, work = part.listing.below(OUTPUT), part.listing.below(WORK)
    for name, file in work.files.items():
        shown = name_in_output(name)
        present = output.files.get(shown)
        if not (present and same(present, file)):
            output.files[other_name(shown, "workdir") if present else shown] = file
    for name, status in work.folders.items():
        if "/" in name:
            output.folders.setdefault(name_in_output(name), status)
    for name, target in work.links.items():
        output.links.setdefault(name_in_output(name), link_in_output(name, target))
    output.missing |= {name_in_output(name): why for name, why in work.missing.items()}
    deleted = {shown_name(name): file for name, file in part.deleted.items()}
    replaced = {shown_name(name): was for name, was in part.replaced.items()}
    return replace(part, listing=output, deleted=deleted, replaced=replaced)


def _make_way_for_folders(listing: Listing) -> None:
    folders = parents_of([*listing.files, *listing.folders, *listing.links]) | listing.folders.keys()
    for name in (folders | listing.links.keys()) & listing.files.keys():
        listing.files[other_name(name, "file")] = listing.files.pop(name)
    for name in folders & listing.links.keys():
        del listing.links[name]
        listing.missing[name] = "is a link on one node, and a folder on another"


def output_of(manifests: Iterable[Manifest], succeeded: bool, same: SameContent = same_digests) -> Listing:
    """A job's output as it comes home, from the last manifest of each of its parts."""
    newest_first = sorted((_as_output(part, same) for part in manifests), key=lambda part: -part.attempt)
    listing = None
    passed_on: set[tuple[str, str]] = set()
    for attempt, group in itertools.groupby(newest_first, lambda part: part.attempt):
        parts = list(group)
        own = _one_attempt(parts, same, with_deleted=listing is None and not succeeded)
        if listing is None:
            listing = own
        else:
            _add_leftovers(listing, own, attempt, passed_on, succeeded)
        if parts[-1] is not newest_first[-1]:
            for part in parts:
                passed_on |= part.replaced.items()
                passed_on |= {(name, file.content) for name, file in part.listing.files.items() if file.inherited}
    output = listing or Listing()
    _make_way_for_folders(output)
    return output
