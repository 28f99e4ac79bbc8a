"""The benchmark's runner keeps what it has measured. No time is judged here."""

import json
import sys

import few_calls
import pytest
import run

pytestmark = pytest.mark.route("default")
ROWS = [{"workload": "a loop", "growth_mib": {"host": 0.0}, "cached_views": 1, "met": True}]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the parts `speed` and `memory`, in that order, with stand-ins for their measurements."""

    def bench(speed, memory, path=tmp_path / "benchmark.json"):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        monkeypatch.setattr(run.speed, "run", speed)
        monkeypatch.setattr(run.speed, "table", lambda machine, rows: ["a table"])
        monkeypatch.setattr(run.memory, "run", memory)
        monkeypatch.setattr(sys, "argv", ["run.py", "--on", "cpu", "--parts", "speed", "memory", "--json", str(path)])
        return run.main()

    bench.saved = lambda: json.loads((tmp_path / "benchmark.json").read_text())["cpu"]
    return bench


def raising(error):
    def part(*_):
        raise error

    return part


@pytest.mark.parametrize(("met", "status"), [(True, 0), (False, 1)])
def test_the_status_follows_the_targets(bench, met, status):
    assert bench(lambda *_: [{"met": met}], lambda *_: ROWS) == status
    assert bench.saved()["failed"] == {}


def test_a_part_that_fails_is_reported_and_the_next_one_runs(bench, capsys):
    assert bench(raising(AssertionError("axpy is wrong")), lambda *_: ROWS) == 1
    assert bench.saved()["memory"] == ROWS and "axpy is wrong" in bench.saved()["failed"]["speed"]
    assert "speed FAILED" in capsys.readouterr().out


def test_a_run_that_is_cut_short_keeps_its_finished_parts(bench):
    with pytest.raises(KeyboardInterrupt):
        bench(lambda *_: ROWS, raising(KeyboardInterrupt()))
    assert bench.saved()["speed"] == ROWS and bench.saved()["memory"] == []


@pytest.mark.parametrize("name", ["missing/benchmark.json", "."])
def test_a_path_that_cannot_take_the_json_is_refused_before_measuring(bench, tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        bench(lambda *_: pytest.fail("it measured"), None, tmp_path / name)
    assert "--json must name" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["--parts replay", "--on cpu --parts replay", "--on cpu --parts memory replay"])
def test_a_part_that_cannot_run_is_refused_rather_than_passed(monkeypatch, tmp_path, capsys, arguments):
    find = run.machines.find
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(run.machines, "find", lambda name: None if name == "gpu" else find(name))
    monkeypatch.setattr(run.memory, "run", lambda *_: pytest.fail("it measured"))
    monkeypatch.setattr(sys, "argv", ["run.py", *arguments.split(), "--json", str(tmp_path / "benchmark.json")])
    with pytest.raises(SystemExit):
        run.main()
    assert "these parts need a GPU: replay" in capsys.readouterr().err


def test_ten_calls_are_timed_for_every_program():
    lines = list(few_calls.table(few_calls.run("cpu", repeats=1)))
    assert [line.split()[1].rstrip(",") for line in lines[2:]] == few_calls.NAMES
