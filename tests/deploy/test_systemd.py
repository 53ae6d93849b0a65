import re
import sys
from pathlib import Path

import pytest

from tests.deploy.programs import DEPLOY, output
from tests.support.tools import need
from wakegate.settings.root import Settings


@pytest.fixture
def unit(tmp_path):
    """The unit, pointed at this environment's `wakegate`, since `verify` looks for the program."""
    text = (DEPLOY / "systemd/wakegate.service").read_text()
    path = tmp_path / "wakegate.service"
    path.write_text(text.replace("/opt/wakegate/bin", str(Path(sys.executable).parent)))
    return path


def analyze(*arguments):
    return output(need("systemd-analyze", "apt-get install systemd"), *arguments)


def test_systemd_has_no_complaint_about_the_unit(unit):
    # An unknown key is only a warning, so the exit status does not tell.
    assert unit.name not in analyze("verify", unit)


def test_systemd_rates_the_exposure_at_most_two_of_ten(unit):
    assert "Overall exposure level" in analyze("security", "--offline=true", "--threshold=20", unit)


def test_the_unit_outwaits_the_drain(unit):
    [seconds] = re.findall(r"^TimeoutStopSec=(\d+)$", unit.read_text(), re.MULTILINE)
    assert int(seconds) >= Settings().drain_seconds + 10
