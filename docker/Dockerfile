# One wheel's toolchain, fetched by the same recipe as a local build, in an image that
# cibuildwheel accepts. Build it with `nox -s build -- --container NAME`.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-20250520-slim@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd
FROM ${BASE_IMAGE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

# cibuildwheel builds with the first of these Pythons and runs its own helpers with the second.
COPY pipeline/toolchain/locks/toolchain.txt /recipe/
RUN --mount=type=secret,id=certificates \
    if [ -s /run/secrets/certificates ]; then export PIP_CERT=/run/secrets/certificates; fi \
    && python3 -m venv /opt/python/cp311-cp311 \
    && ln -s cp311-cp311 /opt/python/cp39-cp39 \
    && /opt/python/cp311-cp311/bin/pip install --no-cache-dir --require-hashes \
        --only-binary=:all: --requirement /recipe/toolchain.txt

ARG TOOLCHAIN
ENV WARP_RNNT_CACHE=/opt/warp-rnnt
WORKDIR /recipe
COPY variants.toml ./
COPY pipeline pipeline
COPY warp_rnnt/_version.py warp_rnnt/
RUN --mount=type=secret,id=certificates \
    if [ -s /run/secrets/certificates ]; then \
        export PIP_CERT=/run/secrets/certificates SSL_CERT_FILE=/run/secrets/certificates; \
    fi \
    && /opt/python/cp311-cp311/bin/python -m pipeline fetch "${TOOLCHAIN}" \
    && rm -rf "${WARP_RNNT_CACHE}"/conda-*
