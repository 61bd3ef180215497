"""The benchmarks' one way to time, on a clock that moves only when a side moves it."""

import pytest

from benchmarks.measuring import mean_seconds, time_in_turn


class Clock:
    def __init__(self):
        self.now = 0
        self.calls = []

    def __call__(self):
        return self.now

    def side(self, name, *costs):
        """Return a side whose successive calls take these times."""
        costs = iter(costs)

        def run(case):
            self.calls.append((name, case))
            self.now += next(costs)
            return name, case

        return run


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)  # it is slow with torch loaded
    return Clock()


def test_every_side_is_warmed_and_then_they_take_turns_equally_often(clock):
    sides = {name: clock.side(name, *[1] * 5) for name in "ab"}
    time_in_turn(sides, [10, 20], repeats=2, clock=clock)
    one_repeat = [("a", 10), ("b", 10), ("a", 20), ("b", 20)]
    assert clock.calls == [("a", 10), ("b", 10), *one_repeat, *one_repeat]


def test_each_side_gets_its_best_time_and_the_warm_up_never_counts(clock):
    sides = {"a": clock.side("a", 100, 5, 3, 4), "b": clock.side("b", 1, 7, 9, 8)}
    [a], [b] = time_in_turn(sides, ["case"], repeats=3, clock=clock).values()
    assert (a.seconds, b.seconds) == (3, 7)
    assert (a.result, b.result) == (("a", "case"), ("b", "case"))


def test_each_case_has_its_own_timing(clock):
    timings = time_in_turn({"a": clock.side("a", 0, 2, 9, 3, 8)}, [10, 20], repeats=2, clock=clock)["a"]
    assert [(timing.result, timing.seconds) for timing in timings] == [(("a", 10), 2), (("a", 20), 8)]
    assert mean_seconds(timings) == 5


@pytest.mark.parametrize("small", ["small", 0])
def test_a_small_warm_up_goes_to_every_side(clock, small):
    sides = {name: clock.side(name, 1, 1) for name in "ab"}
    time_in_turn(sides, ["large"], repeats=1, warm_up=small, clock=clock)
    assert clock.calls == [("a", small), ("b", small), ("a", "large"), ("b", "large")]


def test_a_generator_is_warmed_to_its_end_and_timed_in_stages(clock):
    fit = clock.side("fit", 100, 2, 3)
    predict = clock.side("predict", 100, 6, 5)

    def staged(case):
        yield fit(case)
        yield predict(case)

    [timing] = time_in_turn({"staged": staged}, ["case"], repeats=2, clock=clock)["staged"]
    assert timing.stages == (2, 5)
    assert timing.seconds == 7
    assert timing.result == ("predict", "case")


def test_garbage_is_collected_before_each_run_and_off_the_clock(clock, monkeypatch):
    collect = clock.side("collect", 50, 50)
    monkeypatch.setattr("gc.collect", lambda: collect(None))
    [timing] = time_in_turn({"a": clock.side("a", 1, 2)}, [0], repeats=1, clock=clock)["a"]
    assert [name for name, _ in clock.calls] == ["collect", "a", "collect", "a"]
    assert timing.seconds == 2


def test_no_repeats_is_refused(clock):
    with pytest.raises(ValueError, match="repeats must be at least 1"):
        time_in_turn({"a": clock.side("a")}, [0], repeats=0, clock=clock)
