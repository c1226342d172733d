"""Reading a run's log whole, by its end, and as it grows."""

import json

import numpy as np

from foldwise.store.curves import read_curves
from foldwise.store.log_reader import LogFollower, read_log, read_tail


def text_of(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def test_a_follower_gives_each_line_once_it_is_whole_and_goes_on_after_the_log_is_cut_back(tmp_path):
    log = tmp_path / "log"
    follower = LogFollower(log)
    assert list(follower.new_lines()) == []
    log.write_text('{"step": 1}\n{"step": 2}')
    assert list(follower.new_lines()) == [{"step": 1}]
    log.write_text('{"step": 1}\n{"step": 2}\n')
    assert list(follower.new_lines()) == [{"step": 2}]
    log.write_text('{"step": 1}\n')
    assert list(follower.new_lines()) == []
    log.write_text('{"step": 1}\n{"step": 3}\n')
    assert list(follower.new_lines()) == [{"step": 3}]


def test_the_tail_is_the_end_of_the_whole(tmp_path):
    log = tmp_path / "log"
    assert read_tail(log) == []
    lines = [{"step": step, "file": {"step": -1}} for step in range(20_000)]
    log.write_text(text_of(lines) + '{"step": 2')
    assert list(read_log(log)) == lines
    tail = read_tail(log)
    assert 10 < len(tail) < 1000 and tail == lines[-len(tail) :]


def test_floats_are_exact_and_odd_text_costs_no_line(tmp_path):
    random = np.random.default_rng(0)
    values = (random.normal(size=20_000) * 10.0 ** random.integers(-300, 300, 20_000)).tolist()
    lines = [{"step": step, "loss": value} for step, value in enumerate(values)]
    lines[5]["name"] = b"caf\xe9".decode(errors="surrogateescape")
    (tmp_path / "log").write_text(text_of(lines))
    assert read_curves(tmp_path / "log")["loss"].values.tolist() == values
