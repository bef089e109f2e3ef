"""Absolute paths as text, which is many times faster than `pathlib` for a million of them."""


def is_within(path: str, *folders: str) -> bool:
    """Return whether a path is one of these folders, or lies below one."""
    return f"{path}/".startswith(tuple(folder.rstrip("/") + "/" for folder in folders))


def ancestors(path: str) -> list[str]:
    """Return the folders above an absolute path, the nearest first, without the root."""
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts) - 1, 1, -1)]


def outermost(folders: set[str]) -> set[str]:
    """Return those of some folders that lie within none of the others."""
    return {folder for folder in folders if folders.isdisjoint(ancestors(folder))}
