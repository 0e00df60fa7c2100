"""Variables and settings keep their addresses, and lose their credentials. Every value is made up."""

import pytest

from code_agent.permissions.protected import clean_settings, command_variables

FILLER = "Ab1" * 12


@pytest.mark.parametrize(
    ("name", "value", "left"),
    [
        ("REDIS_URL", "redis://:pw@host:6379/0", "redis://host:6379/0"),
        ("DATABASE_URL", "postgres://app:p@ss@db/app?ssl=1", "postgres://app@db/app?ssl=1"),
        ("BROKER", "amqp://app:p/w@queue/", "amqp://app@queue/"),
        ("PIP_INDEX_URL", "https://me:pw@pypi.example/simple", "https://pypi.example/simple"),
        ("INDEX", "https://me:p/w@pypi.example/simple", "https://pypi.example/simple"),
        ("GOPROXY", "https://t@a.example,https://u:p@b.example", "https://a.example,https://b.example"),
        ("https_proxy", "me:pw@proxy", "proxy"),
        ("SENTRY_DSN", "https://abc@sentry.example/1", "https://sentry.example/1"),
        ("MYSQL", "app:pw@tcp(db:3306)/app", "tcp(db:3306)/app"),
        ("JDBC", "jdbc:postgresql://db/app?password=pw&ssl=true", "jdbc:postgresql://db/app?ssl=true"),
        ("SQL_CONNECTION_STRING", "Server=db;Password=pw;Database=app", "Server=db;Database=app"),
        ("MAVEN_OPTS", "-Dhttp.proxyHost=p -Dhttp.proxyPassword=pw", "-Dhttp.proxyHost=p "),
        ("SERVICES", '{"host": "db", "password": "pw"}', '{"host": "db", "password": ""}'),
        ("AUTH_URL", "https://login.example/", "https://login.example/"),
        ("SLACK_WEBHOOK_URL", "https://chat.example/abc", None),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=abc", None),
        ("EXTRA", "Authorization=Bearer%20abcdefgh", None),
        ("DEPLOY", "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----", None),
        *(("PLAIN", start + FILLER, None) for start in ("ghp_", "glpat-", "xoxb-", "sk-", "npm_", "hf_")),
        ("PLAIN", "AKIA" + "A" * 16, None),
        ("PLAIN", f"eyJ{FILLER}.{FILLER}.{FILLER}", None),
    ],
)
def test_a_variable_is_judged_by_its_value(name, value, left):
    assert command_variables({name: value}, secrets=False, keys=()).get(name) == left
    assert command_variables({name: value}, secrets=True, keys=()) == {name: value}


def test_ordinary_variables_are_left_alone():
    variables = {
        "PATH": "/home/a@b/sk-learn-experiments-of-2024/bin:/opt/python@3.12/bin",
        "PWD": "/work",
        "REMOTE": "ssh://git@host:22/app.git git@host:app.git",
        "PACKAGE": "https://npm.example:8443/@scope/name",
        "IMAGE": "app:1@sha256:0123",
        "LS_COLORS": "di=01;34:*.key=01;35",
        "NODE_OPTIONS": "--max-old-space-size=4096",
        "NO_PROXY": "localhost,::1",
        "TOKENIZERS_PARALLELISM": "false",
        "TIKTOKEN_CACHE_DIR": "/opt/encodings",
    }
    assert command_variables(variables, secrets=False, keys=()) == variables


def test_gits_numbered_settings_all_stay():
    def numbered(*settings):
        parts = ((f"KEY_{n}", key, f"VALUE_{n}", value) for n, (key, value) in enumerate(settings))
        return {f"GIT_CONFIG_{each[at]}": each[at + 1] for each in parts for at in (0, 2)}

    given = numbered(("http.extraHeader", "X: pw"), ("url.https://pw@a/.insteadOf", "b:"), ("user.name", "A"))
    left = numbered(("http.extraHeader", ""), ("url.https://a/.insteadOf", "b:"), ("user.name", "A"))
    assert command_variables(given, secrets=False, keys=()) == left


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            ".npmrc",
            "registry=https://r/\n@tokens:registry=https://t/\n«//r/:_authToken=pw\n; _auth = pw\n»a=b\n",
        ),
        (".npmrc", "«//r:8080/a/:_password=pw\n»proxy=http://«me:pw@»proxy:3128\n"),
        ("pip.conf", "[global]\nextra-index-url =\n    https://«me:pw@»a/\n    https://b/\n"),
        ("config.toml", '[registries.a]\nindex = "sparse+https://a/"\n«token = """\npw\n"""\n»[net]\n'),
        ("config.toml", '[registry]\n«global-credential-providers = [\n"cargo:token",\n]\n»default = "a"\n'),
        ("config.toml", 'a = { index = "https://a/", token = "«pw»" }\n'),
        ("uv.toml", '[[index]]\nurl = "https://«me:pw@»a/simple"\ndefault = true\n'),
        ("env", "GOPROXY=https://«me:pw@»a,direct\nGOPRIVATE=a.example/*\n"),
        (".gitconfig", '[http "https://a/"]\n«\textraHeader = X: pw\n»\tproxy = http://p:1\n'),
        (".gitconfig", "[sendemail]\n«\tsmtppass = pw\n»[github]\n«\ttoken = pw\n»[user]\n\tname = A\n"),
        (".gitconfig", '[credential]\n\thelper = "!f() { echo «password=pw;» }; f"\n'),
        (".yarnrc", 'registry "https://r/"\n«"//r/:_authToken" "pw"\n»'),
        (
            ".yarnrc.yml",
            "npmScopes:\n  auth:\n«    npmAuthToken: >\n      pw\n»    npmRegistryServer: https://r\n",
        ),
        (".condarc", f"channels:\n  - https://c«/t/{FILLER}»/main\n"),
        ("config", 'BUNDLE_MIRROR__ALL: "https://m"\n«BUNDLE_GEMS__EXAMPLE__COM: "me:pw"\n»'),
        ("gradle.properties", "repoUrl=https://r\n«signingPw=pw\n»org.gradle.daemon=false\n"),
        ("init.gradle", "maven {\n  url 'https://r'\n  credentials {\n«    password 'pw'\n»  }\n}\n"),
        (
            "settings.xml",
            "<s>«<servers><a>pw</a></servers>»<url>https://m</url>«<password>pw</password>»</s>",
        ),
        ("config.json", '{"url": "https://r", "github-oauth": {«"github.com": "pw"»}}'),
        (".curlrc", 'proxy = p:1\n«user = "me:pw"\n»'),
    ],
)
def test_settings_lose_what_is_marked(name, text):
    pieces = text.replace("»", "«").split("«")
    assert clean_settings(name, "".join(pieces)) == "".join(pieces[::2])
