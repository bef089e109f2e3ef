"""What a run has used so far, gathered from the entries of its logs, and the digests of it."""

import hashlib
import math
import os
import queue
from collections import deque
from collections.abc import Callable, Container

from packaging.utils import canonicalize_name

from .._probes import metadata
from .._probes.inputs import SMALL_FILE, Budget, Digest, add_hub_entry, digest_input, hub_entry
from .._regex import regex
from .._system.errors import NshenvError, describe
from .._system.files import MIB, read_bytes, read_text, sha256_of
from .._system.time_limit import LEAST_TIME, deadline_in, in_background, keep_alive
from .classify import PACKAGE_FILE, Category, Classifier, Use, Used
from .data_sets import MANY_FILES, data_sets_among
from .hugging_face import cache_name, digest_of_rows, hub_entry_of_file
from .paths import is_within, outermost
from .processes import is_launcher
from .variables import SHELL_SCRIPTS, Variables

DigestOrReason = Digest | str
"""A digest, or why there is none."""

_CHANGED_TOO_SOON = "it changed before its digest could be taken"
_MOST_FILES = 20_000
_MOST_LISTED = 200
_MOST_EXPLAINED = 100_000
_ROLL_UP_EVERY = 500
_MOST_SECONDS_FOR_ONE = 600.0
_LARGEST_HASHED_AT_ONCE = 16 * MIB
_LARGEST_OF_A_PACKAGE = 2 * MIB
"""A larger library of a package is checked by its size alone."""
_LOOKED_INTO = (".py", ".yaml", ".yml", *SHELL_SCRIPTS)
_MOST_ONLY_LISTED = 3
"""A run that lists more folders than this, and reads nothing in them, is searching for something."""
_COMPILED_MODULE = regex(r"\.(cpython-[^/]*|abi3)\.so$")
# Python loads these for every process of an environment, whatever it runs.
_START_UP_FILE = regex(r"_distutils_hack/|_virtualenv\.py|__editable__|[^/]*\.pth$")


def digest_or_reason(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> DigestOrReason:
    """Return the digest of a file, or of those files of a folder that count."""
    try:
        return digest_input(path, budget, counts)
    except (OSError, NshenvError) as error:
        return describe(error)


class Hasher:
    """A thread that works through large files and folders, so that small ones need not wait behind them."""

    def __init__(self, classifier: Classifier) -> None:
        self.waiting: queue.SimpleQueue[Used | None] = queue.SimpleQueue()
        self._writes = classifier.writes
        self._budget = Budget(math.inf)
        self.end = math.inf
        self._thread = in_background(self._work, or_now=False)

    def digest_as_seen(self, used: Used, budget: Budget) -> DigestOrReason:
        """Return the digest of a file as it was when it was seen, or of a folder without what the run produced."""
        if used.use is not Use.DECLARATION and cache_name(used.path):
            rows = digest_of_rows(used.path)
            return Digest("file", sha256=rows) if rows else _CHANGED_TOO_SOON
        has_changed = False

        def counts(path: str, info: os.stat_result) -> bool:
            nonlocal has_changed
            if cache_name(path):
                return False
            if info.st_mtime_ns < self._writes.started_ns:
                return True
            is_produced = self._writes.produced(path, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)
            # A time in the future tells nothing; an archive may have brought it.
            has_changed = has_changed or (not is_produced and info.st_ctime_ns >= self._writes.started_ns)
            return not is_produced

        digest = digest_or_reason(used.path, budget, counts)
        return _CHANGED_TOO_SOON if has_changed or (used.size >= 0 and not used.is_unchanged()) else digest

    def _work(self) -> None:
        for used in iter(self.waiting.get, None):
            self._budget.deadline = min(deadline_in(_MOST_SECONDS_FOR_ONE), self.end)
            if used.needs_digest:
                used.result = self.digest_as_seen(used, self._budget)

    def finish(self, seconds: float) -> None:
        """Give what is left some seconds, and wait for it if there are any."""
        self.end = self._budget.deadline = deadline_in(seconds)
        self.waiting.put(None)
        if self._thread and seconds:
            self._thread.join(seconds + LEAST_TIME)


class PackageFiles:
    """The packages that a run used, and their loaded files that are not as installed."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.compiled: set[str] = set()
        """Those of the used packages from which a compiled module or a library was loaded."""
        self.edited: dict[str, DigestOrReason] = {}
        """By path among the packages."""
        self._records: dict[str, dict[bytes, list[tuple[str, list[bytes]]]]] = {}
        """For each folder of packages and each top name in it, the packages with their RECORDs' lines."""
        self._by_conda: set[tuple[str, str]] = set()
        self._seen: set[str] = set()

    def _read_records(self, site: str) -> None:
        self._records[site] = {}
        for entry in os.listdir(site) if os.path.isdir(site) else ():
            if entry.endswith(".dist-info"):
                name = canonicalize_name(entry.partition("-")[0])
                lines = metadata.lines_of(f"{site}/{entry}") or []
                if read_text(f"{site}/{entry}/INSTALLER") == "conda":
                    self._by_conda.add((site, name))
                for top in metadata.top_names(lines):
                    self._records[site].setdefault(top, []).append((name, lines))

    def add(self, used: Used) -> bool:
        """Note a file among the packages that was used. Return whether it belongs there."""
        match = PACKAGE_FILE.fullmatch(used.path)
        assert match is not None
        site, path = match.groups()
        if used.path in self._seen or _START_UP_FILE.match(path) or "-info/" in path:
            return True
        if site not in self._records:
            self._read_records(site)
        start = os.fsencode(path) + b","
        top, slash, _ = start.partition(b"/")
        listings = {}
        for name, lines in self._records[site].get(top + slash, ()):
            for listed in metadata.parsed(metadata.starting_with(lines, start)):
                listings[listed] = name
                self.used.add(name)
        if not listings:
            return False
        self._seen.add(used.path)
        if used.use is Use.LIBRARY:
            self.compiled.update(listings.values())
        # conda rewrites the paths within libraries as it installs them.
        if not path.endswith(".py") and any((site, name) in self._by_conda for name in listings.values()):
            return True
        if path.endswith(".py") or used.size <= _LARGEST_OF_A_PACKAGE:
            is_as_listed = any(listed.is_on_disk(site) for listed in listings)
        else:
            is_as_listed = any(listed.size in (0, used.size) for listed in listings)
        if not is_as_listed and used.is_unchanged():
            self.edited[path] = Digest("file", sha256=sha256_of(used.path))
        if not used.is_unchanged():
            self.edited[path] = _CHANGED_TOO_SOON
        return True


class Usage:
    """The files that a run used, by what they are to it. Each gets its digest soon after it is first seen."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.writes = classifier.writes
        self.packages = PackageFiles()
        self.variables = Variables()
        self.hasher = Hasher(classifier)
        self.sources: dict[str, Used] = {}
        self.inputs: dict[str, Used] = {}
        """Files, data sets, and the folders that were declared or given as arguments."""
        self.libraries: dict[str, Used] = {}
        self.caches: dict[str, Used] = {}
        self.system_libraries: set[str] = set()
        self.package_libraries: set[str] = set()
        self.hub: dict[str, Digest] = {}
        self.listed: set[str] = set()
        """The user's folders whose entries the run has listed."""
        self.unseen: set[str] = set()
        self.secret_files: set[str] = set()
        """The project's files that were read and, being named as secrets are, get no digest."""
        self.contents: dict[str, bytes] = {}
        """The sources as they were loaded, for a run with no repository, while there is room."""
        self.room_for_contents = -1
        self.everything: dict[str, Used] | None = None
        """Each path that was used, if that is to be explained."""
        self._fresh: deque[Used] = deque()
        self._inputs_at_last_roll_up = 0

    def _keep(self, table: dict[str, Used], used: Used) -> None:
        known = table.get(used.path)
        if known:
            known.use = max(known.use, used.use, key=list(Use).index)
        elif len(table) >= _MOST_FILES:
            self.unseen.add(f"it used over {_MOST_FILES:,} files that form no data set")
        else:
            table[used.path] = used
            self._fresh.append(used)

    def add(self, used: Used) -> Category:
        """Note a file or folder that was read, loaded, started, declared, or named by an argument."""
        path = used.path
        if self.everything is not None and len(self.everything) < _MOST_EXPLAINED:
            known = self.everything.setdefault(path, used)
            if known.tool or used.use is Use.SOURCE:
                self.everything[path] = used
        category = self.classifier.of_use(used).category
        is_code = used.use is Use.SOURCE or _COMPILED_MODULE.search(path)
        if category is Category.INPUT:
            self._keep(self.inputs, used)
        elif category is Category.SOURCE or (category is Category.LIBRARY and is_code):
            self._keep(self.sources, used)
        elif category is Category.LIBRARY:
            self._keep(self.libraries, used)
        elif category is Category.CACHE and path.endswith(".arrow"):
            self._keep(self.caches, used)
        elif category is Category.HUB and (entry := hub_entry_of_file(path)):
            add_hub_entry(self.hub, *entry)
        elif category is Category.SYSTEM and used.use is Use.LIBRARY and not is_code:
            self.system_libraries.add(path)
        elif category is Category.SECRET:
            self.variables.learn_from_dotenv(path)
            if self.classifier.is_in_project(path) and len(self.secret_files) < MANY_FILES:
                self.secret_files.add(path)
        elif category is Category.PACKAGE:
            if used.use is Use.LIBRARY:
                self.package_libraries.add(path)
            # Code that no package lists is a source like any other.
            if not self.packages.add(used) and is_code:
                self._keep(self.sources, used)
        if len(self.inputs) >= self._inputs_at_last_roll_up + _ROLL_UP_EVERY:
            self._roll_up()
        return category

    def add_named(self, path: str, use: Use) -> None:
        """Note a path that was declared as an input, or that an argument may name."""
        entry = hub_entry(path)
        if entry:
            add_hub_entry(self.hub, *entry)
        elif os.path.isfile(path):
            if use is Use.DECLARATION or not is_launcher(path):
                self.add(Used.of(path, use, os.stat(path)))
        elif use is Use.DECLARATION or (os.path.isdir(path) and not self.classifier.is_broad(path)):
            self.add(Used(path, use))

    def add_listed(self, folder: str) -> None:
        if len(self.listed) < _MOST_LISTED and not self.classifier.by_place(folder):
            self.listed.add(folder)

    def folders_of_data(self, on_python_path: Container[str]) -> list[str]:
        """Return the listed folders that the run did not write into, and that Python did not list to import from."""
        with_code = {os.path.dirname(path) for path in self.sources}
        folders = (folder for folder in self.listed - with_code if folder not in on_python_path)
        is_broad = self.classifier.is_broad
        return sorted(
            folder for folder in folders if not is_broad(folder) and not self.writes.touched(folder)
        )

    def add_only_listed(self, on_python_path: Container[str]) -> None:
        """At the end, take for inputs the project's folders of which the run has used nothing but the names."""
        used = [*self.inputs, *self.sources, *self.secret_files]
        tops = outermost(set(self.folders_of_data(on_python_path)))
        unread = [
            top for top in tops if not any(is_within(path, top) or is_within(top, path) for path in used)
        ]
        for folder in unread if len(unread) <= _MOST_ONLY_LISTED else ():
            if os.path.isdir(folder) and self.classifier.is_in_project(folder):
                self.add(Used(folder, Use.LISTING))
        self.take_digests()

    def _roll_up(self) -> None:
        """Replace the files of each data set by its folder."""
        classifier = self.classifier
        files = [
            path for path, used in self.inputs.items() if used.size >= 0 and used.use is not Use.DECLARATION
        ]
        if len(files) >= MANY_FILES:
            found = data_sets_among(files, classifier.data_sets, classifier.is_broad)
            classifier.data_sets = outermost(found)
            for path in (*filter(classifier.data_set_of, files), *(found - classifier.data_sets)):
                if path in self.inputs and self.inputs[path].use is not Use.DECLARATION:
                    self.inputs.pop(path).needs_digest = False
            for folder in classifier.data_sets:
                self._keep(self.inputs, Used(folder, Use.OPEN))
        self._inputs_at_last_roll_up = len(self.inputs)

    def _script_digest(self, used: Used) -> DigestOrReason:
        """Return the digest of a script or a config, and look into it as well."""
        try:
            content = read_bytes(used.path)
        except OSError:
            return _CHANGED_TOO_SOON
        if used.path in self.sources and len(content) <= self.room_for_contents:
            self.contents[used.path] = content
            self.room_for_contents -= len(content)
        if not PACKAGE_FILE.fullmatch(used.path):
            self.variables.learn_from(used.path, content)
        digest = Digest("file", len(content), sha256=hashlib.sha256(content).hexdigest())
        return digest if used.is_unchanged() else _CHANGED_TOO_SOON

    def take_digests(self) -> None:
        """Hash the small files that are new since the last call, and queue the large ones and the folders."""
        if self._fresh:
            self._roll_up()
        while self._fresh:
            keep_alive()
            used = self._fresh.popleft()
            if not used.needs_digest:
                continue
            if not 0 <= used.size <= _LARGEST_HASHED_AT_ONCE:
                self.hasher.waiting.put(used)
            elif used.size <= SMALL_FILE and (used.use is Use.SOURCE or used.path.endswith(_LOOKED_INTO)):
                used.result = self._script_digest(used)
            else:
                used.result = self.hasher.digest_as_seen(used, Budget(math.inf))
