import base64
import socket
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from code_agent import ConfigError
from code_agent.fleet import Worker
from code_agent.fleet.cloning import check_allowed, clone

TOKEN = "made-up-git-token"


def git(folder, *words):
    return subprocess.run(
        ["git", *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


@pytest.fixture
def remote(scripted_model, tmp_path):
    """A repo in which the file `which` names each ref."""
    (repo := tmp_path / "remote").mkdir()
    git(repo, "init", "-qb", "main")
    for ref in ("tags/v1", "heads/topic", "pull/1/head", "heads/main"):
        (repo / "which").write_text(ref)
        git(repo, "add", "which")
        git(repo, "update-ref", f"refs/{ref}", git(repo, "commit-tree", "-m", ref, git(repo, "write-tree")))
    git(repo, "update-server-info")
    return repo


@pytest.fixture
def served(remote):
    """Its URL on loopback, and the headers of each request."""
    seen = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            if self.path.startswith("/private"):
                self.send_response(401)
                self.send_header("WWW-Authenticate", "Basic")
                self.end_headers()
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=remote)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


async def test_a_branch_a_tag_a_commit_or_any_ref(remote, tmp_path):
    topic, pull = (git(remote, "rev-parse", each) for each in ("topic", "refs/pull/1/head"))
    refs = {None: "heads/main", "topic": "heads/topic", "v1": "tags/v1", "refs/pull/1/head": "pull/1/head"}
    for at, (ref, which) in enumerate({**refs, topic[:10]: "heads/topic", pull: "pull/1/head"}.items()):
        commit = await clone(remote.as_uri(), ref, folder := tmp_path / str(at), repos=[str(tmp_path)])
        assert (commit, (folder / "which").read_text()) == (git(remote, "rev-parse", f"refs/{which}"), which)
        assert git(folder, "status", "--porcelain") == ""
        assert folder.stat().st_mode & 0o077 == 0


async def test_what_cannot_be_cloned_is_explained_and_leaves_nothing(remote, served, tmp_path):
    git(tmp_path, "init", "-q", "empty")
    for url, ref, message in [
        (remote.as_uri(), "nowhere", "nowhere not found"),
        (remote.as_uri(), "0" * 39 + "1", "Cannot clone"),
        (f"{remote.as_uri()}-gone", None, "does not appear to be a git repository"),
        ((tmp_path / "empty").as_uri(), None, "has no commit"),
        (f"{served[0]}/private", None, "terminal prompts disabled"),
        ("ext::touch% ran", None, "needs a git URL"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await clone(url, ref, tmp_path / "clone", repos=[str(tmp_path), served[0]])
        assert not (tmp_path / "clone").exists()


async def test_a_silent_server_is_given_up(scripted_model, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"git://127.0.0.1:{server.getsockname()[1]}/a"
        with pytest.raises(ConfigError, match=r"more than 0\.2 s"):
            await clone(url, None, tmp_path / "a", repos=[url], timeout=0.2)
        monkeypatch.setattr("code_agent.fleet.cloning.ANSWER_S", 0.3)
        with pytest.raises(ConfigError, match="does not answer"):
            await clone(url, None, tmp_path / "a", repos=[url])
        assert not (tmp_path / "a").exists()


async def test_the_workers_credentials_stay_out_of_the_clone(remote, served, tmp_path):
    url, _ = served
    with_token = url.replace("//", f"//me:{TOKEN}@")
    git(remote, "config", "--global", f"url.{with_token}/.insteadOf", f"{url}/")
    for at, ref in enumerate([None, "refs/pull/1/head"]):
        await clone(f"{url}/.git", ref, folder := tmp_path / str(at), repos=[url])
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
    with pytest.raises(ConfigError) as raised:
        await clone(f"{url}/private", None, tmp_path / "refused", repos=[url])
    assert TOKEN not in str(raised.value)


async def test_a_login_goes_only_to_listed_repos(remote, served, tmp_path):
    url, seen = served
    helper = f"!f() {{ echo username=me; echo password={TOKEN}; }}; f"
    git(remote, "config", "--global", "credential.helper", helper)
    for repos in ([], [f"{url}/other"]):
        with pytest.raises(ConfigError, match="--repos does not cover"):
            await clone(f"{url}/private", None, tmp_path / "unlisted", repos=repos)
    assert seen == []
    with pytest.raises(ConfigError, match="Authentication failed"):
        await clone(f"{url}/private", None, tmp_path / "listed", repos=[url])
    assert base64.b64encode(f"me:{TOKEN}".encode()).decode() in seen[-1]


def test_the_workers_list_of_repos(tmp_path):
    def allowed(url, *repos):
        try:
            check_allowed(url, repos)
        except ConfigError:
            return False
        return True

    (tmp_path / "open").mkdir()
    (tmp_path / "open/link").symlink_to(tmp_path)
    shared, team = (tmp_path / "open").as_uri(), "https://git.invalid/team"
    assert not allowed(f"{team}/app") and not allowed("git@git.invalid:team/app")
    assert allowed(f"{team}/app", team) and allowed(f"{team}.git", team)
    assert allowed(f"{shared}/app", shared) and allowed("git@git.invalid:team/app", "git@git.invalid:")
    assert not allowed(f"{shared}/app") and not allowed(f"{team}/app", shared)
    assert not any(allowed(f"{team}{rest}", team) for rest in ("-b/app", "/../app", "/%2e%2e/app"))
    assert not any(allowed(f"{shared}/{rest}", shared) for rest in ("../app", "link/app", "%2e%2e/app"))
    assert not allowed("https://git.invalid.other/app", "https://git.invalid")


def test_a_worker_does_not_start_without_a_list_of_repos(scripted_model):
    with pytest.raises(ConfigError, match="name what it may clone: --repos"):
        Worker("127.0.0.1:1")
