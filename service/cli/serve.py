"""Put the service's parts together, from settings: all of them, or one role's."""

import contextlib
import http.client
import logging
import multiprocessing
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from pydantic import SecretStr, ValidationError

from bptt_engine.errors import DeviceLostError
from service.cli import gateway
from service.settings import PREFIX, Settings
from workers import embedded_redis
from workers.actor import try_device
from workers.container import ensure_writable_cache
from workers.folders import data_folder, data_path, run_folder
from workers.pool import PoolOptions, pool_part
from workers.ray_head import head_part
from workers.startup import log_to_terminal, raise_open_file_limit
from workers.supervisor import Part, StartError, Supervisor, python_command

log = logging.getLogger(__name__)

SLOW_START_SECONDS = 15
SLOW_START = "Still starting. The first start compiles the kernels, and later ones replay the stored data."


def load_settings(**flags: Any) -> Settings:
    """Settings from the flags that were given, and from the environment for the rest."""
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]) if fault["loc"] else ""
        source = (
            f"--{name.replace('_', '-')}: " if flags.get(name) is not None else name and f"{PREFIX}{name.upper()}: "
        )
        raise StartError(f"{source}{fault['msg'].removeprefix('Value error, ')}.") from None
    if settings.redis_url and not _is_redis_url(settings.redis_url):
        raise StartError("The Redis URL must be redis://, rediss:// or unix://, with signs in its password %-encoded.")
    if settings.ray_address and not re.fullmatch(r"auto|[\w.-]+:\d{1,5}", settings.ray_address):
        raise StartError("The Ray address must be the head's host:port, or auto on a machine that is in the cluster.")
    _prepare_process()
    return settings


def _prepare_process() -> None:
    """The parts inherit all this."""
    log_to_terminal()
    ensure_writable_cache()
    raise_open_file_limit()


def hide_password(command: str, settings: Settings, redis_url_flag: str | None) -> None:
    """If a flag holds a password, start over with it in the environment, where other users cannot read it."""
    if redis_url_flag and ((url := urlsplit(redis_url_flag)).password or "password" in parse_qs(url.query)):
        os.execve(sys.executable, python_command("service.cli.main", command), environment_for(settings))


def serve(settings: Settings, on_ready: Callable[[str], None] = lambda url: None) -> None:
    with contextlib.ExitStack() as stack:
        embedded = settings.redis_url is None
        data_dir = data_path(settings.data_dir) if embedded else None
        # The folder comes first: once it is free, a killed run's gateway has let go of the port too.
        claim = stack.enter_context(data_folder(data_dir)) if data_dir else None
        listener = stack.enter_context(gateway.open_port(settings))
        folder = stack.enter_context(run_folder())
        parts = []
        if claim:
            parts.append(embedded_redis.redis_part(*claim, folder, settings.redis_max_bytes))
            settings = settings.model_copy(update={"redis_url": embedded_redis.socket_url(folder)})
        else:
            _check_redis(settings)
        parts += [_pool(settings, folder, alone=embedded), _gateway(settings, listener, folder)]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own := listener.getsockname()[0], own)
        url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"

        patience = threading.Timer(SLOW_START_SECONDS, log.info, [SLOW_START])
        stack.callback(patience.cancel)
        patience.start()

        def announce() -> None:
            patience.cancel()
            log.info("Ready at %s. Ctrl-C stops it.", url)
            on_ready(url)

        log.info("Starting, with data in %s.", data_dir or "the outside Redis")
        Supervisor(parts).run(lambda: _is_ready(host, settings.port), announce)


def serve_gateway(settings: Settings) -> None:
    _require_redis(settings)
    with gateway.open_port(settings) as listener:
        _check_redis(settings)
        log.info("The gateway is listening on %s, port %d.", settings.host, settings.port)
        gateway.run(settings, listener)


def serve_workers(settings: Settings) -> None:
    _require_redis(settings)
    with run_folder() as folder:
        pool = _pool(settings, folder, alone=False)
        _check_redis(settings)
        log.info(
            "Starting trainers on %s.",
            f"the Ray at {settings.ray_address}" if settings.ray_address else "a private Ray",
        )
        Supervisor([pool]).run()


def serve_ray_head(host: str, port: int) -> None:
    _prepare_process()
    _require_ray_token()
    with gateway.listen(host, port) as trial:
        address = trial.getsockname()[0]
    if address == "0.0.0.0" or ":" in address:
        raise StartError("--host must be the name or IPv4 address by which the other machines reach this one.")
    with run_folder() as folder:
        log.info("Starting a Ray head. Add trainers with: bptt workers --ray-address %s:%d", host, port)
        Supervisor([head_part(address, port, folder)]).run()


def _is_redis_url(url: str) -> bool:
    try:
        return urlsplit(url).port != 0 and url.startswith(("redis://", "rediss://", "unix://"))
    except ValueError:  # Its message can quote part of the password.
        return False


def _require_redis(settings: Settings) -> None:
    if not settings.redis_url:
        raise StartError("This role shares a Redis with the others: set BPTT_REDIS_URL or --redis-url.")


def _check_redis(settings: Settings) -> None:
    """Refuse an outside Redis that is unfit. One that is not up yet is checked as it comes, by each connection."""
    from workers.store import connect_if_fit
    from workers.store.errors import AuthenticationError, RedisError, UnfitRedisError

    assert settings.redis_url
    try:
        with connect_if_fit(settings.redis_url, accept_data_loss=settings.accept_data_loss) as client:
            client.ping()
    except UnfitRedisError as error:
        raise StartError(str(error)) from None
    except AuthenticationError:
        raise StartError("Redis refused the user or password. Check them in BPTT_REDIS_URL.") from None
    except RedisError as error:
        log.warning("Waiting for Redis: %s", error)
    if settings.accept_data_loss:
        log.warning("BPTT_ACCEPT_DATA_LOSS is set: acknowledged events are only as safe as this Redis keeps them.")


def _check_device(name: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
        try:
            elsewhere.submit(try_device, name).result()
        except DeviceLostError as error:
            raise StartError(str(error)) from None


def _require_ray_token() -> None:
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path(path).absolute())  # Ray runs in another folder.
    elif not (
        os.environ.get("RAY_AUTH_TOKEN")
        or os.environ.get("RAY_AUTH_MODE") == "disabled"
        or Path(os.path.expanduser("~/.ray/auth_token")).exists()  # noqa: PTH111  A uid may have no home.
    ):
        raise StartError(
            "A Ray cluster needs one token on all its machines: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
        )


def _pool(settings: Settings, folder: Path, *, alone: bool) -> Part:
    assert settings.redis_url
    if settings.ray_address:
        _require_ray_token()
    if settings.device.startswith("cuda") and settings.ray_address != "auto":  # There, each trainer tries its own.
        _check_device(settings.device)
    trainer = settings.model_dump(include={"cache_bytes", "device", "lease_seconds", "stall_seconds"})
    options = PoolOptions(
        redis_url=settings.redis_url,
        trainer=trainer,
        size=settings.workers,
        most_size=settings.max_workers,
        cpus_each=settings.worker_cpus,
        ray_address=settings.ray_address,
        alone=alone,
        accept_data_loss=settings.accept_data_loss,
    )
    return pool_part(options, folder, _foreign_environment())


def _gateway(settings: Settings, listener: socket.socket, folder: Path) -> Part:
    command = python_command(gateway.__name__, str(listener.fileno()))
    return Part("the gateway", command, folder, environment_for(settings), inherits=[listener.fileno()])


def _foreign_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}


def environment_for(settings: Settings) -> dict[str, str]:
    """An environment in which `Settings()` equals these settings."""
    env = _foreign_environment()
    for name, value in settings.model_dump(exclude_unset=True, exclude_none=True).items():
        if isinstance(value, SecretStr):
            value = value.get_secret_value()
        env[PREFIX + name.upper()] = ",".join(value) if isinstance(value, list) else str(value)
    return env


def _is_ready(host: str, port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=0.5)) as connection:
        try:
            connection.request("GET", "/readyz", headers={"Host": "localhost"})
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
