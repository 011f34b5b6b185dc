"""Files that could be misread in silence, or refused with a message that is untrue of them."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from cases import DATA

import stein_ext as se
from stein_ext import cli

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 3)), columns=list("abc"))
NAMED = FRAME.set_axis([f"draw {i}" for i in range(24)])
DIAGNOSTIC = (DATA / "stan" / "normal_diagnostic.csv").read_text()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("scores", "cause"), [(NAMED[::-1], "rows are in"), (NAMED[["c", "a", "b"]].add_prefix("grad_"), "columns are in")]
)
def test_labels_must_agree(scores, cause):
    NAMED.to_csv("x.csv")
    (-scores).to_csv("s.csv")
    with pytest.raises(ValueError, match=f"{cause} another order"):
        se.read_draws("x.csv", "s.csv")
    (-NAMED).add_prefix("grad_").to_csv("s.csv")
    assert se.read_draws("x.csv", "s.csv").dropped_columns == ("column 1",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRAME.assign(walker=np.arange(24) % 4).to_csv(index=False), "'walker' .* may be an index"),
        (FRAME.assign(w=1 + np.arange(24) % 3).to_csv(index=False), "'w' .* may be an index"),
        (pd.concat([NAMED, NAMED.sum().to_frame("Total").T]).to_csv(), "line 26: the last row, 'Total'"),
        (FRAME.set_axis([0, 2, 5], axis=1).to_csv(index=False), "say whether there is a header"),
        ("# stan_version_major = 2\n# method = log_prob\nlp__,g_a\n-1.5,0.5\n", "not the points"),
        ("# method = sample\n#   algorithm = fixed_param\nlp__,accept_stat__\n0,0\n0,0\n", "fixed_param sampler"),
        ("# method = variational\n# iter,time_in_seconds,ELBO\n100,0.001,-6.25\n200,0.002,-6.5\n", "ELBO"),
        ("# method = pathfinder\nlp_approx__,lp__,a\n-0.5,-6.5,0.25\n", "pathfinder method"),
        ('{\n "0": {"iter": 0, "unconstrained_parameters": [0.5]}\n}', "JSON"),
        (b"\x89HDF\r\n\x1a\n\0\0", "NetCDF"),
        (b"CDF\x01\0\0", "NetCDF"),
        (gzip.compress(b"1.5\n", mtime=0), "end its name in .gz"),
    ],
)
def test_the_message_is_true_of_the_file(tmp_path, text, message):
    (tmp_path / "x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        se.read_draws("x.csv")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_compressed_text(tmp_path, suffix):
    FRAME.set_axis([0, 2, 5], axis=1).to_csv(path := tmp_path / f"x.csv.{suffix}")
    assert np.array_equal(se.read_text(path), FRAME)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cut short"):
        se.read_text(path)


def test_rstans_header(tmp_path):
    rows = "".join(line for line in DIAGNOSTIC.splitlines(True) if not line.startswith("#"))
    expected = se.read_stan(DATA / "stan" / "normal_diagnostic.csv").x
    warm_up = 3 * (rows.count("\n") - 1 - expected.shape[1])
    settings = f"# iter={warm_up + 3 * expected.shape[1]}\n# warmup={warm_up}\n# save_warmup=1\n# thin=3\n"
    (tmp_path / "r.csv").write_text(settings + rows)
    assert torch.equal(se.read_stan(["r.csv"]).x, expected)


def test_files_of_unequal_length(capsys):
    x = np.random.default_rng(1).normal(size=(500, 2))
    for name, rows in ("a", x[:200]), ("b", x[200:]):
        pd.DataFrame(rows, columns=["u", "v"]).rename_axis("draw").to_csv(f"{name}.csv")
        np.save(f"{name}.npy", -rows)
    draws = se.read_draws(["a.csv", "b.csv"], ["a.npy", "b.npy"])
    assert se.check(draws).chains[1].draws == 300

    def run(line):
        assert cli.main([*line.split(), "a.csv", "b.csv", "--scores", "a.npy", "b.npy", "--json"]) == 0
        out, errors = capsys.readouterr()
        assert "dropped, as the rows' names: 'draw'" in errors
        return json.loads(out)

    assert run("ksd")["ksd"] == pytest.approx(se.ksd(x, -x).item())
    assert run("test")["chains"] == 2
    kept = np.r_[50:200, 250:500]
    assert run("thin -m 9 --burn-in 50")["indices"] == kept[se.thin(x[kept], -x[kept], 9)].tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_encodings(encoding, suffix):
    names = ("Größe", "é", "naïve €")
    FRAME.set_axis(names, axis=1).to_csv(path := f"x.csv{suffix}", index=False, encoding=encoding)
    np.save("s.npy", -FRAME)
    draws = se.read_draws(path, "s.npy")
    assert draws.names == names
    assert np.array_equal(draws.rows, FRAME)


def read_pair(x, scores, **options):
    x.to_csv("x.csv", **options)
    scores.to_csv("s.csv", **options)
    return se.read_draws("x.csv", "s.csv")


def test_case_does_not_hide_another_order():
    shouted = FRAME.set_axis(list("BAC"), axis=1)
    with pytest.raises(ValueError, match="columns are in another order"):
        read_pair(shouted, -FRAME)
    assert se.ksd(shouted, -FRAME) == se.ksd(FRAME.values, -FRAME[list("bac")].values)
    assert read_pair(FRAME.rename(columns=str.upper), -FRAME).names == tuple("ABC")


@pytest.mark.parametrize("label", [None, "iteration"])
def test_the_rows_numbers_must_agree_but_for_their_base(label):
    assert len(read_pair(FRAME, -FRAME.set_axis(range(1, 25)), index_label=label).rows) == 24
    for first in 5, 24:
        with pytest.raises(ValueError, match=f"numbered from 0 and from {first}"):
            read_pair(FRAME, -FRAME.set_axis(range(first, first + 24)), index_label=label)


@pytest.mark.parametrize("place", [1, 3])
@pytest.mark.parametrize("header", [True, False])
def test_a_column_of_text_is_dropped_wherever_it_stands(place, header):
    (x := FRAME.copy()).insert(place, "status", ["kept", "two words", "a, b"] * 8)
    draws = read_pair(x, -FRAME, index=False, header=header)
    assert np.array_equal(draws.rows, FRAME)
    assert draws.dropped_columns == ("status" if header else f"column {place + 1}",)


def test_a_line_break_within_a_name():
    named = FRAME.set_axis(["mass\n(kg)", "b", 'the "c"\n\nvalue'], axis=1)
    assert read_pair(named, -named, index=False).names == tuple(named.columns)


def test_ordinary_stan_output_with_scores(tmp_path, capsys):
    comments = "".join(line for line in DIAGNOSTIC.splitlines(True) if line.startswith("#"))
    frame = pd.read_csv(diagnostic := DATA / "stan" / "normal_diagnostic.csv", comment="#")
    frame = frame[[name for name in frame if not name.startswith(("p_", "g_"))]].assign(generated=0.5)
    (path := tmp_path / "output.csv").write_text(comments + frame.to_csv(index=False))
    frame = frame.iloc[-len(se.read_stan(diagnostic).rows) :]  # past the warm-up
    parameters = frame[[name for name in frame if not name.endswith("__")]]
    (-parameters.iloc[:, :-1]).to_csv("s.csv", index=False)
    np.save("s.npy", -parameters)
    draws = se.read_draws(path, "s.npy")
    assert (draws.names, draws.from_stan, draws.divergences) == (tuple(parameters), True, (frame["divergent__"].sum(),))
    assert np.allclose(draws.rows, parameters)
    assert np.allclose(se.read_draws(path, "s.csv").rows, parameters.iloc[:, :-1])
    assert cli.main(["ksd", str(path), "--scores", "s.npy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ksd"] == pytest.approx(se.ksd(path, torch.neg).item())


def test_chains_in_one_file(capsys):
    x = np.random.default_rng(2).normal(size=(200, 4, 2))  # draw by draw
    table = pd.DataFrame(x.reshape(-1, 2), columns=["u", "v"]).assign(chain=np.arange(800) % 4 + 1)
    draws = read_pair(table, -table[["u", "v"]], index=False)
    assert np.array_equal(draws.x, x.swapaxes(0, 1))
    assert torch.equal(draws.score, -draws.x)
    assert (
        cli.main(["thin", "x.csv", "--scores", "s.csv", "-m", "5", "--burn-in", "50", "--out", "o.npy", "--json"]) == 0
    )
    output = json.loads(capsys.readouterr().out)
    assert (output["chains"], output["n"]) == (4, 600)
    assert np.array_equal(table.values[output["indices"], :2], np.load("o.npy"))
