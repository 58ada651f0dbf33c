name: weekly

# What is too slow for every change, and what others' releases can break. A `pinned` job that fails
# points at this project, and a `newest` job that fails alone points at a new release.
on:
  schedule:
    - cron: "23 3 * * 1"
  workflow_dispatch:
  workflow_call:
    inputs:
      pinned_only:
        description: Leave out the newest releases, which must not hold up ours.
        type: boolean
        default: false

permissions: {}

env:
  PIP_NO_CACHE_DIR: "1" # a runner's disk has room for a CUDA build of torch, but not for two copies

jobs:
  plan:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      wheels: ${{ steps.plan.outputs.wheels }}
      releases: ${{ inputs.pinned_only && '["pinned"]' || '["pinned", "newest"]' }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: plan
        run: python3 -m pipeline jobs >> "$GITHUB_OUTPUT"

  session:
    name: ${{ matrix.session }}, ${{ matrix.releases }}
    needs: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session: [nemo, toolkits, k2, transformers, stacks]
        releases: ${{ fromJSON(needs.plan.outputs.releases) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          # The first is for k2. The last runs nox, and is the one that the pins were made for.
          python-version: |
            3.9
            3.11
      - run: python -m pip install nox
      # A session whose Python is missing would otherwise be skipped, and pass.
      - run: python -m nox --error-on-missing-interpreters -s "$SESSION" -- ${NEWEST:+"$NEWEST"}
        env:
          SESSION: ${{ matrix.session }}
          NEWEST: ${{ matrix.releases == 'newest' && '--newest' || '' }}

  image:
    name: image of ${{ matrix.name }}, ${{ matrix.releases }}
    needs: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.plan.outputs.wheels) }}
        releases: ${{ fromJSON(needs.plan.outputs.releases) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      # The compilers are always the locked ones. What moves is the Debian under them.
      - run: pipx run nox -s images -- --engine podman "$NAME" ${BASE_IMAGE:+"--base-image=$BASE_IMAGE"}
        env:
          NAME: ${{ matrix.name }}
          BASE_IMAGE: ${{ matrix.releases == 'newest' && 'docker.io/library/debian:stable-slim' || '' }}

  debian:
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    # The tests under Wine and qemu are written for Debian's.
    container: docker.io/library/debian:bookworm-20250520-slim@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd
    timeout-minutes: 180
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
          # Without its preloader, Wine now and then finds an address that it needs taken.
          - { session: platforms, packages: qemu-user wine wine64 wine64-preloader }
          - { session: poetry, packages: "" }
    steps:
      - name: Install what the checkout and the session need
        shell: bash
        run: |
          read -ra packages <<< "$PACKAGES"
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates g++ git pipx python3-dev python3-venv "${packages[@]}"
        env:
          PACKAGES: ${{ matrix.packages }}
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: pipx run nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
