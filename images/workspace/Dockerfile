# The image for a sandbox when --image names none. Start your own from any base: it needs nothing of ours.
ARG BASE=debian:stable-slim
FROM ${BASE}

RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates curl g++ gcc git git-lfs less libc6-dev make nano openssh-client patch procps \
        python-is-python3 python3 python3-pip python3-venv ripgrep unzip xz-utils \
    && rm -rf /var/lib/apt/lists/*

ENV LANG=C.UTF-8
