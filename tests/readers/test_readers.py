"""Files as people save them give the clean file's numbers, or a message that names the cause."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import DATA
from hypothesis import given
from hypothesis import strategies as st

import stein_ext as se

STAN = DATA / "stan"
DIAGNOSTIC = (STAN / "normal_diagnostic.csv").read_text()
VALUES = np.random.default_rng(0).normal(size=(12, 3)) * [1, 1e3, 1e-6]


def table(mark=",", label=None, values=VALUES, cell=repr):
    rows = [[*([label(i)] if label else []), *map(cell, row)] for i, row in enumerate(values.tolist())]
    return "".join(mark.join(row) + "\n" for row in rows)


def with_commas(value):
    return repr(value).replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="draws.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


FORMS = {
    "plain": table(),
    "header": "a,b,c\n" + table(),
    "no last newline": table().rstrip(),
    "comments": "# made by, me\n" + table().replace("\n", " # draw\n", 2) + '"# the, end"\n',
    "title": "Posterior draws, run 3\n\na,b,c\n" + table(),
    "title alone": "My draws,second try\n" + table(),
    "spreadsheet": "sep=,\n,Draws,,,\n,,,,\n,a,b,c,\n" + table(label=lambda _: "").replace("\n", ",\n") + ",,,,\n",
    "blank rows": "\n" + table().replace("\n", "\n\n  \n,,\n", 3),
    "mark and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "Windows names": "µ,é,c\n".encode("cp1252") + table().encode(),
    "tabs": "a x\tb x\tc x\n" + table("\t"),
    "aligned": "  a  b  c\n" + table("  ", cell=lambda value: f"{value!r:>28}"),
    "comma and space": table(", "),
    "semicolons": "a;b;c\n" + table(";", cell=with_commas),
    "spaces and decimal commas": table(" ", cell=with_commas),
    "quoted decimal commas": table(cell=lambda value: f'"{with_commas(value)}"'),
    "typeset": table(cell=lambda value: f"{value:+.17E}".replace("E", "D").replace("-", "−")),
    "write.csv": '"","V1","V2","V3"\n' + table(label=lambda i: f'"{7 * i % 12}"'),
    "write.csv2": '"";"V1";"V2";"V3"\n' + table(";", lambda i: f'"{i + 1}"', cell=with_commas),
    "write.table": '"V1" "V2" "V3"\n' + table(" ", lambda i: f'"{7 * i % 12}"'),
    "row names": table(label=lambda i: f"draw_{i}"),
    "dates": "day,a,b,c\n" + table(label=lambda i: f"2024-01-{i + 1:02}"),
    "pandas": ",0,1,2\n" + table(label=str),
    "pandas without index": "0,1,2\n" + table(),
    "quoted numbers as names": '"1","2","3"\n' + table(),
    "pandas twice": ",Unnamed: 0,a,b,c\n" + table(label=lambda i: f"{i},{i}"),
    "counter": table(label=lambda i: f"{i + 1:.3e}"),
    "numbered": "#,a,b,c\n" + table(label=str),
    "posterior": ".chain,.draw,a,b,c\n" + table(label=lambda i: f"{i // 6},{10 * i}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_as_people_save_it(saved, form):
    assert np.array_equal(se.read_text(saved(FORMS[form])), VALUES)


@given(
    st.integers(1, 300),
    st.integers(1, 5),
    st.sampled_from([",", ";", "\t", " ", "|"]),
    st.sampled_from(["", "names", "index"]),
    st.booleans(),
)
def test_text_round_trips(tmp_path_factory, n, d, mark, header, commas):
    values, path = np.random.default_rng(n).normal(size=(n, d)), tmp_path_factory.mktemp("text") / "draws.txt"
    names = mark.join(['""'] * (header == "index") + [f"v{k}" for k in range(d)]) + "\n" if header else ""
    cell = with_commas if commas and mark != "," and d > 1 else repr
    path.write_text(names + table(mark, str if header == "index" else None, values, cell))
    assert np.array_equal(se.read_text(path), values)


FAULTS = {
    "1.5,2.5\n1.5\n0.5,0.5\n0.5,0.5\n": "line 2: this row has 1 cells where the other rows have 2",
    "1.5,2.5\n\n0.5,0.5\n0.5,0.5,0.5\n1.5,0.5\n": "line 4: this row has 3 cells",
    "1.5\n0.5,0.5\n0.5,0.5\n": "line 1: this row has 1 cells",
    table() + "0.5,0.": "line 13: the file is cut short",
    table(cell="{:.6e}".format)[:-5]: "line 12: the file seems cut short",
    "a,b\n1.5,\n0.5,0.5\n0.5,0.5\n": "line 2: the cell in column 2 is empty",
    ",1.5\n0.5,0.5\n0.5,0.5\n": "line 1: the cell in column 1 is empty",
    "a,b\n1.5,\n0.5,\n": "line 2: the cell in column 2 is empty",
    "0.5\t1.5\t2.5\n0.5\t\t2.5\n0.5\t1.5\t2.5\n": "line 2: the cell in column 2 is empty",
    "NA,NA\n0.5,0.5\n0.5,0.5\n": "line 1: 'NA' in column 1 is not a finite number",
    "0.5,oops\n0.5,0.5\n0.5,0.5\n": "line 1: 'oops' in column 2",
    "0.5,0.5\n#N/A,0.5\n0.5,0.5\n": "line 2: '#N/A' in column 1",
    "0.5,0.5\n1_0,0.5\n0.5,0.5\n": "line 2: '1_0' in column 1",
    "a,b\n0.5,0.5\n0.5,nan\n0.5,0.5\n": "line 3: nan is not a finite number",
    "mu\nabout 0.125\n0.5\n0.5\n": "line 2: 'about 0.125' in column 1",
    'mu\n""\n0.5\n0.5\n': "line 2: the cell in column 1 is empty",
    "0,1\n5,3\n5,4\n": "line 1: '0,1' may be",
    "1,2\n0.5,3\n0.5,4\n": "line 1: '1,2' may be a value",
    "x,y\n0.5+0i,0.3\n0.2+0i,0.9\n": "line 2: '0.5+0i' in column 1",
    "5%,0.5\n6%,0.5\n": "line 1: '5%' in column 1",
    '0.5,0.5\n"0.5,0.5\n0.5,0.5\n': "line 2: a quotation mark is not closed",
    "0,5;1,5\n0,5;1.500\n": "line 2: '1.500' does not have the file's decimal mark",
    "0,5\n-1,25\n": "line 1: '0,5' may be two numbers, or one with a decimal comma",
    "1,500\t2,250\n": "line 1: the comma in '1,500' may mark decimals or thousands",
    "0\n0.5\n1.5\n": "line 1: '0' may be a value",
    "10,0.5\n20,1.5\n30,0.5\n": "line 1: column 1 (10, 20, 30, ...) may be an index",
    "t,a,b,c\n" + table(label=str): "line 2: column 't' (0, 1, 2, ...) may be an index",
    "a,b\n": "line 1: found no numbers",
    "\n# nothing\n": "has no rows",
    "0.5,0.5\n".encode("utf-16-le"): "line 1: this is not text, or is UTF-16 without",
}


@pytest.mark.parametrize(("content", "message"), FAULTS.items(), ids=FAULTS.values())
def test_faults_are_named(saved, content, message):
    with pytest.raises(ValueError, match=r"draws\.csv,? " + re.escape(message)):
        se.read_text(saved(content))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0,5\n-1,25\n", {"delimiter": ";"}, [[0.5], [-1.25]]),
        ("0,5\n-1,25\n", {"delimiter": ","}, [[0, 5], [-1, 25]]),
        ("1,500\t2,250\n", {"decimal": ","}, [[1.5, 2.25]]),
        ("0\n0.5\n", {"header": True}, [[0.5]]),
        ("0\n0.5\n", {"header": False}, [[0], [0.5]]),
        ("1,0.5\n2,1.5\n3,0.5\n", {"index": True}, [[0.5], [1.5], [0.5]]),
        ("1,0.5\n2,1.5\n3,0.5\n", {"index": False}, [[1, 0.5], [2, 1.5], [3, 0.5]]),
        ("Title\n1,0.5\n-1,1.5\n-1,0.5\n", {}, [[1, 0.5], [-1, 1.5], [-1, 0.5]]),
    ],
)
def test_options_settle_what_is_ambiguous(saved, content, options, expected):
    assert se.read_text(saved(content), **options).tolist() == expected


def test_arrays(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(VALUES.astype(">f4")))
    assert torch.equal(se.read_array(tmp_path / "x.npy"), torch.tensor(VALUES).float())
    np.savez_compressed(tmp_path / "run.npz", x=VALUES, score=-VALUES, other=VALUES[:, 0])
    assert se.read_array(tmp_path / "run.npz", "other").shape == (12, 1)
    draws = se.read_draws(tmp_path / "run.npz")
    assert np.array_equal(draws.x[0], VALUES)
    assert np.array_equal(draws.score[0], -VALUES)
    with pytest.raises(ValueError, match=r"holds the arrays \['x', 'score', 'other'\]"):
        se.read_array(tmp_path / "run.npz")
    np.savez(tmp_path / "one.npz", VALUES)
    with pytest.raises(ValueError, match="--scores"):
        se.read_draws(tmp_path / "one.npz")
    for name in "x.npy", "run.npz":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
        with pytest.raises(ValueError, match="damaged or cut short"):
            se.read_array(tmp_path / name)


def test_a_pickle_is_never_loaded(tmp_path, saved):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.save(tmp_path / "objects.npy", np.array([Marker()]))
    np.savez(tmp_path / "objects.npz", np.array([Marker()]))
    for path in tmp_path / "objects.npy", tmp_path / "objects.npz", saved(pickle.dumps(Marker()), "plain.npy"):
        with pytest.raises(ValueError, match="never loaded"):
            se.read_array(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        DIAGNOSTIC,
        DIAGNOSTIC.replace("save_warmup = true", "save_warmup=1"),
        "\ufeff" + DIAGNOSTIC.replace("\n", "\r\n"),
    ],
    ids=["as written", "older", "Windows"],
)
def test_a_diagnostic_file(saved, text):
    draws = se.read_stan(saved(text))
    assert (draws.x.shape, draws.names) == ((1, 300, 3), ("a", "p_a", "g_a"))
    assert se.ksd(draws.x, draws.score, se.IMQ(1.0)).item() == pytest.approx(0.1338293991593293, rel=1e-10)


STAN_FAULTS = {
    "diagnostic_file": (STAN / "normal_draws.csv").read_text(),
    "holds no gradients": "lp__,accept_stat__,mu\n-1.5,0.5,0.25\n",
    "line 200: the file is cut short": "".join(DIAGNOSTIC.splitlines(keepends=True)[:200]),
    "has been edited": DIAGNOSTIC.replace("num_samples = 900", "num_samples = 600"),
    "lost CmdStan's comments": re.sub("#.*\n", "", DIAGNOSTIC),
}


@pytest.mark.parametrize("message", STAN_FAULTS)
def test_other_stan_files(saved, message):
    with pytest.raises(ValueError, match=message):
        se.read_draws(saved(STAN_FAULTS[message]))


def test_files_that_do_not_belong_together(saved):
    x, short = saved("a,b,c\n" + table()), saved(table(values=VALUES[1:]), "short.csv")
    scores, swapped = saved(table(values=-VALUES), "scores.csv"), saved("b,a,c\n" + table(), "swapped.csv")
    indexed = saved(",a,b,c\n" + table(label=str), "indexed.csv")
    shuffled = saved(",a,b,c\n" + table(label=lambda i: str(7 * i % 12)), "shuffled.csv")
    for arguments, message in [
        ((x, short), "has 12 rows and 3 columns, but the scores in .* have 11 rows"),
        ((x, swapped), "in another order"),
        ((indexed, shuffled), "rows are in another order"),
        ((saved("0.5\n\n1.5\n2.5\n", "a.csv"), saved("0.5\n1.5\n\n2.5\n", "b.csv")), "blank lines"),
        ((x, x), "both the points and their scores"),
        (([x, x], [scores, scores]), "the same draws"),
        (([x, short], [scores]), "2 files of points, but 1 of scores"),
        ((STAN / "normal_diagnostic.csv", scores), "has its own scores"),
    ]:
        with pytest.raises(ValueError, match=message):
            se.read_draws(*arguments)
