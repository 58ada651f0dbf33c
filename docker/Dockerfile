# An image that holds one wheel's toolchain and source, and builds that wheel when it is run.
# cibuildwheel accepts it too. Build it with `nox -s build -- --container NAME`, which prepares the
# context and the secrets (pipeline/package/container.py).
ARG BASE_IMAGE=docker.io/library/debian:bookworm-20250520-slim@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd
FROM ${BASE_IMAGE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

# cibuildwheel builds with the first of these Pythons and runs its own helpers with the second.
# The mirrors' addresses may hold passwords, so they come as a secret, which no layer keeps.
COPY source/pipeline/toolchain/locks/toolchain.txt /recipe/
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=certificates \
    . /run/secrets/mirrors \
    && python3 -m venv /opt/python/cp311-cp311 \
    && ln -s cp311-cp311 /opt/python/cp39-cp39 \
    && /opt/python/cp311-cp311/bin/pip install --no-cache-dir --require-hashes \
        --only-binary=:all: --requirement /recipe/toolchain.txt

# The toolchain is fetched by the same code as in a local build.
ARG TOOLCHAIN
ENV WARP_RNNT_CACHE=/opt/warp-rnnt
WORKDIR /recipe/source
COPY source/variants.toml ./
COPY source/pipeline pipeline
COPY source/warp_rnnt/_version.py warp_rnnt/
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=certificates \
    . /run/secrets/mirrors \
    && PIP_NO_CACHE_DIR=1 /opt/python/cp311-cp311/bin/python -B -m pipeline fetch "${TOOLCHAIN}" \
    && rm -rf "${WARP_RNNT_CACHE}"/conda-*

# Last, so that a change to the kernels or to the package fetches nothing again.
WORKDIR /recipe
COPY . .
CMD ["/opt/python/cp311-cp311/bin/python", "-m", "build", "--wheel", "--no-isolation", "--outdir=/output"]
