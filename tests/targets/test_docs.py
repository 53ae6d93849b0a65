import json
import re
import tomllib
from pathlib import Path

import pytest

from tests.targets.wakes import routine
from wakegate.settings.root import Settings
from wakegate.settings.targets import AnyTarget

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["targets.md", "loop-agents.md", "notifications.md"])
def test_the_settings_in_the_docs_load(page):
    given = tomllib.loads("\n".join(examples(page, "toml")))
    assert Settings.model_validate(given | {"api_token": "admin"}).names


async def test_the_options_in_the_docs_are_allowed_by_its_settings(targets):
    [settings], [config] = examples("loop-agents.md", "toml"), examples("loop-agents.md", "json")
    assert targets(**tomllib.loads(settings)).verify(routine("triage", config=json.loads(config))) is None


def test_every_key_is_documented():
    text = (DOCS / "targets.md").read_text() + (DOCS / "loop-agents.md").read_text()
    assert not {key for kind in AnyTarget.__args__ for key in kind.model_fields if f"`{key}`" not in text}
