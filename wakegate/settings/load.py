"""Read the settings from their file, a secrets directory and the environment, in rising precedence."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NestedSecretsSettingsSource,
    SecretsSettingsSource,
)
from pydantic_settings.exceptions import SettingsError

from wakegate.routine.errors import Invalid, causes, slip_near
from wakegate.settings.root import Settings

DEFAULT_FILE = Path("wakegate.toml")


class _Outside(BaseSettings, Settings, env_prefix="WAKEGATE_", env_nested_delimiter="__", frozen=True):  # type: ignore[misc]
    """Tells pydantic-settings which keys there are."""


def settings_file(given: Path | None = None) -> Path | None:
    """The file that is named, else `wakegate.toml` if there is one."""
    named = given or os.environ.get("WAKEGATE_CONFIG")
    return Path(named) if named else DEFAULT_FILE if DEFAULT_FILE.exists() else None


def load_settings(given: Path | None = None) -> Settings:
    path = settings_file(given)
    try:
        values = tomllib.loads(text := path.read_text(encoding="utf-8-sig") if path else "")
        return Settings.model_validate(_overlay(_overlay(values, _secrets()), EnvSettingsSource(_Outside)()))
    except ValidationError as error:
        cause = causes(error)
    except UnicodeDecodeError:
        cause = "the file is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        cause = str(error.strerror)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        cause = f"not valid TOML: {error}{slip_near(text, int(line[1])) if line else ''}"
    except SettingsError as error:
        cause = str(error)
    raise Invalid(f"{path or 'settings'}: {cause}")


def _secrets() -> dict[str, Any]:
    # systemd sets CREDENTIALS_DIRECTORY for a unit with LoadCredential=.
    folder = os.environ.get("WAKEGATE_SECRETS_DIR") or os.environ.get("CREDENTIALS_DIRECTORY")
    if not folder:
        return {}
    files = SecretsSettingsSource(_Outside, secrets_dir=folder)
    return NestedSecretsSettingsSource(files, secrets_dir_missing="error")()


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge without regard to case, which the names of environment variables do not keep."""
    merged, spellings = dict(below), {key.casefold(): key for key in below}
    for name, value in above.items():
        key = spellings.get(name.casefold(), name)
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _overlay(merged[key], value) if both else value
    return merged
