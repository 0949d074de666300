# The egress proxy for the Docker backend. The launcher supplies its own code as the build's context.
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN python3 -m pip install --no-cache-dir --root-user-action=ignore "mitmproxy>=12.3,<12.4" "idna>=3.7"

COPY sandbox /app/sandbox
COPY sandbox_first_proxy /app/sandbox_first_proxy
WORKDIR /app
RUN python3 -m compileall -q .
