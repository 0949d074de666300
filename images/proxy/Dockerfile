# The egress proxy for the Docker backend. The launcher supplies its own code as the build's context.
ARG BASE=python:3.13-slim
FROM ${BASE}

# The launcher lists the versions that it has itself.
COPY requirements.txt /app/
RUN python3 -m pip install --no-cache-dir --root-user-action=ignore -r /app/requirements.txt

COPY sandbox /app/sandbox
COPY sandbox_first_proxy /app/sandbox_first_proxy
WORKDIR /app
RUN python3 -m compileall -q . && python3 -m sandbox_first_proxy.bundle
