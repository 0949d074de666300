# A node of a Ray cluster for `sandbox batch --ray`. Build it from the top of a checkout:
#     docker build -f images/worker/Dockerfile -t sandbox-worker .
# Tasks see this image's programs, so add your toolchains in an image that starts from it.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates curl git libseccomp2 procps ripgrep tini \
    && rm -rf /var/lib/apt/lists/*

# The dependencies have a layer of their own, which a change to our code leaves alone.
COPY pyproject.toml constraints.txt /src/
RUN python3 -m venv /opt/sandbox \
    && cd /src \
    && python3 -c 'import tomllib; file = tomllib.load(open("pyproject.toml", "rb")); project = file["project"]; \
print(*file["build-system"]["requires"], *project["dependencies"], *project["optional-dependencies"]["ray"], sep="\n")' \
        > requirements.txt \
    && /opt/sandbox/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt

# Even with usage statistics off, Ray's head reports that they are, and probes the clouds' metadata services.
# The empty URL stops the first, and a cluster config stops the second.
ENV LANG=C.UTF-8 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
RUN /usr/sbin/useradd --create-home --uid 1000 worker \
    && echo '{}' > /home/worker/ray_bootstrap_config.yaml \
    && ln -s /opt/sandbox/bin/sandbox /opt/sandbox/bin/ray /usr/bin/
# Python's own images come without byte code, and that user cannot write it, so each start would compile.
RUN python3 -m compileall -q -x '/(site-packages|test)/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
WORKDIR /home/worker
# Ray does not reap orphans, and a sandbox leaves some.
ENTRYPOINT ["tini", "--"]
CMD ["ray", "start", "--help"]

COPY . /src
RUN /opt/sandbox/bin/pip install --no-cache-dir --no-index --no-build-isolation '/src[ray]'
USER 1000
