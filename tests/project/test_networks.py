"""The generated networks: that they are valid, that we give stock's answers, and their timing."""

import json
import sys

import numpy as np
import onnx
import pytest

from helpers import ROOT
from ort_recurrent.cli import main

sys.path.append(str(ROOT / "benchmarks"))
import fuzz
import generated_networks
import network_race
import networks
import report
import runtimes
from settings import Settings

POLICY = next(networks.seeds_from(0, 1, ["policies"]))


@pytest.mark.parametrize("seed", range(5 * len(networks.FAMILIES)))
def test_our_answers_are_stocks(seed):
    network = networks.generate(seed)
    onnx.checker.check_model(network.model, full_check=True)
    stock, ours = network_race.open_sessions(network, 1).values()
    for size in [*network.fixed_sizes[:2], *network.new_sizes[:2]]:
        expected = stock.run(None, network.feeds(size))
        assert all(1e-4 < np.abs(each).max() < 100 for each in expected)
        network_race.check_outputs(ours.run(None, network.feeds(size)), expected, size)


@pytest.mark.parametrize("family", networks.FAMILIES)
def test_a_seed_decides_the_network_and_no_size_repeats(family):
    seed, other = networks.seeds_from(100, 2, [family])
    network = networks.generate(seed)
    assert network.family == family
    assert network == networks.generate(seed) and network.model != networks.generate(other).model
    sizes = [*network.fixed_sizes, *network.new_sizes]
    assert len({tuple(size.values()) for size in sizes}) == len(sizes) >= 15


def test_small_probabilities_are_compared_too():
    with pytest.raises(AssertionError, match="other answers at words=3"):
        network_race.check_outputs([np.full(3, 1e-4)], [np.full(3, 2e-4)], {"words": 3})


@pytest.mark.parametrize(("first", "counted", "sessions"), [(1.0, 1.0, 1), (0.5, 0.25, 7)])
def test_a_loss_is_measured_again_in_fresh_sessions(monkeypatch, first, counted, sessions):
    opened = []

    def times(used):
        return {"ORT": first if used is opened[0] else 0.25, "ours": 1.0}

    monkeypatch.setattr(network_race, "open_sessions", lambda *_: opened.append({}) or opened[-1])
    monkeypatch.setattr(network_race, "_at_fixed_size", lambda _, used, *__, **___: times(used))
    monkeypatch.setattr(network_race, "_at_new_sizes", lambda _, used, __: times(used))
    result = network_race.race(networks.generate(POLICY), 1)
    assert [*result.fixed_speedups.values(), result.new_speedup] == [counted] * 4
    assert len(opened) == sessions


def test_the_table_has_each_wanted_family_and_names_wrong_seeds(tmp_path, monkeypatch):
    settings = Settings(tmp_path, tmp_path, None, ("policies",), (1,), False, 0.002)
    text = generated_networks.run(settings)["generated_networks"]
    assert "| policies | 2 |" in text and "| all | 2 |" in text and "pictures" not in text
    monkeypatch.setattr(runtimes, "agree", lambda *_: False)
    seed = next(networks.seeds_from(generated_networks.FIRST_SEED, 1, ["policies"]))
    with pytest.raises(report.WrongAnswers, match=str(seed)) as raised:
        generated_networks.run(settings)
    assert f"| {seed} | other answers at agents=" in raised.value.figures["generated_networks"]


def test_the_command_prints_a_line_for_a_network(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fuzz.py", "--family", "policies", "--effort", "0.01"])
    assert fuzz.main() == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"{POLICY} policies") and line.count("agents=") == 3


def test_bench_reads_a_saved_network(tmp_path, capsys):
    network = networks.generate(POLICY)
    fuzz.save(network, tmp_path)
    capsys.readouterr()
    files = [str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "inputs.npz")]
    assert main(["bench", *files, "--seconds", "0.01", "--json"]) == 0
    shapes = {name: [*array.shape] for name, array in network.feeds(network.usual_size).items()}
    assert json.loads(capsys.readouterr().out)["inputs"] == shapes
