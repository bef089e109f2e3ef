"""What a training run ran on, what changed since, and how to get it back."""

import importlib
from typing import TYPE_CHECKING, Any

from ._model import safe_globals as _safe_globals

if TYPE_CHECKING:
    from . import cluster as cluster
    from ._attempt.program import record_run as record_run
    from ._attempt.program import watch as watch
    from ._bisect.bisection import bisect as bisect
    from ._compare.change import Change as Change
    from ._compare.check import MismatchError as MismatchError
    from ._compare.check import check as check
    from ._compare.diff import diff as diff
    from ._compare.listing import list_runs as list_runs
    from ._compare.lock import write_lock as write_lock
    from ._compare.report import Diff as Diff
    from ._lineage.why import why as why
    from ._model.markers import Kind as Kind
    from ._model.markers import ReadBy as ReadBy
    from ._sections.base import Section as Section
    from ._sections.batch import EnvironmentLSFInformationConfig as EnvironmentLSFInformationConfig
    from ._sections.batch import EnvironmentPBSInformationConfig as EnvironmentPBSInformationConfig
    from ._sections.class_information import (
        EnvironmentClassInformationConfig as EnvironmentClassInformationConfig,
    )
    from ._sections.conda import EnvironmentCondaConfig as EnvironmentCondaConfig
    from ._sections.conda import EnvironmentCondaPackageConfig as EnvironmentCondaPackageConfig
    from ._sections.git import GitRepositoryConfig as GitRepositoryConfig
    from ._sections.gpu import EnvironmentCUDAConfig as EnvironmentCUDAConfig
    from ._sections.gpu import EnvironmentGPUConfig as EnvironmentGPUConfig
    from ._sections.hardware import EnvironmentHardwareConfig as EnvironmentHardwareConfig
    from ._sections.inputs import EnvironmentInputConfig as EnvironmentInputConfig
    from ._sections.launcher import EnvironmentLauncherConfig as EnvironmentLauncherConfig
    from ._sections.linux import EnvironmentContainerConfig as EnvironmentContainerConfig
    from ._sections.linux import EnvironmentLinuxEnvironmentConfig as EnvironmentLinuxEnvironmentConfig
    from ._sections.packages import EnvironmentPackageConfig as EnvironmentPackageConfig
    from ._sections.root import EnvironmentConfig as EnvironmentConfig
    from ._sections.root import EnvironmentProblemConfig as EnvironmentProblemConfig
    from ._sections.root import EnvironmentSubclassFieldConfig as EnvironmentSubclassFieldConfig
    from ._sections.run import EnvironmentRunConfig as EnvironmentRunConfig
    from ._sections.slurm import EnvironmentSLURMInformationConfig as EnvironmentSLURMInformationConfig
    from ._sections.snapshot import EnvironmentSnapshotConfig as EnvironmentSnapshotConfig
    from ._sections.torch import EnvironmentTorchConfig as EnvironmentTorchConfig
    from ._storage.load import load as load
    from ._storage.load import save as save
    from ._system.errors import NshenvError as NshenvError
    from ._watch.launch import declare as declare
    from ._workspace.pack import pack as pack
    from ._workspace.rerun import rerun as rerun
    from ._workspace.snapshot import CodeSnapshot as CodeSnapshot
    from ._workspace.workspace import Restored as Restored
    from ._workspace.workspace import restore as restore

# Each name is imported on first use, so that a command pays only for what it needs.
_NAMES = {
    "_attempt.program": ["record_run", "watch"],
    "_bisect.bisection": ["bisect"],
    "_compare.change": ["Change"],
    "_compare.check": ["MismatchError", "check"],
    "_compare.diff": ["diff"],
    "_compare.listing": ["list_runs"],
    "_compare.lock": ["write_lock"],
    "_compare.report": ["Diff"],
    "_lineage.why": ["why"],
    "_model.markers": ["Kind", "ReadBy"],
    "_sections.base": ["Section"],
    "_sections.batch": ["EnvironmentLSFInformationConfig", "EnvironmentPBSInformationConfig"],
    "_sections.class_information": ["EnvironmentClassInformationConfig"],
    "_sections.conda": ["EnvironmentCondaConfig", "EnvironmentCondaPackageConfig"],
    "_sections.git": ["GitRepositoryConfig"],
    "_sections.gpu": ["EnvironmentCUDAConfig", "EnvironmentGPUConfig"],
    "_sections.hardware": ["EnvironmentHardwareConfig"],
    "_sections.inputs": ["EnvironmentInputConfig"],
    "_sections.launcher": ["EnvironmentLauncherConfig"],
    "_sections.linux": ["EnvironmentContainerConfig", "EnvironmentLinuxEnvironmentConfig"],
    "_sections.packages": ["EnvironmentPackageConfig"],
    "_sections.root": ["EnvironmentConfig", "EnvironmentSubclassFieldConfig", "EnvironmentProblemConfig"],
    "_sections.run": ["EnvironmentRunConfig"],
    "_sections.slurm": ["EnvironmentSLURMInformationConfig"],
    "_sections.snapshot": ["EnvironmentSnapshotConfig"],
    "_sections.torch": ["EnvironmentTorchConfig"],
    "_storage.load": ["load", "save"],
    "_system.errors": ["NshenvError"],
    "_watch.launch": ["declare"],
    "_workspace.pack": ["pack"],
    "_workspace.rerun": ["rerun"],
    "_workspace.workspace": ["Restored", "restore"],
    "_workspace.snapshot": ["CodeSnapshot"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

_safe_globals.install()

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name == "cluster":
            return importlib.import_module(".cluster", __name__)
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return list(_MODULES)
