import pytest

import harry_potter


@pytest.mark.parametrize(
    ("spell", "next_task"), [("alohomora", "aparecium"), ("lumos", "access_denied"), ("Alohomora", "access_denied")]
)
def test_the_spell_picks_the_next_task(monkeypatch, spell, next_task):
    monkeypatch.setenv("AIRFLOW_VAR_SPELL", spell)

    assert harry_potter.cast_spell.function() == next_task


def test_aparecium_logs_the_message(mocker):
    log = mocker.patch("harry_potter.log")

    harry_potter.aparecium.function(params={"message": "Mischief managed"})

    log.info.assert_called_once_with("Unlocked: %s", "Mischief managed")
