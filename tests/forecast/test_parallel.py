import joblib
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ravine.forecast import Forecaster

PANEL = np.random.default_rng(0).normal(size=(80, 12)).cumsum(0)


def forecast(**options):
    return Forecaster(**options).fit(PANEL).forecast(6)


@pytest.fixture(scope="module")
def serial():
    return forecast(n_jobs=1)


def test_processes_give_the_same_forecast_with_a_bar_on_stderr(serial, capsys):
    pd.testing.assert_frame_equal(forecast(n_jobs=2, progress=True), serial, check_exact=True)
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


def test_threads_give_the_same_forecast_and_leave_blas_as_it_was(serial):
    with threadpool_limits(2, "blas"), joblib.parallel_config("threading", n_jobs=3):
        before = threadpool_info()
        pd.testing.assert_frame_equal(forecast(), serial, check_exact=True)
        assert threadpool_info() == before


def test_a_panel_runs_unchanged_on_a_dask_cluster(serial):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, distributed.Client(cluster):
        with joblib.parallel_config("dask"):
            result = forecast()
        ran = [name for name in cluster.scheduler.task_prefixes if "run_chunk" in name]
    pd.testing.assert_frame_equal(result, serial, check_exact=True)
    assert ran
