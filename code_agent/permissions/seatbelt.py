"""The sandbox on macOS."""

from collections.abc import Iterable
from pathlib import Path

from code_agent.permissions.confinement import Confinement

_SERVICES = (
    "com.apple.system.opendirectoryd.libinfo",
    "com.apple.system.opendirectoryd.membership",
    "com.apple.system.logger",
    "com.apple.system.notification_center",
    "com.apple.bsd.dirhelper",
    "com.apple.logd",
)
_NETWORK_SERVICES = (
    "com.apple.SystemConfiguration.configd",
    "com.apple.SystemConfiguration.DNSConfiguration",
    "com.apple.networkd",
    "com.apple.trustd.agent",
)


def wrapper(confinement: Confinement) -> list[str]:
    """Paths travel as parameters, so none needs quoting. In the profile the last rule that matches wins."""
    paths: list[Path] = []

    def each(rule: str, form: str, chosen: Iterable[Path]) -> list[str]:
        start = len(paths)
        paths.extend(chosen)
        return [f'({rule} ({form} (param "P{number}")))' for number in range(start, len(paths))]

    rules = ["(version 1)"]
    if confinement.writable is None:
        rules.append("(allow default)")
    else:
        services = _SERVICES + (_NETWORK_SERVICES if confinement.network else ())
        rules += [
            "(deny default)",
            "(allow file-read* process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm)",
            "(allow signal process-info* (target same-sandbox))",
            '(allow file-write* file-ioctl (regex #"^/dev/(null|zero|ptmx|ttys[0-9]+|fd/[0-9]+)$"))',
            *(f'(allow mach-lookup (global-name "{name}"))' for name in services),
            *each("allow file-write*", "subpath", confinement.writable),
        ]
        if confinement.network:
            rules += [
                "(allow system-socket)",
                '(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))',
                '(allow network-bind network-inbound (local ip "*:*"))',
            ]
    masked = (*confinement.readonly, *confinement.unreadable)
    rules += each("deny file-write-unlink", "literal", sorted({up for path in masked for up in path.parents}))
    rules += each("deny file-write*", "subpath", confinement.readonly)
    rules += each("deny file-read-data file-write*", "subpath", [*confinement.unreadable, confinement.hidden])
    if copy := confinement.copy:
        opened = [copy] if confinement.writable is None else confinement.writable
        rules += each("allow file-read-data", "subpath", [copy])
        rules += each("allow file-write*", "subpath", opened)
        rules += each("deny file-write-unlink", "literal", sorted({up for it in masked for up in it.parents}))
        rules += each("deny file-write*", "subpath", confinement.readonly)
        rules += each("deny file-read-data file-write*", "subpath", confinement.unreadable)
    rules += each("allow file-read-data file-write*", "subpath", [confinement.scratch])
    parameters = [f"-DP{number}={path}" for number, path in enumerate(paths)]
    variables = [f"{name}={value}" for name, value in confinement.env.items()]
    return ["/usr/bin/sandbox-exec", *parameters, "-p", "\n".join(rules), "/usr/bin/env", *variables]
