"""Everything that the last release showed is still there. ``surface.json`` was made by it."""

import json
from pathlib import Path

from tests.released.surface import DOCUMENTED_TASKS, surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def assert_kept(released, now, where):
    if isinstance(released, dict):
        for name, value in released.items():
            assert name in now, (*where, name)
            assert_kept(value, now[name], (*where, name))
    elif where[0] == "signatures":
        assert [p for p in now if p in released] == released, where
        added = [p for p in now if p not in released]
        assert all(
            kind == "KEYWORD_ONLY" and "empty" not in default for _, kind, default in added
        ), where
    elif isinstance(released, list) and where[0] != "Summary.to_dict":
        assert set(released) <= set(now), where
    else:
        assert now == released, where


def test_the_released_surface_is_kept():
    assert len(RELEASED["tasks"]) == len(DOCUMENTED_TASKS.split())
    assert_kept(RELEASED, json.loads(json.dumps(surface())), ())
