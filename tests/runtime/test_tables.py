"""Tables for spreadsheets."""

import csv
import io

import numpy as np
import pytest

from stepcell.runtime.io.files import write_table


def written(tmp_path, rows, delimiter=","):
    write_table(tmp_path / "table.csv", rows)
    text = (tmp_path / "table.csv").read_bytes().decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1+1"])
def test_a_text_is_no_formula_as_a_name_a_column_or_a_value(tmp_path, text):
    assert written(tmp_path, [(text, {text: text})]) == [["name", f"'{text}"], [f"'{text}"] * 2]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("text", ["a;=1+1;", "\t=1+1", "a\r=1+1", "a\n=1+1"])
def test_no_separator_of_another_locale_lays_a_formula_bare(tmp_path, text, delimiter):
    cells = [cell for row in written(tmp_path, [(text, {text: 1})], delimiter) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith("=")]


def test_numbers_and_plain_texts_stay_as_they_are(tmp_path):
    rows = [("t-shirt", {"gain": -0.5, "count": np.int64(-3)}), ("a=b.png", {"gain": np.nan})]
    assert written(tmp_path, rows)[1:] == [["t-shirt", "-0.5", "-3"], ["a=b.png", "", ""]]


def test_a_class_called_name_keeps_its_column(tmp_path):
    assert written(tmp_path, [("date", {"name": 2})]) == [["name", "name"], ["date", "2"]]
