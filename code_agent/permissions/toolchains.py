"""What is known of the home folder's hidden entries. Each name is relative to the home folder."""

# ruff: noqa: SIM905

import sys

PROGRAMS = """
.pyenv .virtualenvs .venv .venvs .conda/envs .conda/pkgs .conda/environments.txt .pixi/bin .pixi/envs
.rye/py .rye/shims .rye/self .rye/tools .local/bin .local/lib .local/lib64 .local/include .local/pipx
.local/share/pipx .local/share/uv/python .local/share/uv/tools .local/share/virtualenvs .local/share/hatch
.local/share/pdm .local/share/pypoetry/venv .local/share/mamba/envs .local/share/jupyter/kernels
.cache/pip .cache/uv .cache/pre-commit .cache/pypoetry/virtualenvs .cache/huggingface/hub .cache/torch
.nvm .fnm .volta .nodenv .npm/_cacache .npm/_npx .npm-global/bin .npm-global/lib .node-gyp .pnpm-store
.yarn/bin .yarn/berry/cache .bun/bin .bun/install .deno/bin .local/share/fnm .local/share/pnpm .config/nvm
.config/yarn/global .cache/node .cache/node-gyp .cache/yarn .cache/ms-playwright .cache/Cypress
.cache/puppeteer .rustup .cargo/bin .cargo/env .cargo/registry .cargo/git .goenv .gvm .cache/go-build
.sdkman .jenv .jdks .m2/repository .m2/wrapper .m2/toolchains.xml .gradle/caches .gradle/wrapper .gradle/jdks
.ivy2/cache .ivy2/local .sbt/boot .cache/coursier .konan .rbenv .rvm .rubies .gem/ruby .gem/specs
.local/share/gem/ruby .composer/vendor .config/composer/vendor .dotnet .nuget/packages .ghcup .cabal/bin
.cabal/packages .cabal/store .stack/programs .stack/snapshots .stack/pantry .opam .elan .mix/archives
.hex/packages .pub-cache/bin .pub-cache/hosted .pub-cache/git .juliaup .julia/juliaup .julia/packages
.julia/artifacts .julia/compiled .julia/environments .julia/registries .swiftly .local/share/swiftly
.cache/zig .cache/bazelisk .conan2/p .terraform.d/plugin-cache .tfenv .asdf .local/share/mise .linuxbrew
.local/state/mise/trusted-configs .nix-profile .tool-versions .python-version .ruby-version .node-version
.nvmrc .editorconfig .gitignore .gitignore_global .gitattributes .config/git/ignore .config/git/attributes
.fonts .local/share/fonts .terminfo
""".split()
"""Toolchains and their caches, which are open."""

SETTINGS = {
    ".gitconfig": "GIT_CONFIG_GLOBAL",
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".config/go/env": "GOENV",
    ".condarc": "CONDARC",
} | dict.fromkeys(
    """
.config/git/config .pip/pip.conf .pydistutils.cfg .config/pypoetry/config.toml .config/pdm/config.toml
.conda/.condarc .config/conda/.condarc .mambarc .yarnrc .yarnrc.yml .config/pnpm/rc .config/pnpm/config.yaml
.bunfig.toml .config/.bunfig.toml .cargo/config.toml .cargo/config .m2/settings.xml .gradle/gradle.properties
.gradle/init.gradle .gradle/init.gradle.kts .gradle/init.d .sbt/repositories .gemrc .bundle/config
.composer/config.json .config/composer/config.json .nuget/NuGet/NuGet.Config .config/mise/config.toml
.cabal/config .stack/config.yaml .curlrc .wgetrc
""".split(),
    "",
)
"""Files that say where a tool connects, each with the variable that moves it. Credentials are left out."""

INSTALLATIONS = """
.nvm/versions/node .local/share/mise/installs/node .asdf/installs/nodejs .nodenv/versions
.pyenv/versions .virtualenvs .venvs .local/share/virtualenvs .conda/envs
""".split()
"""Open folders, each entry of which can have settings of its own, as can the folder above one on the PATH."""

OWN_SETTINGS = ("etc/npmrc", "pip.conf", ".condarc")
"""Those settings."""

SHARED = {
    ".config": "XDG_CONFIG_HOME",
    ".cache": "XDG_CACHE_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".local/state": "XDG_STATE_HOME",
    ".cargo": "CARGO_HOME",
    ".gradle": "GRADLE_USER_HOME",
}
"""Folders that hold both, each with the variable that moves it."""

TWINS = (
    {".config": "Library/Application Support", ".cache": "Library/Caches"} if sys.platform == "darwin" else {}
)
"""Where this system has one more of those."""

PROGRAM_VARIABLES = """
VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT NVM_DIR VOLTA_HOME PNPM_HOME RUSTUP_HOME GOROOT GOMODCACHE JAVA_HOME
ANDROID_HOME DOTNET_ROOT ASDF_DATA_DIR GEM_HOME PLAYWRIGHT_BROWSERS_PATH SSL_CERT_FILE SSL_CERT_DIR PIP_CERT
REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO CARGO_HTTP_CAINFO PIP_CONSTRAINT
""".split()
"""Each names something that tools need, which is open wherever it is."""

BESIDE_PROGRAMS = "lib lib64 libexec include share versions pkg pyvenv.cfg".split()
"""What the programs in a `bin` or `shims` folder need from the folder above."""

PROJECT = """
.git .gitmodules .github .gitlab-ci.yml .dockerignore .pre-commit-config.yaml .eslintrc .eslintrc.js
.eslintrc.json .eslintignore .prettierrc .prettierignore .babelrc .flake8 .coveragerc .env.example .tox .next
""".split()
"""A project's own files, which are open if the home folder is the workspace."""

RUN_AT_LOGIN = ".ssh .profile .bashrc .bash_profile .bash_login .zshenv .zprofile .zshrc".split()
"""A command cannot leave one of these where it was missing."""

CREDENTIALS = """
.ssh .aws .azure .gnupg .kube .netrc .git-credentials .pgpass .pypirc .vault-token .password-store
.docker/config.json .cargo/credentials .cargo/credentials.toml .terraform.d/credentials.tfrc.json
.dotnet/corefx .cache/huggingface/token .config/gcloud .config/gh .config/git/credentials .config/code-agent
.local/share/keyrings Library/Keychains Library/Cookies
""".split()
"""These stay closed even in a folder that is open, such as a workspace that holds the user's dotfiles."""

CREDENTIAL_VARIABLES = """
CODE_AGENT_CONFIG AWS_SHARED_CREDENTIALS_FILE GOOGLE_APPLICATION_CREDENTIALS
KUBECONFIG GNUPGHOME GH_CONFIG_DIR CLOUDSDK_CONFIG DOCKER_CONFIG NETRC PGPASSFILE HISTFILE
""".split()
