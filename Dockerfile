# One image for the job, the scheduler, the workers and the parameter servers: see docs/cluster.md.
FROM python:3.11-slim

COPY pyproject.toml README.md LICENSE /source/
COPY gbtrees /source/gbtrees
RUN pip install --no-cache-dir "/source[dask]" && rm -r /source

RUN useradd --create-home --uid 1000 gbtrees
USER 1000
WORKDIR /home/gbtrees

# The compiled kernels serve machines with the builder's processor. Others compile their own.
ENV NUMBA_CACHE_DIR=/home/gbtrees/.cache/numba
RUN python -c "import gbtrees; gbtrees.warm_up()"

CMD ["gbtrees", "--help"]
