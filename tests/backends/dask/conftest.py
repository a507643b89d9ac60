"""One cluster of real processes serves nearly all of these tests, since it is slow to start."""

from dataclasses import replace

import dask
import pytest
from distributed import Client
from samples import estimator_for, numbers

from gbtrees import ClusterSpec
from gbtrees.backends.dask.local import local_cluster


def tls_settings(security):
    """Those by which a user would reach a cluster of their own."""
    names = ("ca-file", "client.key", "client.cert")
    values = security.tls_ca_file, security.tls_client_key, security.tls_client_cert
    return {f"distributed.comm.tls.{n}": value for n, value in zip(names, values, strict=True)}


@pytest.fixture(scope="package")
def address():
    spec = ClusterSpec("CUSTOM", workers=3, parameter_servers=2, worker_type="n1-standard-2")
    with local_cluster(spec) as (address, security), dask.config.set(tls_settings(security)):
        # A fit waits until every process has joined.
        estimator_for(n_estimators=1, cluster=replace(spec, address=address)).fit(*numbers())
        yield address


@pytest.fixture(scope="package")
def client(address):
    with Client(address, set_as_default=False) as client:
        yield client


@pytest.fixture
def on(address):
    """The spec of so many of the shared cluster's processes."""
    return lambda workers, servers=0: ClusterSpec(
        "CUSTOM", workers=workers, parameter_servers=servers, address=address
    )
