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
      variants: ${{ steps.plan.outputs.variants }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Check the tag and read variants.toml
        id: plan
        run: python3 -m pipeline jobs "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"

  variant:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.variants) }}
    # A recipe-only variant that fails uploads nothing, and the release goes on without it.
    continue-on-error: ${{ matrix.recipe_only }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Build in the variant's image, and audit
        run: pipx run nox -s build -- --container --engine podman "$VARIANT"
        timeout-minutes: 45
        env:
          VARIANT: ${{ matrix.name }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: variant-${{ matrix.name }}
          path: dist/${{ matrix.wheel }}
          if-no-files-found: error

  assemble:
    needs: [test, variant]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: variant-*
          merge-multiple: true
          path: dist
      - name: Build the base wheels, and a selector that offers the variants now in dist/
        run: pipx run nox -s build -- base base-aarch64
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
