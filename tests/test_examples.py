"""Each example runs at a small size and saves its picture."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("[a-z]*.py"))
LONG = "covid_contact_rate nowcast flu volatility lynx_hare nile theophylline lorenz neural_drift".split()
FILES = {
    "covid_contact_rate": "covid_germany.csv",
    "nowcast": "covid_germany.csv",
    "lynx_hare": "lynx_hare.csv",
    "flu": "boarding_school_flu.csv",
}


def row(output, label):
    return [float(number) for number in re.search(rf"^{label}\s+(.*)", output, re.M)[1].split()]


def check_covid(output):
    # Both methods find the higher of two modes. The other has 0.035.
    assert [float(x) for x in re.findall(r"^noise\[0\]\s+(\S+)", output, re.M)] == pytest.approx([0.122] * 2, abs=0.02)
    rate = {
        month: row(output, f"{month}-01")
        for month in ("2020-05", "2020-10", "2020-11", "2021-02", "2021-03", "2021-06")
    }
    for method in range(2):
        may, october, november, february, march, june = (values[method] for values in rate.values())
        assert max(may, february, june) < 0.062 < min(october, november, march)


def check_theophylline(output):
    for name, published in {
        "log_ke": -2.455,
        "log_ka": 0.466,
        "sd_ka": 0.644,
        "log_cl": -3.227,
        "sd_cl": 0.167,
        "noise": 0.709,
    }.items():
        mean, sd = row(output, name)[:2]
        assert abs(mean - published) < sd


def check_phenobarbital(output):
    for k, (published, error) in enumerate([(0.00469555, 0.000210), (0.984258, 0.0269), (0.158920, 0.0838)]):
        assert abs(row(output, rf"theta\[{k}\]")[0] - published) < error


def check_nowcast(output):
    low, _, high = map(float, re.search(r"Rt today (\S+) (\S+) (\S+)", output).groups())
    assert 1 < low < high < 2.5  # cases had doubled in ten days
    assert float(re.search(r"Cases averted (\S+)", output)[1]) > 0
    assert row(output, r"weekday\[6\]")[0] < -0.3


def check_co2(output):
    ours, theirs = map(float, re.search(r"Log-likelihood (\S+); statsmodels (\S+)", output).groups())
    assert ours == pytest.approx(theirs, abs=0.01)


def check_swing_up(output):
    assert "seconds: 3 of 3" in output


def check_flu(output):
    # Stan's case study has 0.54 ± 0.04 for the mean equation.
    assert [float(x) for x in re.findall(r"^gamma\s+(\S+)", output, re.M)] == pytest.approx([0.54] * 2, abs=0.1)


CHECKS = {
    "flu": check_flu,
    "swing_up": check_swing_up,
    "covid_contact_rate": check_covid,
    "theophylline": check_theophylline,
    "co2": check_co2,
    "phenobarbital": check_phenobarbital,
    "nowcast": check_nowcast,
}


@pytest.mark.parametrize(
    "script", [pytest.param(path, id=path.stem, marks=[pytest.mark.long] * (path.stem in LONG)) for path in EXAMPLES]
)
def test_example(script, tmp_path, data_file):
    arguments = [data_file(FILES[script.stem])] if script.stem in FILES else []
    done = subprocess.run(
        [sys.executable, script, *arguments, "--quick"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 10_000
    if script.stem in CHECKS:
        CHECKS[script.stem](done.stdout)
