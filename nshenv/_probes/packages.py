"""The values of a record's `python_packages`."""

import functools
from typing import Any

from packaging.version import InvalidVersion, Version

from .._model.capture import current, shared
from .._system.errors import NshenvError
from . import builds
from .checkout import editable_checkout
from .digests import editable_source_sha256
from .distributions import Distribution, installed
from .git import checkout_of_editable
from .repository import start_reading

_BUILD_READERS = {
    "build": builds.build_of,
    "code_build": builds.code_build_of,
    "overwritten_by": lambda name: shared(builds.overwriters).get(name),
}
"""What is read only on request, since it takes as long as all the rest."""


@functools.lru_cache(maxsize=4096)
def version_by_value(text: str) -> str:
    """Return a version in one of the spellings that PEP 440 takes for it: `3.7` and `3.7.0.0` are `3.7.0`."""
    try:
        version = Version(text)
    except InvalidVersion:
        return text
    release = [*version.release, 0, 0]
    while len(release) > 3 and release[-1] == 0:
        release.pop()
    epoch = f"{version.epoch}!" if version.epoch else ""
    return epoch + ".".join(map(str, release)) + str(version).removeprefix(version.base_version)


def _values_of(name: str, copies: list[Distribution], with_builds: bool) -> dict[str, Any]:
    """Describe the copy of a package that Python would import."""
    state = current()
    first, *others = copies
    values: dict[str, Any] = {
        **vars(first.headers),
        "path": first.location,
        "installer": first.installer,
        "editable": False,
        "shadowed": [f"{other.version} in {other.location}" for other in others] or None,
    }
    if first.direct_url is not None or first.is_develop:
        for field in ("url", "commit", "subdirectory", "editable"):
            values[field] = state.read(field, functools.partial(_origin_field, first, field))
    folder = first.editable_folder()
    if folder:
        values["git"] = state.read("git", lambda: checkout_of_editable(folder))
        if values["git"] is None and folder.is_dir():
            outputs = state.run_dirs.values()
            values["source_sha256"] = state.read(
                "source_sha256", lambda: editable_source_sha256(folder, outputs)
            )
    if with_builds:
        for field, reader in _BUILD_READERS.items():
            values[field] = state.read(field, functools.partial(reader, name))
    return values


def _origin_field(copy: Distribution, field: str) -> Any:
    return getattr(copy.origin, field)


def installed_packages(with_builds: bool = False) -> dict[str, dict[str, Any]]:
    """Return the values of every package, by its normalised name."""
    state = current()
    found = shared(installed)
    if not with_builds:
        state.not_recorded += [f"python_packages.*.{field}" for field in _BUILD_READERS]
    for name, reason in found.broken.items():
        state.fail(f"{name}.shadowed" if name in found.copies else name, NshenvError(reason))
    for copies in found.copies.values():
        folder = copies[0].editable_folder()
        if folder:
            start_reading(editable_checkout, folder)
    packages = {}
    for name, copies in sorted(found.copies.items()):
        values = state.read(name, functools.partial(_values_of, name, copies, with_builds))
        if values is not None:
            packages[name] = values
    return packages
