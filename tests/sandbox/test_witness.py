"""Each way in which a command can change a path is noted, and nothing else is."""

import os
import subprocess
import sys

import pytest

from code_agent._sandbox.witness import witness

PYTHON = f"{sys.executable} -c"


@pytest.mark.parametrize(
    ("command", "covered"),
    [
        ("cat a dir/in; ls -R; mkdir -p dir", []),
        ("echo 1 >> a; cd dir; : > ../dir/./new", ["a", "dir/new"]),
        ("echo 1 > link; echo 1 > dangling; echo 1 > way/in", ["a", "made", "dir/in"]),
        ("rm link; ln -s a other", ["link", "other"]),
        ("mv dir moved", ["dir/in", "dir/new", "moved/in"]),
        ("rm -r dir", ["dir/in"]),
        ("chmod +x a; sed -i s/1/2/ dir/in", ["a", "dir/in"]),
        ("exec 3< a 4< dir/in; echo 1 >> /dev/fd/3; chmod +x /proc/self/fd/4", ["a", "dir/in"]),
        (
            f'{PYTHON} \'import os; os.truncate("a", 0); os.fchmod(os.open("dir/in", 0), 0o600)\'',
            ["a", "dir/in"],
        ),
    ],
)
def test_it_notes_what_a_command_changes(tmp_path, command, covered):
    (work := tmp_path.resolve() / "work/dir").mkdir(parents=True)
    work = work.parent
    for name in ("a", "dir/in"):
        (work / name).write_text("1\n")
    for name, target in {"link": "a", "dangling": "made", "way": work / "dir"}.items():
        (work / name).symlink_to(target)
    seen = witness([work], {}, tmp_path)
    subprocess.run([*seen.words, "/bin/sh", "-ec", command], cwd=work, check=True, capture_output=True)
    names = ["a", "dir/in", "dir/new", "made", "link", "other", "moved/in"]
    assert {name for name in names if seen.covering()(str(work / name))} == set(covered)


def test_a_hard_link_counts_only_if_one_of_its_names_was_written(tmp_path):
    work = tmp_path.resolve()
    for name in ("written", "other"):
        (work / name).touch()
        (work / f"{name}-too").hardlink_to(work / name)
    seen = witness([work], {}, tmp_path)
    subprocess.run([*seen.words, "/bin/sh", "-c", "echo 1 >> written"], cwd=work, check=True)
    assert [seen.covering()(str(work / name)) for name in ("written-too", "other-too")] == [True, False]


def test_the_command_runs_as_it_would_without(tmp_path):
    line = ["/bin/sh", "-c", "env; grep SigIgn /proc/self/status; ls /proc/self/fd; exit 7"]
    words, env = witness([], {}, tmp_path).words, {"PATH": os.defpath, "ODD": "a=b\n"}
    plain, watched = (subprocess.run(each, env=env, capture_output=True) for each in (line, [*words, *line]))
    assert (watched.returncode, watched.stdout, watched.stderr) == (7, plain.stdout, b"")


def test_where_it_cannot_listen_everything_counts(tmp_path):
    outer, inner = witness([], {}, tmp_path), witness([], {}, tmp_path)
    subprocess.run([*outer.words, *inner.words, "/bin/sh", "-c", ":"], check=True)
    assert (outer.covering()("/any"), inner.covering()("/any")) == (False, True)
