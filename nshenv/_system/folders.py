"""The names by which a folder is known to hold no one's data: a tool's, an environment's, or a run's outputs."""

import os

from .files import PathLike

SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})
"""Packages are installed into these."""

TOOL_FOLDERS = SITE_FOLDERS | {
    ".git", ".cache", ".nshenv", ".venv", ".pixi", "__pycache__", "node_modules", "conda-meta", "lost+found",
}  # fmt: skip
"""No search for code, records or checkpoints enters these."""

ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
"""A folder that holds one of these is a virtual or a conda environment."""

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
"""A folder that holds one of these is the top of a Python project's source."""

# The next two are part of the definitions of stored digests. A new name would make equal runs differ.

NOT_CONTENT = frozenset({".git", "__pycache__", ".cache", ".DS_Store", ".ipynb_checkpoints"})
"""The digest of an input folder leaves these out."""

OUTPUT_FOLDERS = frozenset({
    "lightning_logs", "nshtrainer_logs", "wandb", "mlruns", "outputs", "multirun",
    ".hydra", "__pycache__", ".ipynb_checkpoints", "node_modules", "site-packages",
})  # fmt: skip
"""An untracked file in one of these is no code."""


def is_site_folder(path: PathLike) -> bool:
    return os.path.basename(path) in SITE_FOLDERS
