"""Compiles the watch's native library into the wheel. Where that cannot be done, the wheel goes without it."""

import functools
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).parent / "nshenv/_observer/preload.c"
LIBRARY = "nshenv/_observer/libnshenv.so"
MACHINE = platform.machine()
IS_SUPPORTED = sys.platform == "linux" and MACHINE in ("x86_64", "aarch64") and sys.maxsize > 2**32

# The wrapper of `dlopen` must end in a jump, which older compilers make only with -O2.
FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]
FLAGS += ["-fno-delete-null-pointer-checks", "-fno-stack-protector", "-U_FILE_OFFSET_BITS", "-Wl,-z,now"]
# Before glibc 2.34, `dlsym` lies in libdl, and a newer system would not name that by itself.
SYSTEM_COMPILER = ("cc", "-Wl,--no-as-needed", "-l:libdl.so.2")
ZIG = (sys.executable, "-m", "ziglang", "cc", "-target", f"{MACHINE}-linux-gnu.2.17", "-ldl")
NEEDS_NEWER_GLIBC = re.compile(rb"GLIBC_(2\.(1[89]|[2-9][0-9])|ABI)")


@functools.cache
def compiled_by(compiler: tuple[str, ...]) -> bytes | None:
    """Return the library; None if this compiler is missing, fails, or makes one that an old node could not load."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "libnshenv.so")
        try:
            subprocess.run([*compiler, *FLAGS, str(SOURCE), "-o", str(output)], check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        library = output.read_bytes()
    return None if NEEDS_NEWER_GLIBC.search(library) else library


class NativeLibraryHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Ask for a compiler from the package index, if the system has none that serves."""
        return ["ziglang>=0.13"] if IS_SUPPORTED and not compiled_by(SYSTEM_COMPILER) else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = IS_SUPPORTED and (compiled_by(SYSTEM_COMPILER) or compiled_by(ZIG))
        if not library:
            self.app.display_warning(
                "nshenv's native library was not built. A watch will see only Python's files."
            )
            return
        # It is built in place, where an editable install finds it. A new file leaves running jobs their old one.
        file = Path(self.root, LIBRARY)
        file.unlink(missing_ok=True)
        file.write_bytes(library)
        if version != "editable":
            build_data["artifacts"].append(f"/{LIBRARY}")
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-linux_{MACHINE}"
