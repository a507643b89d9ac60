# One image for the job, the scheduler, the workers and the parameter servers: see docs/cluster.md.
FROM python:3.11 AS builder

# This image has the C compiler that links the compiled kernels into the wheel.
COPY pyproject.toml setup.py README.md LICENSE /source/
COPY gbtrees /source/gbtrees
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim

COPY --from=builder /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[dask]"

RUN useradd --create-home --uid 1000 gbtrees
USER 1000
WORKDIR /home/gbtrees

CMD ["gbtrees", "--help"]
