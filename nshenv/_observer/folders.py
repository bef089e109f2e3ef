"""The places that hold no one's data: the system's folders, and the caches that variables name."""

KERNEL_FOLDERS = ("/proc/", "/sys/")
SYSTEM_FOLDERS = (
    *KERNEL_FOLDERS, "/etc/", "/run/", "/bin/", "/sbin/", "/lib/", "/lib32/", "/lib64/", "/System/", "/Library/",
    "/nix/store/", "/opt/rocm/", "/opt/nvidia/", "/opt/intel/",
    *(f"/var/{name}/" for name in ("cache", "lib", "log", "run", "spool")),
    *(f"/usr/{name}/" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}/" for name in ("bin", "lib", "lib64", "include", "share", "cuda", "nvidia")),
)  # fmt: skip
CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE",
    "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR", "UV_CACHE_DIR", "PIP_CACHE_DIR", "CUDA_CACHE_PATH", "WANDB_CACHE_DIR", "PYTHONPYCACHEPREFIX",
)  # fmt: skip
