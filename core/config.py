"""Reads `Settings` from flags, the environment and a TOML file, in that order of precedence."""

import difflib
import math
import re
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin

from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings

_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
_FORMS = {
    "device": (r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N"),
    "alias": (r"[^=]+=.+", "NAME=MODEL"),
    "devices": (r"(cuda:)?[0-9]+", "GPU numbers such as 0,1,2,3"),
    "memory_share": (r".+=([0-9]*\.)?[0-9]+", "MODEL=SHARE, with a share such as 0.6"),
    "gpu_kernels": (r"graphs|triton|reference", "graphs, triton or reference"),
    "role": (r"both|prefill|decode", "both, prefill or decode"),
    "cpu_dtype": (r"auto|float32", "auto or float32"),
    "kv_cache_dtype": (r"auto|fp8", "auto or fp8"),
    "quantize": (r"int8|fp8", "int8 or fp8"),
    "sampling_defaults": (r"api|model", "api or model"),
    "cors_origin": (r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", "* or scheme://host[:port], in lower case"),
    "image_urls": (r"data|remote", "data or remote"),
    "attach": (r"[^=]+=.+", "NAME=URL"),
    "attach_key": (r"[!-~]+", "ASCII text without spaces"),
    "log_format": (r"text|json", "text or json"),
    "admin_key": (r"[!-~]+", "ASCII text without spaces"),
    "metrics_key": (r"[!-~]+", "ASCII text without spaces"),
}
_RANGES = {"port": (0, 65535), "worker_port": (0, 65535), "retention_days": (0, 2**31), "min_free_mb": (0, 2**31)}
_RANGES |= {"on_demand_wait_s": (0, 2**31)}
_RANGES |= {"tensor_parallel": (1, 256), "nnodes": (1, 256), "node_rank": (0, 255), "master_port": (1, 65534)}
_RANGES |= {"max_step_tokens": (2, 65536), "max_graph_tokens": (1, 2048)}
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "SLACKWATER_" + name.upper()


def is_list(name: str) -> bool:
    return get_origin(_TYPES[name]) is tuple


def type_of(name: str) -> Any:
    """The type of the setting, or of each of its entries."""
    return (get_args(_TYPES[name]) or [_TYPES[name]])[0]


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    """`flags` has the settings that were given as flags, and `config`, the file's path. An empty variable is unset."""
    path = flags.get("config") or environment.get(variable_of("config"))
    given = {name: (value, f"{name} in {path}") for name, value in _read_file(Path(path)).items()} if path else {}
    for name in _TYPES:
        if flags.get(name) not in (None, []):
            given[name] = flags[name], flag_of(name)
        elif text := environment.get(variable_of(name)):
            entries = [entry.strip() for entry in text.split(",") if entry.strip()]
            given[name] = entries if is_list(name) else text, variable_of(name)
    values: dict[str, Any] = {}
    for name, (value, source) in given.items():
        if is_list(name):
            entries = value if isinstance(value, list) else [value]
            if name == "devices":
                entries = [part.strip() for entry in entries for part in str(entry).split(",")]
            values[name] = tuple(dict.fromkeys(_convert(name, entry, source) for entry in entries))
        else:
            values[name] = _convert(name, value, source)
    if values.get("attach") or values.get("on_demand"):
        values.setdefault("model", ())
    elif values.get("model") == ():
        raise StartupError(f"{given['model'][1]} must name at least one model.")
    if values.get("role", "both") != "both":
        _check_role(f"{given['role'][1]} {values['role']}", attached=bool(values.get("attach")))
    if values.get("kv_cache_dtype", "auto") != "auto":
        _check_kv_cache_dtype(f"{given['kv_cache_dtype'][1]} {values['kv_cache_dtype']}", values)
    settings = Settings(**values)
    if settings.on_demand:
        _check_on_demand(given["on_demand"][1], settings)
    return settings


def _check_on_demand(source: str, settings: Settings) -> None:
    if both := set(settings.on_demand) & set(settings.always_on):
        raise StartupError(f"{min(both)} cannot be both on demand and always on; take it out of {source}.")
    if settings.role != "both":
        raise StartupError(f"{source} does not work with --role {settings.role}; give it to another worker.")


def _check_kv_cache_dtype(source: str, values: Mapping[str, Any]) -> None:
    if values.get("model") == () and not values.get("on_demand"):
        raise StartupError(f"{source} needs Slackwater's own engine. An attached server has its own flag for that.")
    if values.get("device") == "cpu" and not values.get("devices"):
        raise StartupError(f"{source} needs a GPU: on a CPU, the KV cache is float32.")


def _check_role(source: str, *, attached: bool) -> None:
    if attached:
        raise StartupError(f"{source} needs Slackwater's own engine; give --attach to another worker.")
    if sys.platform != "linux":
        raise StartupError(f"{source} needs Linux.")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise StartupError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"The settings file {path} is not valid TOML: {error}.") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for name in values.keys() - _TYPES.keys():
        near = difflib.get_close_matches(name, _TYPES, n=1)
        fix = f"did you mean {near[0]}?" if near else "`slackwater serve --help` lists them."
        raise StartupError(f"{name} in {path} is not a setting; {fix}")
    return values


def _convert(name: str, value: object, source: str) -> object:
    kind = type_of(name)
    if kind is bool:
        if (text := str(value).lower()) in _BOOLEANS:
            return _BOOLEANS[text]
        wanted = "true or false"
    elif kind in (int, float):
        least, most = _RANGES.get(name, (1 if kind is int else math.ulp(0), 2**31 - 1))
        try:
            if least <= (number := kind(str(value))) <= most:
                return number
        except ValueError:
            pass
        wanted = (
            f"a whole number from {least} to {most}" if kind is int else "a number above 0" if least else "0 or more"
        )
    else:
        pattern, wanted = _FORMS.get(name, (r"[^\0]+", "text that is not empty"))
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return Path(value).expanduser().resolve() if kind is Path else value
    secret = any(field.name == name and not field.repr for field in fields(Settings))
    raise StartupError(f"{source} must be {wanted}." if secret else f"{source} must be {wanted}, not {value!r}.")
