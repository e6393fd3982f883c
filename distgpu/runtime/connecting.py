"""Connect to a running scheduler, or say in good time why that fails."""

import asyncio
from importlib.util import find_spec
from ssl import SSLError
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Security
from distributed.comm import CommClosedError, connect, parse_address
from distributed.comm.core import FatalCommClosedError
from distributed.utils import LoopRunner

_SETTINGS = ("ca-file", "client.cert", "client.key")
TLS_CURE = (
    "Set distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's configuration to "
    "this cluster's files, as DASK_CONFIG=CERTIFICATES/dask.yaml does (see docs/clusters.md)."
)
_ADDRESS_CURE = "Check the address, its tcp:// or tls://, and that the scheduler is running."


def connect_client(address: str) -> Client:
    protocol = parse_address(address)[0]
    try:
        if protocol in ("tcp", "tls"):
            # On a loop of its own, since a notebook's thread has one running.
            LoopRunner().run_sync(_shake_hands, address, _connection_arguments(protocol))
        elif protocol == "ucx" and not find_spec("distributed_ucxx"):
            raise _UnreadyError("UCX needs distributed-ucxx (see docs/clusters.md).")
        return Client(address)
    except _UnreadyError as error:
        reason = str(error)
    except CommClosedError as error:
        reason = _explain_refusal(protocol, error)
    except (OSError, ValueError) as error:
        reason = f"{str(error) or 'it does not answer'}. {_ADDRESS_CURE}"
    raise ConnectionError(f"Cannot reach a Dask scheduler at {address}: {reason}")


class _UnreadyError(Exception):
    """This process's own settings rule out a connection."""


def _connection_arguments(protocol: str) -> dict[str, Any]:
    security = Security()
    if protocol == "tcp" and security.require_encryption:
        raise _UnreadyError("Dask's configuration requires TLS. Start the address with tls://.")
    try:
        arguments = security.get_connection_args("client")
    except OSError as error:
        files = (dask.config.get(f"distributed.comm.tls.{name}") for name in _SETTINGS)
        # Dask also takes a key itself in place of its path.
        paths = ", ".join(file for file in files if file and "\n" not in file)
        raise _UnreadyError(
            f"its TLS files ({paths}) cannot be loaded: {error}. {TLS_CURE}"
        ) from None
    if protocol == "tls" and arguments["ssl_context"] is None:
        raise _UnreadyError(f"it takes a client certificate, and none is set. {TLS_CURE}")
    return arguments


async def _shake_hands(address: str, arguments: dict[str, Any]) -> None:
    """A `Client` would wait forever for a port that accepts it and then says nothing."""
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    async with asyncio.timeout(seconds + 1):
        await (await connect(address, seconds, **arguments)).close()


def _explain_refusal(protocol: str, error: CommClosedError) -> str:
    if protocol != "tls":
        return (
            f"it closed the connection. If it uses TLS, start the address with tls://. {TLS_CURE}"
        )
    cause = error.__cause__ if isinstance(error, FatalCommClosedError) else None
    if isinstance(cause, SSLError) and cause.reason == "WRONG_VERSION_NUMBER":
        return "it does not use TLS. Check the address."
    detail = getattr(cause, "verify_message", None)
    if detail:
        return f"its certificate is not trusted ({detail}). {TLS_CURE}"
    return f"it refused this client, whose certificate may be foreign or expired. {TLS_CURE}"
