"""How columns are treated, encoded and flagged."""

import json
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from piven_jax.data.tables import dense as dense_form
from piven_jax.data.tables.dense import Dense, fit_dense
from piven_jax.data.tables.leaks import find_leaks
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.reading import read_table
from piven_jax.data.tables.schema import Schema, fit_schema, join_flags, read_target
from piven_jax.errors import UserError

FIXTURES = Path(__file__).parent / "fixtures"
N = 100


def houses():
    rows = np.arange(N)
    return pd.DataFrame(
        {
            "ref": [f"H-{row}" for row in rows],
            "sold": pd.Timestamp("2023-01-02") + pd.to_timedelta(4 * rows, "D"),
            "area": 50 + 1.5 * (rows * 37 % N),
            "rooms": pd.array([None, *rows[1:] % 5], "Int64"),
            "town": ["Birch"] * 50 + ["NA"] * 30 + ["7"] * 18 + ["Elm", "Oak"],
            "grade": pd.Categorical(rows % 3),
            "garden": rows % 4 == 0,
            "country": "CH",
            "remarks": None,
            "price": 1000.0 + rows * 53 % N,
        }
    )


@pytest.fixture(scope="module")
def schema():
    return fit_schema(houses(), target="price")


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "t.csv", ReadOptions(**options))

    return write_and_read


def treatment(values, name="x", **choices):
    frame = pd.DataFrame({name: values, "other": np.sin(np.arange(len(values)))})
    return fit_schema(frame, **choices).describe()[name]


def flags_of(schema, rows):
    encoded = schema.encode(rows)
    return list(join_flags(encoded.flags, len(encoded.features)))


def test_it_says_how_each_column_is_treated(schema):
    assert schema.describe() == {
        "ref": "not learned: an id or free text (100 different values in 100 rows)",
        "sold": "date from 2023-01-02 to 2024-02-02, learned as trend, weekday, time of year",
        "area": "number from 50 to 198.5",
        "rooms": "number from 0 to 4; 1 gap",
        "town": "category with 5 levels ('birch', 'na', '7', 'elm', ...); a gap counts as 'na'",
        "grade": "category with 3 levels ('0', '1', '2')",
        "garden": "category with 2 levels ('false', 'true')",
        "country": "not learned: constant",
        "remarks": "not learned: empty",
        "price": "the target",
    }
    assert not schema.warnings


def test_the_matrix_holds_numbers_codes_and_cycles(schema):
    frame = houses()
    encoded = schema.encode(frame)
    features = dict(zip(schema.feature_names, encoded.features.T, strict=True))
    assert encoded.features.dtype == np.float64
    assert list(encoded.categorical) == [False, True, False, False, False, False, True, True, True]
    np.testing.assert_array_equal(features["sold (weekday)"], frame["sold"].dt.day_of_week)
    angle = 2 * np.pi * (frame["sold"].dt.day_of_year - 1) / 365
    np.testing.assert_allclose(features["sold (year sine)"], np.sin(angle), atol=0.02)
    np.testing.assert_array_equal(features["rooms"][:3], [np.nan, 1, 2])
    np.testing.assert_array_equal(features["town"], [0] * 50 + [1] * 30 + [2] * 18 + [3, 4])
    assert (encoded.flags, encoded.notes) == ({}, ())
    pd.testing.assert_frame_equal(frame, houses())


def test_files_frames_and_arrays_of_one_table_encode_alike(schema, read):
    frame = houses()
    forms = [
        read(frame.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y")),
        read(frame.to_csv(index=False, header=False), header=False),
        frame.rename(columns=str.upper).iloc[:, ::-1].assign(extra=1),
        frame.drop(columns=["ref", "country", "price"]).astype({"garden": int}),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.assign(sold=frame["sold"].dt.tz_localize("Asia/Tokyo")),
        frame.assign(sold=frame["sold"].dt.to_period("D")),
        frame.to_numpy(),
        frame.drop(columns="price").to_numpy().tolist(),
    ]
    for form in forms:
        np.testing.assert_array_equal(schema.encode(form).features, schema.encode(frame).features)


def test_one_row_is_read_by_the_training_schema(read):
    text = "day;town;size\n" + "13/01/2024;north;1,5\n01/03/2024;007;-200\n05/02/2024;007;2\n" * 5
    schema = fit_schema(read(text, missing=["-200"]))
    encoded = schema.encode(read("day;town;size\n01/03/2024;7;1,750\n"))
    assert encoded.features.tolist() == [[19783, 1, 0, 1.75]]  # the 1st of March, a Friday
    assert "'01/03/2024' was read with the day first, as in training" in encoded.notes[0]
    assert np.isnan(schema.encode(read("day,town,size\n,,-200\n")).features).all()
    with pytest.raises(UserError, match="--decimal"):
        schema.encode(read("day;town;size\n13/01/2024;7;1.750\n"))
    with pytest.raises(UserError, match="another unit"):
        schema.encode(read("day;town;size\n13/01/2024;7;2 ft\n"))


def test_flags_name_the_column_on_just_that_row(schema):
    rows = houses().iloc[[1] * 8].reset_index(drop=True).astype({"garden": object})
    rows.loc[0, "area"] = 198_500
    rows.loc[1, "area"] = 200  # Just past the largest, as fresh rows are by chance.
    rows.loc[2, "area"] = np.nan
    rows.loc[3, "rooms"] = None
    rows.loc[4, "town"] = "Ash"
    rows.loc[5, "town"] = "Elm"
    rows.loc[6, ["area", "garden"]] = [-1, None]
    assert flags_of(schema, rows) == [
        *("out_of_range:area", "", "new_gap:area", "", "unseen_category:town", ""),
        *("out_of_range:area;new_gap:garden", ""),
    ]
    assert np.isnan(schema.encode(rows).features[4, schema.feature_names.index("town")])


def test_one_outlier_does_not_switch_the_range_flag_off():
    schema = fit_schema(np.append(np.linspace(0, 1, 200), 1e12)[:, None])
    assert flags_of(schema, [[-1], [0.5]]) == ["out_of_range:column_1", ""]


def test_later_dates_get_one_note_and_only_distant_ones_a_flag(schema):
    rows = houses().iloc[1:4].assign(sold=["2024-02-05", "2024-12-24", "2042-01-01"])
    encoded = schema.encode(rows)
    assert flags_of(schema, rows) == ["", "", "out_of_range:sold"]
    assert list(encoded.features[:, 0]) == [19755] * 3
    assert list(encoded.features[:, 1]) == [0, 1, 2]
    assert "3 of 3 rows are later" in encoded.notes[0]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Zurich", "dateutil/Asia/Tokyo", "-03:30"])
@pytest.mark.parametrize("as_text", [False, True])
def test_the_same_instant_gives_the_same_features_in_any_zone(zone, as_text):
    def rows(zone, as_text):
        moments = pd.Series(instants.tz_convert(zone))
        return pd.DataFrame({"at": moments.astype(str) if as_text else moments})

    instants = pd.date_range("2024-03-01", periods=200, freq="7h", tz="UTC")
    schema = fit_schema(rows(zone, as_text))
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    features = schema.encode(rows(zone, as_text)).features
    for other in (rows("America/Los_Angeles", False), rows("Australia/Adelaide", True)):
        np.testing.assert_array_equal(schema.encode(other).features, features)
    local = instants.tz_convert(zone)[-50:]  # In summer time, which offsets alone are read in.
    hours = features[-50:, schema.feature_names.index("at (hour)")]
    np.testing.assert_array_equal(hours, local.hour + local.minute / 60)


def test_a_zone_that_training_did_not_have_gets_a_note(schema):
    rows = houses().assign(sold=houses().sold.dt.tz_localize("Asia/Tokyo"))
    assert "on the clock of zone Asia/Tokyo" in schema.encode(rows).notes[0]


def test_chunks_are_read_as_the_whole_table_is(read):
    schema = fit_schema(read("day;size\n" + "13/01/2024;1,5\n02/01/2024;2\n25/01/2024;3\n" * 5))
    rows = ["01/02/2024;1.250"] * 1200 + ["01/31/2024;0.5", "01/31/2024;tbc"]
    table = schema.align(read("day;size\n" + "\n".join(rows)))
    assert schema.align(table) is table
    first = schema.encode(table.take(slice(0, 2)))
    assert (first.features[:, -1].tolist(), first.notes) == ([1.25] * 2, ())
    assert schema.columns[0].weekdays[int(first.features[0, 1])] == 1  # The 2nd of January.
    with pytest.raises(UserError, match="line 1203, column 'size'"):
        schema.encode(table.take(slice(1200, None)))


def test_whole_numbers_are_labels_like_any_other():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)))
    for train in (frame, frame[[2, 0, 1]]):
        schema = fit_schema(train)
        for rows in (frame, frame[[1, 2, 0]], train.to_numpy()):
            np.testing.assert_array_equal(schema.encode(rows).features, train)


def test_only_cycles_that_the_rows_went_round_are_learned():
    for step, parts in [
        ("min", "trend"),
        ("h", "trend, time of day"),
        ("D", "trend, weekday"),
        ("MS", "trend, time of year"),
        ("YS", "trend"),
    ]:
        assert treatment(pd.date_range("1990-01-01", periods=60, freq=step)).endswith(f"as {parts}")
    workdays = fit_schema(pd.DataFrame({"day": pd.bdate_range("2024-01-01", periods=40)}))
    assert flags_of(workdays, pd.DataFrame({"day": ["2024-01-13"]})) == ["unseen_category:day"]


@pytest.mark.parametrize(
    ("values", "name", "expected"),
    [
        ([f"{i:04}" for i in range(40)], "x", "not learned: an id"),
        (range(500, 540), "customer_id", "not learned: an id"),
        (range(40), "Unnamed: 0", "not learned: a row number"),
        (range(1980, 2020), "year", "number"),
        ([11, 12] * 20, "storeId", "category"),
        (["020", "120"] * 20, "x", "category"),
        (["None", "NA", "brick", "NA"] * 10, "x", "category with 3 levels"),
        (["1", "2", "3", "4+"] * 10, "x", "category with 4 levels"),
        (["Red", " RED", "red.", "blue"] * 10, "x", "category with 2 levels"),
        (["x", None] * 20, "x", "category with 1 level ('x'); 20 gaps"),
        (["36 months", "60 months"] * 20, "x", "number in months from 36 to 60"),
        (range(20240101, 20240131), "x", "date"),
        (["08:30", "17:45"] * 20, "x", "time of day"),
        (pd.to_timedelta(range(40), "min"), "x", "number from 0 to 2340"),
    ],
)
def test_kinds_of_column(values, name, expected):
    assert treatment(values, name).startswith(expected)


def test_the_user_can_overrule_the_kind():
    assert treatment([1, 2] * 20, categorical=["X"]).startswith("category")
    assert treatment(["0530", "1745"] * 20, numeric=["x"]) == "number from 530 to 1745"
    assert treatment(range(40), ignore={"x": "the subject"}) == "not learned: the subject"
    with pytest.raises(UserError, match="Pick one"):
        treatment(range(40), categorical=["x"], numeric=["x"])


def test_a_stray_word_does_not_turn_numbers_into_categories(read):
    text = "rooms,y\n" + "1,5\n2,6\n3,7\n" * 10 + "three,8\n"
    with pytest.raises(UserError, match=r"line 32, column 'rooms': 'three'.*--missing='three'"):
        fit_schema(read(text))
    assert fit_schema(read(text, missing=["three"])).describe()["rooms"].endswith("3; 1 gap")


AMOUNTS = np.arange(200) * 37 % 150 + 20


def amounts(spell, odd=None):
    cells = [odd(v) if odd and row % 50 == 7 else spell(v) for row, v in enumerate(AMOUNTS)]
    return pd.DataFrame({"x": cells, "y": np.arange(200) % 3})


@pytest.mark.parametrize(
    ("spell", "scale"),
    [
        (lambda v: f"{10 * v:,} sq. ft.", 10),
        (lambda v: f"{v} miles per hour", 1),
        (lambda v: f"{v // 60}h {v % 60}m" if v >= 60 else f"{v} min", 60),
        (lambda v: f"PT{v // 60}H{v % 60}M", 60),
        (lambda v: str(pd.Timedelta(hours=v)), 3600),
        (lambda v: f"{v}:00:00", 3600),
        (lambda v: f"{v // 60}:{v % 60:02}:00" if v >= 60 else f"{v}:00", 60),
    ],
)
def test_amounts_and_durations_are_numbers(spell, scale):
    frame = amounts(spell)
    schema = fit_schema(frame, target="y")
    assert not schema.warnings
    np.testing.assert_array_equal(schema.encode(frame).features[:, 0], scale * AMOUNTS)
    assert schema.encode(frame[:1]).features.tolist() == [[scale * AMOUNTS[0]]]


@pytest.mark.parametrize(
    "spell",
    [
        *("USD {}", "approx. {} kg", "${}/night", "{} - 300", "<{}", "{}'11\""),
        *("{} years 3 months", "Rs.{} Lakh"),
    ],
)
def test_amounts_that_are_not_read_as_numbers_get_a_warning(spell):
    [warning] = fit_schema(amounts(spell.format), target="y").warnings
    assert "looks like an amount but cannot be read as a number" in warning


def test_odd_cells_among_numbers_are_gaps_or_the_remedy_makes_them_so(read):
    for every, options in [(20, {}), (3, {"numeric": ["x"]})]:
        odd = np.arange(200) % every == 7 % every
        cells = [f"{v} - {v + 30}" if gap else v for v, gap in zip(AMOUNTS, odd, strict=True)]
        table = read(pd.DataFrame({"x": cells, "y": np.arange(200) % 7}).to_csv(index=False))
        if options:
            assert "pass --numeric='x'" in fit_schema(table).warnings[0]
        schema = fit_schema(table, **options)
        encoded = schema.encode(table)
        np.testing.assert_array_equal(encoded.features[:, 0], np.where(odd, np.nan, AMOUNTS))
        assert "is read as a gap" in schema.warnings[0] and encoded.warnings == schema.warnings


def test_odd_targets_and_dates_have_a_remedy_that_needs_no_editing(read):
    rows = [f"2024-01-{day:02},{day}" for day in range(1, 21)]
    text = "\n".join(["day,y", *rows, *(f"week {day},{day} - 9" for day in range(4))])
    with pytest.raises(UserError, match=r"pass --missing='y:\*' to read them as gaps"):
        read_target(read(text), "y")
    with pytest.raises(UserError, match=r"pass --missing='day:\*' to read them as gaps"):
        fit_schema(read(text))
    table = read(text, missing=["y:*", "day:*"])
    assert read_target(table, "y")[1].tolist() == list(range(1, 21))
    assert [column.gaps for column in fit_schema(table).columns] == [4, 4]


def test_labels_with_a_day_and_month_get_no_warning():
    cells = [f"{v % 28 + 1}-{['Jan', 'Sep'][v % 2]}" if v % 3 else "Vacant now" for v in AMOUNTS]
    assert not fit_schema(pd.DataFrame({"ready": cells})).warnings


def test_an_advised_marker_leaves_the_other_columns_alone(read):
    text = amounts("{} bhp".format, lambda v: "1").to_csv(index=False)
    with pytest.raises(UserError, match="--missing='x:1' if"):
        fit_schema(read(text))
    table = read(text, missing=["X:1"])
    assert (np.isnan(table.numbers("x")).sum(), np.isnan(table.numbers("y")).sum()) == (4, 0)
    assert np.isnan(fit_schema(table).encode([["1", 1]]).features).tolist() == [[True, False]]
    assert "names no column" in fit_schema(read(text, missing=["1", "z:1"])).warnings[0]
    frame = amounts(str, lambda v: 999).assign(y=np.arange(200) + 900)
    assert "pass --missing='x:999'." in fit_schema(read(frame.to_csv(index=False))).warnings[0]
    assert "pass --missing=999." in fit_schema(read(frame.x.to_csv(index=False))).warnings[0]


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ([-200] * 5 + list(range(30)), "-200 is repeated"),
        ([9999] * 5 + list(range(30)), "9999 is repeated"),
        (range(45300, 45335), "spreadsheet's day numbers"),
        ([f"{i} {['kg', 'g', 'lb'][i % 3]}" for i in range(35)], "treated as text"),
        (range(1, 36), "counts the rows"),
    ],
)
def test_doubtful_columns_are_warned_of(values, warning):
    noise = np.sin(np.arange(35))
    [found] = fit_schema(pd.DataFrame({"x": values, "a": noise, "b": -noise})).warnings
    assert warning in found


def test_every_level_has_a_code_and_the_dense_form_pools_the_rare_ones():
    counts = np.concatenate([np.arange(155, 5, -1), [4, 2, 1]])
    codes = np.repeat(np.arange(153), counts)
    frame = pd.DataFrame({"x": [f"level {900 - code}" for code in codes]})
    schema = fit_schema(frame)
    features = schema.encode(frame).features
    np.testing.assert_array_equal(features[:, 0], codes)
    dense = fit_dense(features, schema.categorical)
    assert dense.apply(features).sum(axis=0).tolist() == [*counts[:99], counts[99:].sum()]
    assert dense.pool(np.array([[3], [152], [np.nan]])).tolist() == [[3], [99], [99]]
    few = np.array([[0.0]] * 95 + [[1]] * 5 + [[2]] * 4 + [[3]])
    assert fit_dense(few, [True]).apply(few).sum(axis=0).tolist() == [95, 5, 5]


def listings():
    rows = np.arange(400)
    looks, homes = ["Sunny", "Quiet", "Large", "Old", "Tiny"], ["flat", "house", "loft"]
    return pd.DataFrame(
        {
            "title": [f"{looks[row % 5]}  {homes[row % 3]}, no. {row}" for row in rows],
            "street": [f"{looks[row % 5]} road {row % 125}" for row in rows],
            "agent": [f"a{min(row, 300) % 280}" for row in rows],
            "size": [f"{400 + 7 * row:,} sq. ft." for row in rows],
            "floor": rows % 7,
        }
    )


def test_text_is_folded_and_a_category_of_many_names_is_text_too():
    schema = fit_schema(listings())
    assert (schema.text_names, schema.feature_names[0]) == (["title", "street"], "street")
    rows = listings()[:4].assign(title=["Sunny  FLAT", None, "N/A", "a b" * 900], street="New Road")
    encoded = schema.encode(rows)
    assert encoded.texts.tolist() == [
        [text, "new road"] for text in ("sunny flat", "", "", ("a b" * 900)[:1000])
    ]
    assert flags_of(schema, rows)[1] == "new_gap:title;unseen_category:street"
    assert fit_schema(listings()[["title"]]).encode(rows).features[:2].tolist() == [[10], [0]]
    without = fit_schema(listings(), allow_text=False)
    assert (without.text_names, list(without.unused)) == ([], ["title"])
    with pytest.raises(UserError, match="does not learn from text"):
        fit_schema(listings(), text=["title"], allow_text=False)


def test_new_rows_may_lack_what_looks_like_an_id_or_free_text():
    schema = fit_schema(listings())
    encoded = schema.encode(listings()[["street", "floor"]][:2])
    assert encoded.absent == ("title", "agent", "size")
    for name, warning in zip(encoded.absent, encoded.warnings, strict=True):
        assert f"lacks the column {name!r}" in warning
    assert encoded.texts.tolist() == [[None, "sunny road 0"], [None, "quiet road 1"]]
    assert np.isnan(encoded.features).tolist() == [[False, True, True, False]] * 2
    assert list(encoded.flags) == ["unseen_category:agent", "new_gap:size"]
    with pytest.raises(UserError, match="lacks the column 'floor'"):
        schema.encode(listings().drop(columns="floor"))


@pytest.mark.parametrize(
    ("spell", "expected"),
    [
        (lambda i: f"{['red', 'blue', 'green'][i % 3]} chair {i}", "free text"),
        (lambda i: f"{i} {['Elm', 'Oak', 'Ash'][i % 3]} {chr(65 + i % 20)} St", "free text"),
        (lambda i: "红蓝绿"[i % 3] + "色的椅子" + chr(0x4E00 + i), "free text"),
        (lambda i: str(uuid.uuid5(uuid.NAMESPACE_OID, str(i))), "not learned: an id"),
        (lambda i: f"{['ORD', 'RET'][i % 2]}-2024-{i:05}", "not learned: an id"),
        (lambda i: f"Order {i}", "not learned: an id"),
        (lambda i: f"scans/img_{i}.png", "not learned: an id"),
        (lambda i: f"c{i % 190}", "not learned: an id"),
        (lambda i: f"c{i % 150}", "category with 150 levels"),
    ],
)
def test_text_is_told_from_ids(spell, expected):
    frame = pd.DataFrame({"x": list(map(spell, range(200))), "other": np.sin(range(200))})
    schema = fit_schema(frame)
    assert schema.describe()["x"].startswith(expected)
    assert not schema.warnings
    assert fit_schema(frame, text=["x"]).text_names == ["x"]


def test_mismatched_rows_get_short_errors(schema):
    for rows, message in [
        (houses().rename(columns={"area": "size"}), "lacks the column 'area'.*'size'"),
        (np.zeros((2, 4)), "4 columns without names.*fitted on 9"),
        (np.zeros(4), "Reshape"),
        (houses().iloc[:0], "no rows"),
        (houses().assign(area="big"), "Row 0, column 'area': 'big'"),
        (houses().assign(sold=45300), "not a date"),
    ]:
        with pytest.raises(UserError, match=message):
            schema.encode(rows)
    with pytest.raises(UserError, match=r"no column to learn from \('country' is constant"):
        fit_schema(houses()[["country", "price"]], target="price")


def test_constant_rows_can_be_allowed():
    schema = fit_schema(np.ones((10, 2)), allow_constant=True)
    assert schema.encode(np.ones((1, 2))).features.tolist() == [[0]]
    assert "No column varies" in schema.warnings[0]


def test_names_that_differ_only_in_case_stay_apart():
    frame = pd.DataFrame({"T": [1.0, 2], "t": [3.0, 4], "Y": [5.0, 6], "y": [7.0, 8]})
    schema = fit_schema(frame, target="y")
    assert schema.align(frame.drop(columns="y")).find("y") is None
    with pytest.raises(UserError, match="lacks the column 'T'"):
        schema.encode(frame.drop(columns="T"))


def test_the_target(read):
    table = read("x,y,kind\n1,5,a\n2,,b\n3,7,c\n")
    kept, targets = read_target(table, "Y")
    assert (list(kept.numbers("x")), list(targets)) == ([1, 3], [5, 7])
    assert "Left out 1 of 3 rows" in kept.notes[0]
    for name, message in [
        ("kind", "'a' .*choose a numeric target"),
        ("z", "no column 'z'"),
        ("y", "2 rows with a value of 'y', and at least 20"),
    ]:
        with pytest.raises(UserError, match=message):
            read_target(table, name, min_rows=20)


def test_a_stored_schema_still_loads():
    stored = json.loads((FIXTURES / "schema_v1.json").read_text(encoding="utf-8"))
    rows = pd.DataFrame({"day": ["06/01/2024"], "at": ["6:00"], "town": ["elm"], "kg": ["-1"]})
    features = Schema.from_json(stored).encode(rows).features
    np.testing.assert_array_equal(features, [[19728, 1, 6, 1, 0, 2, np.nan]])
    with pytest.raises(UserError, match="format 3"):
        Schema.from_json(stored | {"format_version": 3})
    with pytest.raises(UserError, match="damaged"):
        Schema.from_json(stored | {"columns": [{"kind": "number"}]})


def test_a_stored_schema_of_format_2_still_loads():
    stored = json.loads((FIXTURES / "schema_v2.json").read_text(encoding="utf-8"))
    row = {"at": "2024-01-02T23:00Z", "title": "Old Loft", "road": "Elm Road", "area": "tbc"}
    encoded = Schema.from_json(stored).encode([row | {"took": "1h 30m"}])
    np.testing.assert_array_equal(encoded.features, [[19725, 1, np.nan, 5400]])
    assert encoded.texts.tolist() == [["old loft", "elm road"]]


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(-1e300, 1e300),
            st.none() | st.text("abAB =<é", max_size=2),
            st.none() | st.datetimes(pd.Timestamp("1800"), pd.Timestamp("2200")),
        ),
        min_size=2,
        max_size=30,
    )
)
def test_a_schema_survives_json_and_flags_no_training_row(rows):
    frame = pd.DataFrame(rows, columns=["a", "b", "c"]).assign(d=np.arange(len(rows)) / 3)
    schema = fit_schema(frame)
    loaded = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
    assert loaded == schema
    assert not loaded.encode(frame).flags


def test_the_dense_form_fills_and_spreads(monkeypatch):
    train = np.array([[1, 0, 5], [2, 2, np.nan], [9, 1, 7]] * 2)
    categorical = np.array([False, True, False])
    dense = Dense.from_arrays(fit_dense(train, categorical).to_arrays())
    new = np.array([[np.nan, 2, np.nan], [4, np.nan, 8], [4, 3, 8]])
    assert dense.apply(new).tolist() == [[2, 6, 0, 0, 1, 1], *[[4, 8, 0, 0, 0, 0]] * 2]
    format_1 = {name: dense.to_arrays()[name] for name in ("levels", "medians", "had_gaps")}
    np.testing.assert_array_equal(Dense.from_arrays(format_1).apply(new), dense.apply(new))
    monkeypatch.setattr(dense_form, "MAX_DENSE_CELLS", 35)
    with pytest.raises(UserError, match="6 rows have 6 columns"):
        fit_dense(train, categorical)


def leaks_in(data, targets):
    schema = fit_schema(data)
    features = schema.encode(data).features
    return find_leaks(features, schema.categorical, schema.feature_names, np.asarray(targets))


def test_columns_that_give_the_target_away():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.uniform(1, 9, (300, 8)), columns=list("abcdefgh"))
    frame["kind"] = random.choice(list("xyz"), 300)
    gappy = frame.assign(b=frame.b.mask(frame.index < 30))
    for data, targets, words in [
        (frame, np.exp(frame.c), "Column 'c' gives"),
        (frame, frame.kind.map({"x": 1.0, "y": 5, "z": 2}), "Column 'kind' gives"),
        (gappy, frame.b + frame.e - 2 * frame.g, "Columns 'b', 'e', 'g' together"),
        (frame, (frame.a * frame.d).round(2), "Columns 'a', 'd' together"),
    ]:
        [warning] = leaks_in(data, targets)
        assert words in warning
    assert not leaks_in(frame, frame.a + frame.b + random.normal(0, 0.2, 300))
    assert not leaks_in(frame, np.ones(300))
    frame.loc[0, "a"] = 1e12
    assert not leaks_in(frame, np.append(1e12, random.normal(size=299)))


@pytest.mark.parametrize(
    ("name", "target", "options", "shape", "mean", "unused"),
    [
        ("california.csv", "median_house_value", {}, (20640, 9), 206855.82, []),
        ("AmesHousing.txt", "SalePrice", {}, (2930, 79), 180796.06, ["Order", "PID"]),
        ("bike_hour.csv", "cnt", {}, (17379, 18), 189.463, ["instant"]),
        ("student-por.csv", "G3", {}, (649, 32), 11.906, []),
        ("AirQualityUCI.csv", "CO(GT)", {"missing": ["-200"]}, (7674, 19), 2.15275, []),
        ("AirQualityUCI.xlsx", "CO(GT)", {"missing": ["-200"]}, (7674, 19), 2.15275, []),
        ("auto-mpg.data", "column_1", {"header": False}, (398, 8), 23.5146, []),
        ("abalone.csv", "column_9", {"header": False}, (4177, 8), 9.93368, []),
    ],
)
def test_real_tables(data_dir, name, target, options, shape, mean, unused):
    table = read_table(data_dir / "tables" / name, ReadOptions(**options))
    table, targets = read_target(table, target)
    schema = fit_schema(table, target=target)
    encoded = schema.encode(table)
    assert (encoded.features.shape, list(schema.unused), schema.warnings) == (shape, unused, ())
    assert targets.mean() == pytest.approx(mean, rel=1e-5)
    leaks = find_leaks(encoded.features, encoded.categorical, schema.feature_names, targets)
    assert ["'casual', 'registered'" in leak for leak in leaks] == [True] * ("bike" in name)
    if "Air" in name:
        assert encoded.features[0, [0, 4]].tolist() == [12487, 18]  # 10 March 2004, 18:00
