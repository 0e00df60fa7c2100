"""Real package managers build in the sandbox, from a company's registry on loopback."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from functools import partial

import pytest

PASSWORD = "made-up-password"


def _rust():
    """The toolchain itself, since rustup's stand-in for it looks in the real home folder."""
    with suppress(OSError, subprocess.SubprocessError):
        return [subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip() + "/bin"]
    return []


@pytest.fixture(scope="module")
def programs():
    return [*_rust(), os.path.dirname(sys.executable), os.environ["PATH"]]


class Registry:
    def __init__(self, folder, port, requests):
        self.folder, self.requests = folder, requests
        self.url = f"http://127.0.0.1:{port}"
        self.with_login = f"http://me:{PASSWORD}@127.0.0.1:{port}"

    def publish(self, name, content):
        put(self.folder / name, content)


@pytest.fixture
def registry(programs, home, tmp_path):
    os.environ["PATH"] = ":".join(programs)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.headers["Authorization"])

    handler = partial(Handler, directory=tmp_path / "registry")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # A tool that goes to its public registry instead must fail here, and not leave the machine.
        os.environ["https_proxy"] = f"http://127.0.0.1:{server.server_port}"
        yield Registry(tmp_path / "registry", server.server_port, requests)
        server.shutdown()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (info := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return data.getvalue()


def pip(registry, home):
    files = {
        "company.py": "print('built')",
        "company-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: company\nVersion: 1\n",
        "company-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "company-1.dist-info/RECORD": "",
    }
    registry.publish("company/company-1-py3-none-any.whl", zipped(files))
    put(home / ".config/pip/pip.conf", f"[global]\nindex-url = {registry.with_login}/\n")
    return "python -m pip install -q --disable-pip-version-check -t lib company && python lib/company.py"


def npm(registry, home):
    about = {"name": "company", "version": "1.0.0"}
    files = {"package/package.json": json.dumps(about), "package/index.js": "console.log('built')"}
    registry.publish("company.tgz", tarred(files))
    versions = {"1.0.0": about | {"dist": {"tarball": f"{registry.url}/company.tgz"}}}
    registry.publish("company", json.dumps({"name": "company", "versions": versions}))
    put(home / ".npmrc", f"registry={registry.url}/\n{registry.url[5:]}/:_authToken={PASSWORD}\n")
    put(home / "project/package.json", "{}")
    return "npm install --no-audit --fetch-retries=0 company@1.0.0 && node node_modules/company"


def cargo(registry, home):
    package = '[package]\nname = "{}"\nversion = "1.0.0"\n'.format
    source = 'pub fn say() { println!("built") }'
    crate = tarred({"company-1.0.0/Cargo.toml": package("company"), "company-1.0.0/src/lib.rs": source})
    entry = {"name": "company", "vers": "1.0.0", "deps": [], "features": {}}
    registry.publish("co/mp/company", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))
    registry.publish("config.json", json.dumps({"dl": f"{registry.url}/crates"}))
    registry.publish("crates/company/1.0.0/download", crate)
    mirror = f'[source.crates-io]\nreplace-with = "own"\n[source.own]\nregistry = "sparse+{registry.url}/"\n'
    put(home / ".cargo/config.toml", f'{mirror}[registry]\ntoken = "{PASSWORD}"\n')
    put(home / ".cargo/credentials.toml", f'[registry]\ntoken = "{PASSWORD}"\n')
    put(home / "project/Cargo.toml", package("app") + '[dependencies]\ncompany = "1"\n')
    put(home / "project/src/main.rs", "fn main() { company::say() }")
    return "cargo run -q"


@pytest.mark.parametrize("project", [pip, npm, cargo])
def test_a_project_builds_with_the_address_and_without_the_credential(project, box, home, registry):
    script = project(registry, home)
    output = box(network=True).run(f"{script}; env; grep -rhs made-up ~")
    assert "built" in output.splitlines()
    assert PASSWORD not in output
    assert set(registry.requests) == {None}


def test_a_rule_gives_a_tool_its_credential_back(box, home, registry):
    script = npm(registry, home)
    assert "built" in box(network=True, auto_approve=["Read(~/.npmrc)"]).run(script).splitlines()
    assert set(registry.requests) == {f"Bearer {PASSWORD}"}
