"""Blank, inner-filter, Raman and dilution corrections, and scatter removal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyad
from polyad import InputError, eem
from tests.support.eem import (
    AMOUNTS,
    EMISSION,
    EXCITATION,
    SCAN,
    SPECTRA,
    WATER_SCATTER,
    format_matrix,
    format_rows,
    label_scans,
)


@pytest.fixture
def study_directory(tmp_path):
    """Raw scans of two days with different gains, attenuated by the inner-filter effect."""
    grid = np.arange(240.0, 721, 2)
    (tmp_path / "abs").mkdir()
    (tmp_path / "em.csv").write_text(format_rows([(200, 1), (700, 3)]))
    response = 1 + (EMISSION[:, None] - 200) / 250
    for n, amounts in enumerate(AMOUNTS):
        day = tmp_path / f"day{n // 2}"
        day.mkdir(exist_ok=True)
        A = 0.1 * (n + 1) * np.maximum(600 - grid, 0) / 350
        gain = 100.0 * (1 + n // 2)
        attenuation = 10 ** -(
            np.add.outer(np.interp(EMISSION, grid, A), np.interp(EXCITATION, grid, A)) / 2
        )
        signal = np.tensordot(amounts, SPECTRA, 1) * attenuation * 10 * np.sqrt(2 * np.pi)
        (day / f"s{n}.csv").write_text(format_matrix(gain * (signal + WATER_SCATTER) / response))
        (day / "Blank.csv").write_text(format_matrix(gain * WATER_SCATTER / response))
        (tmp_path / f"abs/S{n}.txt").write_text(format_rows(np.c_[grid, 5 * A + 0.02][::-1]))
    return tmp_path


def correct_study(study_directory, **options):
    """Read and correct the scans of `study_directory`; `options` overrides the defaults."""
    defaults = {
        "absorbance": study_directory / "abs",
        "path_length": 5,
        "emission_correction": study_directory / "em.csv",
    }
    return eem.correct(eem.read(study_directory), **defaults | options)


def test_correct_recovers_true_intensities_from_raw_files(study_directory):
    X = correct_study(study_directory, dilution={"s1": 3})
    truth = AMOUNTS * np.c_[[1, 3, 1, 1]]
    assert_allclose(X, np.tensordot(truth, SPECTRA, 1), rtol=1e-4, atol=1e-9)
    Z, steps = polyad.preprocess(eem.remove_scatter(X), scale_within="sample")
    fit = polyad.cp(Z.drop_sel(sample="s0"), 2)
    fit_path = study_directory / "fit.npz"
    polyad.save(fit, fit_path)
    polyad.save(fit, fit_path)
    for result in (fit, polyad.load_fit(fit_path), steps.unscale(fit)):
        table = eem.fmax(result)
        assert_allclose(np.sort(table), np.sort(truth[1:]), rtol=1e-3)
        assert list(table.index) == ["s1", "s2", "s3"]
        assert {"blank", "inner filter", "Raman units", "dilution", "scatter"} < {
            *result.layout.reading
        }
    with pytest.raises(InputError, match="corrected already"):
        eem.correct(X, blanks=False, dilution=2)
    with pytest.raises(InputError, match="centred"):
        eem.fmax(polyad.cp(polyad.preprocess(X, center_across="sample")[0], 1))


def test_correct_names_samples_with_missing_inputs(study_directory):
    with pytest.warns(polyad.MisfitWarning, match=r"above 0\.7 in s3,"):
        X = correct_study(study_directory, max_absorbance=0.7)
    assert X.isnull().any(["emission", "excitation"]).values.tolist() == [False] * 3 + [True]
    for options, message in [
        ({"path_length": None}, "path_length="),
        ({"dilution": {"s9": 2}}, "no dilution for 's0'"),
        ({"blanks": None}, "must be a pattern"),
        ({"blanks": "*"}, "Every scan"),
        ({"blanks": {"s0": "day0/Blank"}}, "no blank for 's1'"),
        ({"baseline": (800, 820)}, "baseline=None"),
        (
            {"excitation_correction": eem.read_correction(study_directory / "em.csv")[1:]},
            "covers 700 nm",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            correct_study(study_directory, **options)
    (study_directory / "abs/S1.txt").unlink()
    with pytest.raises(InputError, match="no absorbance for 's1',"):
        correct_study(study_directory)
    (study_directory / "day1/Blank.csv").rename(study_directory / "day0/blank 2.csv")
    with pytest.raises(InputError, match="no blank for 's2' and 's3'"):
        correct_study(study_directory)
    with pytest.raises(InputError, match="any of 'Blank' and 'blank 2'"):
        eem.correct(eem.read(study_directory / "day0"))


def test_scatter_is_detected_and_removed():
    raw = label_scans([SCAN + WATER_SCATTER])
    X = eem.remove_scatter(raw.transpose(), rayleigh=(10, 0), raman=8)
    assert list(EMISSION[X.sel(excitation=350).isnull()[0]]) == [
        *range(340, 361, 4),
        *range(392, 405, 4),
    ]
    assert X.sel(excitation=250, emission=[500, 548]).isnull().values.tolist() == [[False, True]]
    assert eem.has_scatter(raw)
    assert eem.has_scatter(raw.rename(emission="b", excitation="a").transpose())
    noise = label_scans(np.random.default_rng(0).normal(size=(3, *SCAN.shape)))
    assert not any(map(eem.has_scatter, [X, label_scans([SCAN]), noise, raw.values]))


def test_remove_scatter_accepts_different_widths_on_each_side():
    X = eem.remove_scatter(label_scans([SCAN]), rayleigh=((12, 4), 0), raman=((0, 8), 0))
    assert list(EMISSION[X.sel(excitation=350).isnull()[0]]) == [340, 344, 348, 352, 400, 404]
    with pytest.raises(InputError, match="one or two half-widths"):
        eem.remove_scatter(X, raman=((1, 2, 3), 4))


def test_correct_matches_reference_values_for_real_study(data_directory):
    directory = data_directory.parent / "files/eem_study"
    correction_paths = {
        f"{mode_name}_correction": directory / f"correction/{mode_name}.csv"
        for mode_name in ("emission", "excitation")
    }
    X = eem.correct(
        eem.read(directory), absorbance=directory / "absorbance", path_length=5, **correction_paths
    )
    X = eem.remove_scatter(X, rayleigh=(18, 19))
    intensities = [X.loc["d423sf", 450, 300], X.loc["d441sf", 402, 270], X.loc["d667sf", 498, 350]]
    assert_allclose(intensities, [0.14818, 0.10294, 0.088825], rtol=5e-5)
