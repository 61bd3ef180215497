"""Real processes on loopback, against one process."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import laplacebnn as lb
from tests.core import ranks
from tests.problems import AS_GIVEN, close, small_model

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def launch(size, folder):
    """Return, for each job, each rank's result, or None if the rank left none."""
    commands = ([sys.executable, "-m", "tests.core.ranks", str(rank), str(size), folder] for rank in range(size))
    processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | LOOPBACK) for command in commands]
    try:
        for process in processes:
            process.wait(300)
    finally:
        for process in processes:
            process.kill()
    found = {}
    for job in ("everything", "death"):
        paths = [folder / f"{job}-{rank}.pt" for rank in range(size)]
        found[job] = [torch.load(path) if path.exists() else None for path in paths]
    return found


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return cache(lambda size: launch(size, tmp_path_factory.mktemp("ranks")))


@pytest.fixture
def results(launched):
    return lambda size: launched(size)["everything"]


def on_each_size(cases):
    pairs = [(size, case) for size in (2, 3) for case in cases if ranks.runs_on(size, case)]
    return pytest.mark.parametrize(("size", "case"), pairs)


@cache
def in_one_process(case):
    return ranks.answers(ranks.EQUAL[case]())


@pytest.mark.filterwarnings(  # the fits are cut short
    *(f"ignore:{what} did not converge" for what in ("VI", "SVGD", "HMC", "The search for w_MAP", "alpha and beta"))
)
@on_each_size(ranks.EQUAL)
def test_shards_give_the_one_process_posterior(results, size, case):
    for name, expected in in_one_process(case).items():
        close(results(size)[0][case][name], expected, 1e-6)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_rank_gets_the_fits_of_all_the_curves(results, size):
    for result in results(size):
        close(result["curves"], ranks.curves())


@on_each_size(ranks.EQUAL | ranks.MINIBATCH)
def test_the_ranks_are_identical(results, size, case):
    for other in results(size)[1:]:
        torch.testing.assert_close(other[case], results(size)[0][case], rtol=0, atol=0)


@on_each_size(["VI, minibatches"])
def test_minibatches_weigh_each_shard_by_its_rows(results, size, case):
    exact, found = lb.fit(small_model(hidden=()), ranks.ROWS, lb.Laplace(tune=None)), results(size)[0][case]
    assert ((found["weights"] - exact.model.weights).abs() < 0.5 * exact.covariance().diagonal().sqrt()).all()
    assert abs(found["elbo"] - exact.log_evidence) < 1


def test_draws_from_shards_give_the_dense_variance(results):
    found = results(2)[0]["matrix free"]
    model = small_model().replace(alpha=found["alpha"], beta=found["beta"])
    exact = lb.fit(model, ranks.ROWS, AS_GIVEN)
    assert abs(found["gamma"].sum() - exact.gamma.sum()) < 1
    close(found["variance"], exact.predictive(ranks.X_NEW).variance, 0.15)


def test_an_update_keeps_the_earlier_rows_fitted(results):
    x, y = ranks.side(-1)
    network = lb.Model(lb.mlp(2, 10, 1)).replace(weights=results(2)[0]["update, far"]["weights"]).to_module()
    assert (network(x) - y).square().mean().sqrt() < 0.1


@on_each_size(ranks.FAULTS)
def test_a_fault_raises_the_same_error_on_every_rank(results, size, case):
    assert len({found[case] for found in results(size)}) == 1 and re.search(case, results(size)[0][case])


@pytest.mark.slow
def test_only_rank_0_shows_progress(results):
    assert "Fitting" in results(3)[0]["bar"] and not any(found["bar"] for found in results(3)[1:])


@pytest.mark.slow
def test_if_a_process_dies_the_others_fail(launched):
    *living, dead = launched(3)["death"]
    assert dead is None and living[0] is not None
    assert any("Another rank died" in message for message in living) and None not in living


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "examples/sharded.py"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    (mean,) = re.findall(r"predicted as (\S+)", run.stdout)
    assert abs(float(mean) - 0.909) < 0.05


def test_a_shard_with_no_process_group_says_how_to_launch():
    with pytest.raises(RuntimeError, match=r"torchrun.*init_process_group"):
        lb.Shard(ranks.ROWS)


def test_empty_batches_are_skipped():
    x, y = ranks.ROWS
    batches = [(x[:0], y[:0]), (x[:9], y[:9]), (x[:0], y[:0]), (x[9:], y[9:])]
    close(lb.fit(small_model(), batches, AS_GIVEN).log_evidence, lb.fit(small_model(), (x, y), AS_GIVEN).log_evidence)
