"""Which addresses DAG code may really reach."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from dagtest.errors import DagtestError

# The system's own services, and the sockets that multiprocessing makes for itself.
_SYSTEM_SOCKETS = re.compile(r"(/var)?/run/(nscd|systemd|dbus|syslog)\b|/var/lib/sss/|/dev/log$|.*/pymp-|@listener-")
# Where a cloud's machine gets its real credentials.
METADATA_ADDRESS = re.compile(
    r"(?i)(^|//|\[|ffff:)(169\.254\.\d+\.\d+|100\.100\.100\.200|168\.63\.129\.16|fd00:ec2::\w+|fd20:ce::254"
    r"|metadata(\.google\.internal|\.goog)?|instance-data(\.ec2\.internal)?)\.?([]:/]|$)"
)
NO_CLOUD_PROBES = dict.fromkeys(
    ["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "SNOWFLAKE_DISABLE_PLATFORM_DETECTION"], "true"
)


def show(host: str, port: int | None) -> str:
    return host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_numeric(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def is_own_name(host: str) -> bool:
    own = socket.gethostname().lower()
    return _canonical(host) in ("localhost", own) or host.lower().startswith(own.partition(".")[0] + ".")


def _canonical(host: str) -> str:
    host = host.lower().rstrip(".").removeprefix("::ffff:")
    return "localhost" if host in ("127.0.0.1", "::1", "0.0.0.0", "::", "") else host


class AllowedHosts:
    """`dagtest_allow_hosts`: each entry is a host, a host and port, or the path of a Unix socket or of its folder."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._paths = [entry.rstrip("/") for entry in entries if entry.startswith(("/", "@"))]
        self._ports: dict[str, set[int | None]] = {}
        for entry in entries:
            if not entry.startswith(("/", "@")):
                try:
                    is_ipv6 = entry.count(":") > 1 and "[" not in entry
                    url = urlsplit(entry if "://" in entry else f"//[{entry}]" if is_ipv6 else f"//{entry}")
                    self._ports.setdefault(_canonical(url.hostname or "?"), set()).add(url.port)
                except ValueError:
                    raise DagtestError(f"dagtest_allow_hosts takes host or host:port, not {entry!r}.") from None
        self.names = [host for host in self._ports if host != "localhost" and not is_numeric(host)]
        self._resolved: set[tuple[str, str]] = set()

    @property
    def hosts(self) -> list[str]:
        return [*self._ports, *(["127.0.0.1", "::1"] if "localhost" in self._ports else [])]

    def may_look_up(self, host: str) -> bool:
        return is_numeric(host) or is_own_name(host) or _canonical(host) in self._ports

    def may_reach(self, host: str, port: int | None) -> bool:
        if host.startswith(("/", "@")):
            return bool(_SYSTEM_SOCKETS.match(host)) or any(f"{host}/".startswith(f"{path}/") for path in self._paths)
        host = _canonical(host)
        if self._ports.get(host, set()) & {None, port}:
            return True
        names = [name for name in self.names if self._ports[name] & {None, port}]
        return (host == "localhost" or is_numeric(host)) and any(self._resolves_to(name, host) for name in names)

    def _resolves_to(self, name: str, address: str) -> bool:
        if (name, address) not in self._resolved:
            with contextlib.suppress(OSError):
                self._resolved |= {(name, _canonical(str(info[4][0]))) for info in socket.getaddrinfo(name, None)}
        return (name, address) in self._resolved
