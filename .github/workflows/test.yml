name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions: {}

jobs:
  test:
    runs-on: ubuntu-24.04
    # .ci/run is written for Debian.
    container: docker.io/library/debian:bookworm-20250520-slim@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd
    timeout-minutes: 60
    permissions:
      contents: read
    env:
      # Every environment then finds the torch that is installed below. The CUDA build that pip
      # would fetch for each of them does not fit on a runner's disk.
      VIRTUALENV_SYSTEM_SITE_PACKAGES: "1"
    steps:
      - name: Install what the checkout and .ci/run start from
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git pipx python3-dev python3-venv
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: pipx run uv pip install --system --break-system-packages --torch-backend cpu --group torch
      - run: bash .ci/run

  # The release tests its wheels on these platforms, so a new pin of torch must serve them all.
  torch-for-every-platform:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    env:
      MACOSX_DEPLOYMENT_TARGET: "15.0"
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Resolve what the release's `platform` job installs
        run: |
          for platform in x86_64-pc-windows-msvc aarch64-pc-windows-msvc aarch64-manylinux_2_39 aarch64-apple-darwin; do
            pipx run uv pip compile --python-version 3.12 --python-platform "$platform" \
              --only-binary :all: --torch-backend cpu --group torch --group quick
          done
