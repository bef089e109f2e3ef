"""A real three-node SLURM in a temporary folder, listening on loopback only."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from support import run, wait_for, write

NODES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
_SEARCH = f"{os.environ['PATH']}:/usr/sbin"

# Addresses serve as node names, so that MASTER_ADDR resolves.
# MASTER_PORT follows from the job id, so the clusters of parallel test workers count from different ids.
_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
FirstJobId={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d-%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/d-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=5
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=DEFAULT CPUs=4 RealMemory=2000
NodeName=127.0.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=127.0.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
NodeName=127.0.0.3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def missing():
    """What the cluster needs and lacks here, if anything."""
    if not all(shutil.which(name, path=_SEARCH) for name in ("slurmctld", "slurmd", "munged", "sbatch")):
        return "SLURM (Debian: apt-get install slurm-wlm munge)"
    return None if os.geteuid() == 0 else "root, for the test cluster's daemons"


class Cluster:
    def __init__(self, conf):
        self.conf = conf

    def ask(self, *command):
        return run(*command, env={"SLURM_CONF": self.conf}, status=None).stdout.strip()

    def submit(self, script, *options):
        """Queue a batch script, and return its job's id."""
        file = write(".", {f"job{len(list(Path().glob('job*.sh')))}.sh": f"#!/bin/bash\nset -e\n{script}\n"})
        newest = max(file.glob("job*.sh"), key=lambda path: int(path.stem[3:]))
        return run("sbatch", "--parsable", *options, newest).stdout.strip()

    def state(self, job):
        return self.ask("squeue", "-h", "-j", job, "-o", "%T")

    def finish(self, job):
        """Wait for a job, and assert that it succeeded."""
        wait_for(lambda: not self.state(job), 240)
        output = "".join(path.read_text() for path in Path().glob(f"slurm-{job}*.out"))
        assert set(self.ask("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").split()) == {"COMPLETED"}, (
            output
        )
        return output

    def batch(self, script, *options):
        return self.finish(self.submit(script, *options))

    def hurry(self, job):
        """SLURM holds a requeued job back for two minutes. Started within the second, it may not launch."""
        wait_for(lambda: self.state(job) == "PENDING")
        self.ask("scontrol", "update", f"job={job}", "StartTime=now+4")

    def cancel_all(self):
        if jobs := self.ask("squeue", "-h", "-o", "%A").split():
            self.ask("scancel", *jobs)
            wait_for(lambda: not self.ask("squeue", "-h"))


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [item.getsockname()[1] for item in sockets]


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        folder.chmod(0o755)
        for inner in ("state", *(f"spool/{node}" for node in NODES)):
            (folder / inner).mkdir(parents=True)
        cluster, host = Cluster(folder / "slurm.conf"), socket.gethostname().partition(".")[0]
        cluster.conf.write_text(_CONF.format(host=host, folder=folder, ports=_free_ports(4)))
        env = {"PATH": _SEARCH, "SLURM_CONF": str(cluster.conf)}

        def start(*command):
            daemon = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        run("mungekey", "-c", "-k", folder / "key", env=env)
        files = {
            "socket": "munge.sock",
            "key-file": "key",
            "pid-file": "pid",
            "log-file": "log",
            "seed-file": "seed",
        }
        start("munged", "-f", "-F", *(f"--{option}={folder / file}" for option, file in files.items()))
        wait_for((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: cluster.ask("sinfo", "-h", "-o", "%D %T") == "3 idle", 60)
        yield cluster
        cluster.cancel_all()
