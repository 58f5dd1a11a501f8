# Paceline's images. Build them with `make images`; docs/containers.md describes the targets and arguments.

# Debian 12 or Ubuntu 24.04 or newer, with Python 3.11 or newer and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS builder
RUN python3 -m venv /opt/paceline \
    && /opt/paceline/bin/pip install --quiet --no-cache-dir --target /opt/uv "uv>=0.9,<1"
ENV PATH=/opt/uv/bin:$PATH VIRTUAL_ENV=/opt/paceline \
    UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/src/constraints.txt
WORKDIR /src
COPY constraints.txt ./

# Paceline itself is a layer of its own, so a change to it installs no package again.
FROM builder AS wheel
COPY pyproject.toml README.md ./
COPY shared shared
COPY services services
RUN uv build --wheel --build-constraints constraints.txt --out-dir /wheel \
    && uv pip install --no-deps --prefix /installed /wheel/*.whl

FROM builder AS light-packages
COPY deploy/requirements-light.txt ./
ARG PACKAGES=""
RUN uv pip install --no-deps --requirements requirements-light.txt \
    && if [ -n "$PACKAGES" ]; then uv pip install $PACKAGES; fi

FROM light-packages AS torch-packages
COPY pyproject.toml ./
# Which build of torch: cpu, or a version of CUDA such as cu130. A folder or page of wheels overrides it.
ARG TORCH=cpu
ARG TORCH_WHEELS=""
ARG TORCH_PACKAGES=""
RUN if [ -n "$TORCH_WHEELS" ]; then uv pip install --no-deps --no-index --find-links "$TORCH_WHEELS" torch; \
    else export UV_TORCH_BACKEND="$TORCH"; fi \
    && uv pip install --requirements pyproject.toml $TORCH_PACKAGES

# The coordinator's container holds the job's Redis where there is no other.
FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends redis-server tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && groupadd --non-unique --gid 1000 paceline \
    && useradd --non-unique --uid 1000 --gid 1000 --create-home paceline \
    && install --directory --owner 1000 --group 1000 /job /runs /state
ENV PATH=/opt/paceline/bin:$PATH HOME=/home/paceline PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /home/paceline
# PID 1 passes SIGTERM on, also while Python is still starting, and reaps orphans.
ENTRYPOINT ["tini", "--"]
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["python", "-I", "-S", "-c", \
    "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8080); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]

FROM runtime AS light
COPY --from=light-packages /opt/paceline /opt/paceline
COPY --from=wheel /installed /opt/paceline

FROM runtime AS heavy
COPY --from=torch-packages /opt/paceline /opt/paceline
COPY --from=wheel /installed /opt/paceline

FROM light AS loader
CMD ["paceline-loader", "serve", "/job/job.toml", "--http=0.0.0.0:8080"]

FROM light AS tokenizer
CMD ["paceline-tokenizer", "serve", "/job/job.toml", "--http=0.0.0.0:8080"]

FROM light AS coordinator
CMD ["paceline-coordinator", "serve", "/job/job.toml", "--http=0.0.0.0:8080"]

FROM heavy AS params
CMD ["paceline-params", "serve", "--http=0.0.0.0:8080", "--listen=0.0.0.0:7100"]

FROM heavy AS trainer
CMD ["paceline-trainer", "serve", "/job/job.toml", "--http=0.0.0.0:8080", "--listen=0.0.0.0:7100"]

FROM heavy AS server
CMD ["paceline-server", "serve", "/runs/job", "--http=0.0.0.0:8080"]

# It runs any command, and most have no port to ask.
FROM heavy AS full
HEALTHCHECK NONE
CMD ["paceline", "demo", "--out=/runs/demo"]
