name: release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  test:
    # actionlint does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/test.yml # zizmor: ignore[self-repository]
    permissions:
      contents: read

  plan:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      wheels: ${{ steps.plan.outputs.wheels }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Check the tag and read variants.toml
        id: plan
        run: python3 -m pipeline jobs "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"

  wheel:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.wheels) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Build in the toolchain's image, and audit
        run: pipx run nox -s build -- --container --engine podman "$NAME"
        timeout-minutes: 45
        env:
          NAME: ${{ matrix.name }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheel-${{ matrix.name }}
          path: dist/${{ matrix.wheel }}
          if-no-files-found: error

  # The cross-built wheels, on the systems that they are for.
  platform:
    name: ${{ matrix.name }} on ${{ matrix.runner }}
    needs: wheel
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: base-windows, runner: windows-2025 }
          - { name: base-aarch64, runner: ubuntu-24.04-arm }
          - { name: base-macos, runner: macos-15 }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheel-${{ matrix.name }}
          path: dist
      - name: Install the wheel, without the source folder that would hide it
        run: |
          rm -r warp_rnnt
          python -m pip install --upgrade pip
          python -m pip install --group torch --group test --group extras
          python -m pip install --no-index --find-links dist warp-rnnt
      - run: python -m warp_rnnt doctor
      - run: python -m pytest --numprocesses=auto --route=cpu -m "not large" tests/losses tests/core

  assemble:
    needs: [test, wheel, platform]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      - name: Build the sdist, and a selector that offers the variants now in dist/
        run: pipx run nox -s build -- base
      - name: Write the index
        run: pipx run nox -s index && tar --create --gzip --file index.tar.gz --directory site .
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: release
          path: |
            dist/
            index.tar.gz
          if-no-files-found: error

  # The jobs that may write check out nothing and run none of the project's code.
  publish:
    needs: assemble
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      attestations: write # to store the provenance
      contents: write # to create the release
      id-token: write # to sign the provenance
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
      - uses: actions/attest-build-provenance@a2bbfa25375fe432b6a289bc6b6cd05ecd0c4c32 # v4.1.0
        with:
          subject-path: |
            dist/*
            index.tar.gz
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/* index.tar.gz
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  pypi:
    needs: publish
    # Off until the project owns every name there: see docs/releasing.md.
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # for trusted publishing
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
      - uses: pypa/gh-action-pypi-publish@ed0c53931b1dc9bd32cbe73a98c7f6766f8a527e # v1.13.0
