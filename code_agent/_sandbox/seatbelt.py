"""The sandbox on macOS."""

from collections.abc import Iterable
from pathlib import Path

from code_agent._sandbox.confinement import Confinement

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
_SYSCTLS = """
kern.argmax kern.boottime kern.hostname kern.maxfiles kern.maxfilesperproc kern.maxproc kern.ngroups
kern.osproductversion kern.osrelease kern.ostype kern.osvariant_status kern.osversion kern.secure_kernel
kern.usrstack64 kern.version sysctl.proc_cputype sysctl.proc_native sysctl.proc_translated vm.loadavg
""".split()  # noqa: SIM905
"""Not `kern.procargs2`, which gives any process's variables, nor `kern.proc.all`."""
_SYSCTL_GROUPS = ("hw.", "machdep.cpu.", "kern.proc.pid.", "kern.proc.pgrp.", "net.routetable.")
_TERMINAL = '(regex #"^/dev/ttys[0-9]+$")'
_OWN = '(extension "com.apple.sandbox.pty")'
"""The system gives this for a terminal that the command has opened itself."""


def wrapper(confinement: Confinement) -> list[str]:
    """Paths travel as parameters, so none needs quoting. In the profile the last rule that matches wins."""
    paths: list[Path | str] = []

    def each(rule: str, form: str, chosen: Iterable[Path | str]) -> list[str]:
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
            "(allow file-read* process-exec process-fork pseudo-tty ipc-posix-sem ipc-posix-shm)",
            "(deny process-info*)",  # `deny default` does not cover it
            "(allow signal process-info* (target same-sandbox))",
            *(f'(allow sysctl-read (sysctl-name "{name}"))' for name in _SYSCTLS),
            *(f'(allow sysctl-read (sysctl-name-prefix "{name}"))' for name in _SYSCTL_GROUPS),
            '(allow file-write* file-ioctl (regex #"^/dev/(null|zero|ptmx|fd/[0-9]+)$"))',
            f"(deny file-read-data {_TERMINAL})",
            f"(allow file-read-data file-write* file-ioctl (require-all {_TERMINAL} {_OWN}))",
            *(f'(allow mach-lookup (global-name "{name}"))' for name in services),
            *each("allow file-write*", "subpath", confinement.writable),
        ]
        if confinement.network:
            rules += [
                "(allow system-socket)",
                '(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))',
                '(allow network-bind network-inbound (local ip "*:*"))',
            ]
    marks, writable = sorted(confinement.secrets.marks.items()), confinement.writable

    def secrets(within: Path) -> list[str]:
        """The outer paths come first, so that the nearest mark decides."""
        made = []
        for path, mark in ((Path(path), mark) for path, mark in marks if Path(path).is_relative_to(within)):
            if mark == "closed":
                made += each("deny file-read-data file-write*", "subpath", [path])
                continue
            if confinement.secrets.covers(str(path)):
                made += each("allow file-read-data", "subpath", [path])
                if writable is None or any(map(path.is_relative_to, writable)):
                    made += each("allow file-write*", "subpath", [path])
            if mark == "home":
                made += each("deny file-read-data file-write*", "prefix", [f"{path}".rstrip("/") + "/."])
        return made

    rules += secrets(Path("/"))
    closed = (Path(path) for path, mark in marks if mark != "open")
    movable = [each for each in closed if writable is None or any(map(each.is_relative_to, writable))]
    masked = (*confinement.readonly, *confinement.unreadable, *movable)
    rules += each("deny file-write-unlink", "literal", sorted({up for path in masked for up in path.parents}))
    rules += each("deny file-write*", "subpath", confinement.readonly)
    rules += each("deny file-read-data file-write*", "subpath", [*confinement.unreadable, confinement.hidden])
    if copy := confinement.copy:
        opened = [copy] if confinement.writable is None else confinement.writable
        rules += each("allow file-read-data", "subpath", [copy])
        rules += each("allow file-write*", "subpath", opened)
        rules += secrets(copy)
        rules += each("deny file-write-unlink", "literal", sorted({up for it in masked for up in it.parents}))
        rules += each("deny file-write*", "subpath", confinement.readonly)
        rules += each("deny file-read-data file-write*", "subpath", confinement.unreadable)
    rules += each("allow file-read-data file-write*", "subpath", [confinement.scratch])
    # Nothing can be mounted over a file here, so a variable leads each tool to its cleaned copy.
    copies = {
        name: confinement.cleaned.get(Path(path)) for name, path in confinement.secrets.variables.items()
    }
    moved = {name: copy for name, copy in copies.items() if copy}
    rules += each("allow file-read-data", "literal", moved.values())
    parameters = [f"-DP{number}={path}" for number, path in enumerate(paths)]
    variables = [f"{name}={value}" for name, value in {**moved, **confinement.env}.items()]
    return ["/usr/bin/sandbox-exec", *parameters, "-p", "\n".join(rules), "/usr/bin/env", *variables]
