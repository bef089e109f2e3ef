"""Marks say at which step two runs part, and change nothing for the training."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, cli, run, write
from watching import watched

pytestmark = pytest.mark.torch

EXPECTED = {
    "seed": (1, "weights"),
    "order": (1, "gradients"),
    "dropout": (1, "gradients"),
    "rate": (2, "weights"),
    "label": (16, "weights"),
}
TORCHRUN = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=19633"]


@pytest.mark.parametrize(
    "ways",
    ["plain accumulation two_optimizers autocast lightning trainer", "ddp fsdp"],
    ids=["one process", "two ranks"],
)
def test_each_change_is_placed_and_the_weights_are_those_of_the_bare_run(ways):
    shutil.copy(Path(__file__).with_name("trainings.py"), "train.py")
    python = TORCHRUN if "ddp" in ways else [sys.executable]
    printed = run(*python, "train.py", *ways.split()).stdout
    bare, marked = (re.findall(rf"(?m)^{label} (.*)", printed) for label in ("bare", "marked"))
    assert marked == bare and {line.split()[0] for line in bare} == set(ways.split())
    for way in ways.split():
        expected = {
            name: EXPECTED[name] for name in (EXPECTED if way == "plain" else ("order", "rate", "label"))
        }
        found = {name: nshenv.diff(f"runs/{way}/none", f"runs/{way}/{name}").divergence for name in expected}
        assert {name: (item.step, item.part) for name, item in found.items()} == expected, way
        assert not any(item.is_rounding for item in found.values()), way
        assert "head.weight" in found["rate"].tensors or "net.head.weight" in found["rate"].tensors
        assert way != "plain" or nshenv.diff("runs/plain/none", "runs/plain/again").divergence is None
        assert nshenv.diff(f"runs/{way}/none", f"runs/{way}/summation").divergence.is_rounding, way


ODD = """
    import copy, pickle, sys, torch
    from torch import nn
    from torch._dynamo.utils import counters
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(500)))
    optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))
    model(torch.ones(2)).sum().backward()
    for _ in range(2**7):
        optimizer.step()

    class Hostile(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            assert function.__name__ not in ("take", "detach")
            return super().__torch_function__(function, types, arguments, options or {})
    table = nn.Embedding(9, 2, sparse=True)
    odd = [torch.ones(2, dtype=torch.complex64), torch.ones(2, device="meta"), torch.ones(0)]
    odd += [torch.tensor(float("nan")), torch.ones(2).as_subclass(Hostile)]
    odd = [item.requires_grad_() for item in odd]
    optimizer = torch.optim.SGD([*table.parameters(), *odd], 0.1)
    (table(torch.tensor([1])).sum() + odd[0].abs().sum() + odd[3]).backward()
    optimizer.step(), pickle.dumps(torch.optim.SGD(table.parameters(), 1))

    class Broken(torch.optim.Optimizer):
        def step(self):
            self.param_groups = None
    broken = Broken([torch.ones(1, requires_grad=True)], {})
    broken.step(), broken.step()

    small = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    adam = torch.optim.Adam(small.parameters(), foreach=False)
    @torch.compile(backend="eager")
    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            x = small[:2](x)
            with open("data.txt") as file:
                file.read()
            copy.deepcopy([id(x)])
            return small[2](x).float().sum()
    step = torch.compile(adam.step, backend="eager")
    for number in range(5):
        forward(torch.ones(2)).backward()
        adam.step() if number % 2 else step()
    print(dict(counters["stats"]), sum(counters["graph_break"].values()))
    print(small[0].weight.tolist(), table.weight.tolist(), torch.get_rng_state().sum())
"""


def test_odd_tensors_a_failing_hook_and_torch_compile_are_not_disturbed(repo):
    env = {"TORCH_LOGS": "dynamo,recompiles"}
    write(repo, {"data.txt": ""})
    record, finished = watched("0.1", script=ODD, env=env)
    assert list(record.inputs) == ["data.txt"]
    bare = run(sys.executable, "train.py", "0.1", env=env)
    assert finished.stdout == bare.stdout
    compiled = [re.findall(r"start tracing.*|Recompiling.*", each.stderr) for each in (finished, bare)]
    assert compiled[0] == compiled[1] != []
    large, odd, *_ = record.run.steps
    assert (list(large["marks"]), record.run.unseen) == ([str(2**power) for power in range(8)], [])
    assert (large["tensors"][0], large["tensors"][-1], len(odd["tensors"])) == ("0.weight", "499.bias", 3)
    # A run of sixteen million steps has 25 marks.
    assert len(json.dumps(large["tensors"])) + 25 * len(json.dumps(large["marks"]["1"])) < 100_000
    assert nshenv.diff(record, record).divergence is None


RESUMED = """
    import sys, torch
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = getattr(torch.optim, sys.argv[1])([weight], 0.1)
    for step in range(int(sys.argv[2])):
        weight.grad = torch.full([4], 0.5)
        optimizer.step()
    saved = optimizer.state_dict()
    import nshenv
    with nshenv.watch(sys.argv[3], skip=["python_packages", "git", "hardware"]):
        optimizer = type(optimizer)([weight], 0.1)
        if sys.argv[2] != "0":
            optimizer.load_state_dict(saved)
        for step in range(2):
            weight.grad = torch.full([4], float(sys.argv[4]))
            optimizer.step()
"""


def test_a_resumed_runs_marks_are_compared_only_with_those_of_the_same_steps():
    runs = {"fresh": (0, 1), "at 3": (3, 1), "at 3 too": (3, 2), "at 5": (5, 1)}
    calls = [
        [kind, str(at), f"{kind}/{name}", str(size)]
        for kind in ("Adam", "SGD")
        for name, (at, size) in runs.items()
    ]
    write(".", {"train.py": RESUMED})
    run(sys.executable, "-c", f"import runpy, sys\nfor sys.argv[1:] in {calls}: runpy.run_path('train.py')")
    for kind, step in (("Adam", 4), ("SGD", 1)):
        for other in ("fresh", "at 5"):
            assert nshenv.diff(f"{kind}/at 3", f"{kind}/{other}").divergence is None
        result = json.loads(
            cli("diff", f"{kind}/at 3", f"{kind}/at 3 too", "--format", "json", status=1).stdout
        )
        assert result["divergence"] == {
            "step": step,
            "in": "gradients",
            "size": 0.5,
            "rounding": False,
            "tensors": ["#0"],
        }
