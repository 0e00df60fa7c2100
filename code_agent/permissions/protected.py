"""Takes the credentials out of variables and settings, and leaves the addresses."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from code_agent._system.footprints import all_footprints

MIN_KEY_LENGTH = 12
"""A shorter key is a placeholder such as `ollama`, and also occurs in text that is no secret."""

# The patterns below are text, so that each is compiled only when something needs it.
_SECRET = (
    r"(?i)SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|(?<!TIK)TOKEN(?!IZER)|(API|ACCESS|PRIVATE)KEY"
    r"|CONNECTION_STRING"
    r"|(^|_)(KEYS?|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|DSN|JWT|WEBHOOK|HEADERS)(_|$)|_PWD$|(DATABASE|DB)_UR[LI]"
)
_SECRET_SETTING = r"(?i)(?<!BY)PASS$|HEADER$|^(PROXY_)?USER$|OAUTH$"
_ADDRESS = r"(?i)^(?!.*(WEBHOOK|SECRET)).*(^|_)(UR[LI]|DSN|HOST|ADDR|ENDPOINT|CONNECTION_STRING)$"
_GIT_SETTING = r"GIT_CONFIG_(KEY|VALUE)_(\d+)"  # git refuses to start when one of these is missing

_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END [A-Z ]*-----|\Z)"
_TOKEN = (
    r"(?i:\bbearer(?: |%20)+)[\w.~+/=-]{8,}|(?i:\bauthorization\W{1,4}(?:basic|token)(?: |%20)+)[\w+/=-]+"
    r"|^Basic [\w+/]{12,}=*$|hooks\.slack\.com/\w+/[\w/]+|discord(?:app)?\.com/api/webhooks/[\w/-]+"
    r"|(?<![A-Za-z0-9])(?:gh[pousr]_\w{30,}|github_pat_\w{30,}|gl(?:pat|dt|rt)-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{20,}|(?:npm|hf|gsk)_[A-Za-z0-9]{30,}"
    r"|pypi-AgE[\w-]{30,}|[sr]k_(?:live|test)_\w{16,}|sk-(?=[\w-]{0,40}(?:[A-Z]|[a-z0-9]{24}))[\w-]{20,}"
    r"|SG\.[\w-]{20,}\.[\w-]{20,}|hv[sb]\.[\w-]{20,}|dckr_pat_[\w-]{20,}|do[opr]_v1_\w{40,}"
    r"|AGE-SECRET-KEY-\w+|eyJ[\w-]{8,512}\.[\w-]{8,}\.[\w-]*)"
)
_WORD = r"(?:passw(?:or)?d|passphrase|(?<![a-z])pwd|secret|token|(?:api|access|account|secret)[_-]?key)"
_QUOTED = r"""(?:"(?:\\.|[^"\\\n])*"|'[^'\n]*')"""
_IN_TEXT = (
    # On the web a lone user name is often a token. Elsewhere, as in ssh://git@host, it is only a name.
    (r"""(?i)(https?://)[^/\s"]*@""", r"\1"),
    (r"""(://[^/\s:@"\[]*):(?!\d+[/,|?;])(?:[^/\s"]*|[^@\s"]*)@""", r"\1@"),
    (r"(?i)(https?://)[^/\s:@]+@|(?<=://)@", r"\1"),
    (r"(?<![^\s=\"'])[\w.%-]+:[^\s/]{1,256}@(?=(?!sha\d)[\w.-]+:\d+\b|tcp\(|unix\()", ""),
    (r"(https?://[^/\s]+)/t/[\w-]{20,}", r"\1"),  # conda's
    (rf"""(?i)(?<=[?&])(?:[\w.-]*(?:{_WORD}|signature|credential)|key|sig|auth)=[^&\s"']*&?""", ""),
    (rf"""(?i)({_WORD}["']?\s*[:=]\s*){_QUOTED}""", r'\1""'),
    (rf"""(?i)(?<![\w.-])[\w.-]*{_WORD}=(?:\{{[^}}]*\}}|[^\s;"']+);?""", ""),
    (rf"(?i)--[\w-]{{0,64}}{_WORD} +[^\s-]\S*", ""),
)


@lru_cache(maxsize=1024)  # each task's start judges the same variables
def is_model_key(name: str) -> bool:
    """Whether an installed adapter declares that this variable holds a key."""
    return any(re.fullmatch(pattern, name) for pattern in all_footprints().key_variables)


def inherited_variables(host: Mapping[str, str], *, secrets: bool, keys: Sequence[str]) -> dict[str, str]:
    """The variables that can be passed on as they are. A model's key is never among them, under any name."""
    return {
        name: value
        for name, value in host.items()
        if not is_model_key(name)
        and not any(key in value for key in keys)
        and (secrets or not _holds_secret(name, value, host))
    }


def command_variables(host: Mapping[str, str], *, secrets: bool, keys: Sequence[str]) -> dict[str, str]:
    """The host's variables that commands get: those, and the addresses in the others."""
    kept = inherited_variables(host, secrets=secrets, keys=keys)
    for name in host.keys() - kept.keys():
        rest = _without_credentials(name, host[name])
        if setting := re.fullmatch(_GIT_SETTING, name):
            rest = "" if setting[1] == "VALUE" and "://" not in rest else rest
        elif not rest or is_model_key(name):
            continue
        if not any(key in rest for key in keys):
            kept[name] = rest
    return kept


def given_variables(given: Mapping[str, str], names: Collection[str], keys: Sequence[str]) -> dict[str, str]:
    """The caller's variables that commands get: all but the task's own model keys."""
    return {
        name: value
        for name, value in given.items()
        if name not in names and not any(key in value for key in keys)
    }


def clean_settings(name: str, text: str) -> str:
    """The text of the settings file with this name, less its credentials."""
    text = re.sub(_PRIVATE_KEY, "", text)
    if text.lstrip("\ufeff \r\n").startswith("<"):
        return _clean(_clean_xml(text))
    if name.endswith(".json"):
        return _clean(
            re.sub(
                r'("(?:[\w-]+-(?:oauth|token|basic)|bearer)"\s*:\s*)\{(?:[^{}]|\{[^{}]*\})*\}', r"\1{}", text
            )
        )
    kept: list[str] = []
    lines = iter(text.splitlines(keepends=True))
    deeper = None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if deeper is not None and indent > deeper and not re.match(r"\s*[\w.-]+\s*=\s", line):
            continue  # the rest of a value that is left out
        deeper = None
        parts = re.match(r"""[\s#;]*("[^"]*"|(?://[^=\s]*|[\w.@:-]*[\w-]))\s*(?:[=:]|\s)\s*(.*)""", line)
        if not parts or not _is_secret_setting(name, parts[1], parts[2].strip()):
            kept.append(_clean(line))
            continue
        deeper, value = indent if parts[2].strip()[:1] in "|>" else None, parts[2].strip()
        while _goes_on(value) and (more := next(lines, None)) is not None:
            value += "\n" + more.strip()
    return "".join(kept)


def _goes_on(value: str) -> bool:
    open_list = value.startswith("[") and value.count("[") > value.count("]")
    return open_list or value.endswith("\\") or any(value.count(quote * 3) % 2 for quote in "\"'")


def _is_secret_setting(file: str, key: str, value: str) -> bool:
    if not value or value.startswith("{"):
        return False
    is_address = bool(re.match(r"""(?:\w+\()?["']?[\w+]+\\?://""", value))
    last = re.split(r"[:/]", key.strip('"'))[-1]
    if _names_secret(last) and not (is_address and re.search(_ADDRESS, _words(last))):
        return True
    if file == "gradle.properties":  # a build may call its password anything
        return not (is_address or key.startswith(("org.gradle.", "systemProp.")))
    return bool(re.fullmatch(r"BUNDLE_(?!MIRROR|BUILD|LOCAL|GEM__)\w+__\w+", key))  # a login for that host


def _clean_xml(text: str) -> str:
    def leaf(element: re.Match[str]) -> str:
        return "" if _names_secret(element[1]) and "://" not in element[2] else element[0]

    text = re.sub(
        r"(?is)<!--.*?-->|<(servers|packageSourceCredentials|apikeys)\b[^>/]*>.*?</\1\s*>", "", text
    )
    text = re.sub(r'(?i)<add\s+key="[^"]*password"[^>]*>', "", text)
    return re.sub(r"(?s)<([\w.-]+)>(<!\[CDATA\[.*?\]\]>|[^<]*)</\1>", leaf, text)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name)


def _names_secret(setting: str) -> bool:
    return bool(re.search(_SECRET, words := _words(setting)) or re.search(_SECRET_SETTING, words))


def _holds_secret(name: str, value: str, host: Mapping[str, str]) -> bool:
    if name.startswith("GIT_CONFIG_") and (setting := re.fullmatch(_GIT_SETTING, name)):
        key = host.get(f"GIT_CONFIG_KEY_{setting[2]}", "").rpartition(".")[2]
        return (setting[1] == "VALUE" and _names_secret(key)) or _clean(value) != value
    return _judged(name, value)


@lru_cache(maxsize=1024)  # each task's start judges the same variables
def _judged(name: str, value: str) -> bool:
    return bool(re.search(_SECRET, name)) or _without_credentials(name, value) != value


def _without_credentials(name: str, value: str) -> str:
    """Empty if nothing is left that a tool could connect to."""
    if re.search(_SECRET, name) and not name.startswith("GIT_CONFIG_"):
        is_address = re.search(_ADDRESS, name) and re.search(r"[:=.]|^localhost$", value)
        if not is_address:
            return ""
    if "PRIVATE KEY" in value or (re.search(_TOKEN, value) and not re.search(r"://|(^|\s)-", value)):
        return ""
    if name.lower().endswith("proxy") and "://" not in value:
        return value.rpartition("@")[2]
    return _clean(value)


def _clean(text: str) -> str:
    if re.search(r"[@=\"']|://|--", text):
        for pattern, rest in _IN_TEXT:
            text = re.sub(pattern, rest, text)
    return re.sub(_TOKEN, "hidden", text)
