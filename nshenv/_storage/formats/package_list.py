"""A list of packages from any tool, with what it does not say of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.utils import canonicalize_name

from ..._model.document import UNLISTED_PACKAGES
from ..._secrets.redaction import redact_address
from .conversion import Fields

INSTALLERS_OWN = ("pip", "setuptools", "wheel")
"""A freeze or a lock leaves these out."""


@dataclass
class PackageList:
    """Collects a record's `python_packages`."""

    is_partial: bool = False
    packages: dict[str, Fields] = field(default_factory=dict)
    _unknown: set[str] = field(default_factory=set)

    def add(self, name: str, version: str | None = None, url: str | None = None, **more: object) -> None:
        """Add a package. One that is listed with two versions has no known one."""
        key = str(canonicalize_name(name))
        fields = {"version": version, "url": url and redact_address(url), **more}
        if self.packages.setdefault(key, fields) != fields:
            self.packages[key] = {}

    def has(self, name: str) -> bool:
        """Return whether a package is listed, under any spelling of its name."""
        return canonicalize_name(name) in self.packages

    def leave_open(self, paths: Iterable[str]) -> None:
        """Note packages, or fields of them, of which the list says nothing."""
        self._unknown.update(paths)

    def may_omit(self, names: Iterable[str]) -> None:
        """Note the packages that may be installed though they are not listed."""
        self.leave_open(name for name in names if name not in self.packages)

    def unusable(self) -> list[str]:
        """Return the paths for `with_gaps_named`."""
        versionless = (f"{name}.version" for name, item in self.packages.items() if not item.get("version"))
        unread = (f"{name}.commit" for name, item in self.packages.items() if not item)
        paths = [f"python_packages.{path}" for path in (*self._unknown, *versionless, *unread)]
        # No tool spells a URL as a record does.
        return [*paths, "python_packages.*.url", *([UNLISTED_PACKAGES] if self.is_partial else [])]
