import pytest

from nshenv import NshenvError
from nshenv._probes.slurm import MAX_HOSTS, expand_counts, expand_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("b,a a\tn[09-11,2]", "b a a n09 n10 n11 n2"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("a[1-2]b[1-2]c[1-2]", "a1b1c1 a1b1c2 a2b1c1 a2b1c2 a1b2c1 a1b2c2 a2b2c1 a2b2c2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[2-1]", "n[1", "n]", "n[]", "n[a]", "n[[1]]", f"n[0-{MAX_HOSTS}]"])
def test_bad_host_lists_are_refused(text):
    with pytest.raises(NshenvError):
        expand_hosts(text)


def test_the_largest_list_and_task_counts():
    assert len(expand_hosts(f"n[1-{MAX_HOSTS}]")) == 262_144
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
