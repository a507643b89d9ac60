"""A script: step past each limit under a cap on memory and CPU time, and print the errors."""

import json
import os
import resource
import time
from pathlib import Path

import numpy as np
from scipy import sparse

from gbtrees import ClusterSpec, GBTreesClassifier, GBTreesRegressor

SPARE_BYTES, SPARE_SECONDS = 1 << 30, 20


def classify(y):
    GBTreesClassifier().fit(np.zeros((len(y), 1), np.float32), y)


def regress(X=((0,), (1,)), y=(0, 1), **options):
    GBTreesRegressor(**options).fit(X, y)


# By the words that the error must have.
CASES = {
    "continuous": lambda: classify(np.arange(10**6) / 7),
    "limit of 10,000. If it is a quantity": lambda: classify(np.arange(10**7)),
    "at least 20,000 classes": lambda: classify((np.arange(10**5) % 20_000).astype(str).tolist()),
    "4,000 classes in 5,000 rows": lambda: classify(np.arange(5000.0) % 4000),
    "need at least 108.0 GB": lambda: classify(np.arange(10**6) % 9000),
    "10001 outputs": lambda: regress(y=np.zeros((2, 10_001))),
    "limit of 2,147,483,647": lambda: regress(sparse.coo_array((2**31, 2))),
    "2,147,483,648 rows": lambda: regress(np.broadcast_to(0.0, (2**31, 2))),
    "limit of 4,194,304": lambda: regress(sparse.csr_array((2, 2**40))),
    "4,194,305 columns": lambda: regress(np.broadcast_to(0.0, (2, 2**22 + 1))),
    "their product is": lambda: regress(np.broadcast_to(0, (2**21, 2**19))),
    "features need at least 10.0 GB": lambda: regress(
        np.broadcast_to(0.0, (10**6, 10**4)), np.zeros(10**6)
    ),
    "from 2 to 255": lambda: regress(max_bins=256),
    "from 2 to 131072": lambda: regress(max_leaf_nodes=131_073),
    "max_depth of at most 10": lambda: regress(grow_policy="oblivious", max_depth=11),
    "from 1 to 1000": lambda: regress(n_bags=1001),
    "to 4096": lambda: ClusterSpec("CUSTOM", workers=10**9),
}


def error_of(case):
    try:
        case()
    except ValueError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    regress()  # so that compiling is not counted
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SPARE_SECONDS,) * 2)
    print(json.dumps({words: error_of(case) for words, case in CASES.items()}))
