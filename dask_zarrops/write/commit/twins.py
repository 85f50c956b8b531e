"""Names that differ only by case, which the default volumes of macOS and Windows take for one."""

from collections.abc import Iterable
from unicodedata import normalize

from dask_zarrops.errors import TargetError
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.metadata.consolidation import group_above
from dask_zarrops.storage.metadata.listed import listed_in
from dask_zarrops.write.commit.workspace import Workspace


def check_no_twins(paths: Iterable[str], workspace: Workspace) -> None:
    """Raise if two members of a new hierarchy would be stored in one place."""
    seen: dict[str, str] = {}
    for path in paths:
        twin = seen.setdefault(_folded(path), path)
        if twin != path and workspace.ignores_case():
            raise _taken_for_one(twin, path, workspace.location)


def check_is_not_a_twin(target: Location) -> None:
    """Raise if what is found at a target is a member of its group that has another name."""
    above = target.parent()
    if above is None or group_above(target) is None:
        return
    group, name = above
    names = [*listed_in(group)] or group.names()
    twins = [other for other in names if _folded(other) == _folded(name)]
    is_listed = normalize("NFC", name) in (normalize("NFC", twin) for twin in twins)
    if twins and not is_listed and not {name, twins[0]} <= set(group.names()):
        raise _taken_for_one(twins[0], name, group)


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()


def _taken_for_one(one: str, other: str, location: Location) -> TargetError:
    return TargetError(
        f"{location.label} ignores the case of names, so {other!r} would overwrite {one!r}; rename "
        "one of them, or write to a volume that tells them apart"
    )
