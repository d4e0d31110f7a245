"""The examples run, and their own checks notice a wrong result."""

import runpy
from pathlib import Path

import pytest

import sparsetile as st

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_layer(device):
    runpy.run_path(str(EXAMPLES / "dsa_layer.py"))["main"](device)


def test_the_dsa_layer(device, capsys):
    run_layer(device)
    assert capsys.readouterr().out.endswith(f"decode on {device}: lengths [67, 132, 96], correct\n")


def test_the_dsa_layer_notices_wrong_picks(monkeypatch):
    select = st.select_tokens

    def select_worst(q, k, weights, *rest, **options):
        return select(q, k, -weights, *rest, **options)

    monkeypatch.setattr(st, "select_tokens", select_worst)
    with pytest.raises(AssertionError, match="a better token was left out"):
        run_layer("cpu")
