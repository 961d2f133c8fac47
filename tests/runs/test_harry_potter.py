import pytest

import dagtest


def test_the_right_spell_opens_the_chamber(run_dag):
    run = run_dag("SPELLS", variables={"spell": "alohomora"}, conf={"message": "The Goblet of Fire"})

    assert run.states == {"cast_spell": "success", "aparecium": "success", "access_denied": "skipped"}
    assert "Unlocked: The Goblet of Fire" in run["aparecium"].log


def test_the_message_has_a_default(run_dag):
    assert "Unlocked: The Chamber of Secrets" in run_dag("SPELLS")["aparecium"].log


def test_any_other_spell_is_denied(run_dag):
    run = run_dag("SPELLS", variables={"spell": "lumos"})

    assert run.states == {"cast_spell": "success", "aparecium": "skipped", "access_denied": "success"}


def test_the_message_is_thirty_characters_at_most(run_dag):
    assert run_dag("SPELLS", conf={"message": "x" * 30}).state == "success"
    with pytest.raises(dagtest.DagtestError, match="too long"):
        run_dag("SPELLS", conf={"message": "x" * 31})
