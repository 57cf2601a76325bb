"""The group's status for a check that one participant raised, against docs/group.md."""

import pandas as pd
import pytest

from bidsmvpa.group.checks import _count_findings


@pytest.mark.parametrize(
    ("check", "status", "expected"),
    [
        ("order", "warn", "warn"),
        ("order", "fail", "warn"),
        ("nuisance", "warn", "info"),
        ("below_chance", "fail", "warn"),
        ("spacing", "fail", "fail"),
    ],
)
def test_status_of_a_finding_in_one_of_twelve_participants(check, status, expected):
    columns = {"subject": range(12), "check": check, "status": [status] + ["pass"] * 11, "region": "r", "message": ""}
    (finding,) = _count_findings(pd.DataFrame(columns))
    assert finding.status == expected
    assert ("chance could explain" in finding.message) == (expected != status)
