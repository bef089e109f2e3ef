"""What `nshenv run --explain` prints."""

from collections import Counter
from collections.abc import Iterator

from .classify import PACKAGE_FILE, Category
from .launch import Watch


def explanation(watch: Watch) -> Iterator[str]:
    """Yield a line for each path that a run read or wrote. The files of a package or a data set share one.

    The inputs come last, where they stay on the screen.
    """
    usage = watch.usage
    classifier = usage.classifier
    found = {
        (path, classifier.of_use(used)) for path, used in (usage.inputs | (usage.everything or {})).items()
    }
    written = {*usage.writes.left_behind(), *usage.writes.declared}
    found = {item for item in found if item[0] not in written or item[1].category is not Category.PRODUCT}
    found.update((path, classifier.of_write(path)) for path in written)
    counts = Counter[tuple[Category, str, str]]()
    for path, (category, reason) in found:
        package = PACKAGE_FILE.fullmatch(path)
        if package and path in usage.sources:
            category, reason = Category.SOURCE, "it was loaded as code, and no package lists it"
        elif package:
            path = f"{package['site']}/{package['within'].partition('/')[0]}"
        if category is not Category.IN_DATA_SET:
            counts[category, watch.command.project.name_of(path), reason] += 1
    order = list(Category)
    for category, name, reason in sorted(counts, key=lambda line: (-order.index(line[0]), line[1])):
        count = counts[category, name, reason]
        yield f"{category.value:8} {name}{f' ({count} files)' if count > 1 else ''}: {reason}"
    for name, reason in sorted(watch.programs.escaped().items()):
        yield f"{'escaped':8} {name}: {reason}"
