"""Defines all that an operator can set. Each field is also the variable HLOD_<NAME>; docs/api.md lists them."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from hlod_schemas.problems import Failure

MiB, GiB = 2**20, 2**30


def _split_at_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _default_data() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hlod"


_CommaSeparated = BeforeValidator(_split_at_commas)
_Port = Annotated[int, Field(ge=1, le=65535)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HLOD_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True)

    host: str = "127.0.0.1"
    port: _Port = 8470
    api_keys: Annotated[list[SecretStr], NoDecode, _CommaSeparated] = []
    no_auth: bool = False
    allowed_hosts: Annotated[list[str], NoDecode, _CommaSeparated] = []
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    data: Path = Field(default_factory=_default_data)
    redis: SecretStr | None = None  # the URL may hold a password
    s3: str | None = Field(default=None, pattern="^s3://")
    store_bytes: ByteSize | None = None  # None derives it from the disk
    hold_seconds: float = Field(default=60, ge=0)

    workers: PositiveInt = min(4, max(2, os.cpu_count() or 1))
    device: str = Field(default="auto", pattern=r"^(auto|host|cuda:\d+)$")
    hot_bytes: ByteSize | None = None  # None derives it from the device
    probe_port: _Port | None = None
    context_host: str | None = None  # None is the address from which the worker reaches Redis
    context_port: _Port | None = None  # None is any that is free
    self_check: Annotated[Literal["enforce", "warn", "off"], BeforeValidator(str.lower)] = "enforce"
    self_check_retry_seconds: PositiveFloat = 60
    tuning_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)  # for one compile with `autotune`

    max_text_bytes: ByteSize = ByteSize(256 * MiB)
    max_tensor_bytes: ByteSize = ByteSize(2 * GiB)
    max_nesting: PositiveInt = 200
    max_instructions: PositiveInt = 1_000_000
    max_run_bytes: ByteSize | None = None  # None derives it from the device
    max_context_bytes: ByteSize | None = None  # None is the limit of a run
    max_contexts: PositiveInt = 256
    max_context_idle_seconds: float = Field(default=3600, gt=0, allow_inf_nan=False)
    max_job_seconds: PositiveFloat = 600
    max_queued_jobs: PositiveInt = 1000

    job_retention_seconds: PositiveFloat = 900
    lease_seconds: float = Field(default=10, ge=1)
    drain_seconds: float = Field(default=25, ge=0)

    @field_validator("redis")
    @classmethod
    def _is_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        from redis.connection import parse_url  # slow to import, and only a cluster needs it

        try:
            parse_url(url.get_secret_value())  # type: ignore[no-untyped-call]
        except ValueError:  # its message may hold a part of the password
            raise ValueError("must be like redis://[:password@]host:6379, or start with rediss:// or unix://") from None
        return url

    @field_validator("data")
    @classmethod
    def _with_home(cls, folder: Path) -> Path:
        return Path(os.path.expanduser(folder))  # no shell does this for `--data=~/x`, or in a unit file

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """Reads the settings from the flags and the environment. An error names the flag or the variable at fault."""
        try:
            return cls(**flags)
        except ValidationError as error:
            faults = error.errors()
        names = (str(fault["loc"][0]) for fault in faults)
        places = (f"--{name}" if name in flags else f"HLOD_{name.upper()}" for name in names)
        raise Failure.from_validation_errors(
            {**fault, "loc": [place]} for fault, place in zip(faults, places, strict=True)
        )

    @property
    def is_local(self) -> bool:
        """Says whether only this machine can reach the API."""
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
