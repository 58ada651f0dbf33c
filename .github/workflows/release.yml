name: release

# A tag publishes. A run by hand does everything up to that, and keeps the files as artifacts.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions: {}

env:
  PUBLISH: ${{ github.event_name == 'push' }}
  # The base wheels record this address.
  WARP_RNNT_INDEX: ${{ vars.INDEX_URL || format('https://{0}.github.io/{1}/simple', github.repository_owner, github.event.repository.name) }}

jobs:
  test:
    # actionlint does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/test.yml # zizmor: ignore[self-repository]
    permissions:
      contents: read

  weekly:
    uses: ./.github/workflows/weekly.yml # zizmor: ignore[self-repository]
    permissions:
      contents: read
    with:
      pinned_only: true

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
        run: python3 -m pipeline jobs "$TAG" >> "$GITHUB_OUTPUT"
        env:
          TAG: ${{ github.event_name == 'push' && github.ref_name || '' }}

  wheel:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.plan.outputs.wheels) }}
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Build in the toolchain's image, and audit
        run: pipx run nox -s release -- --step build --container --engine podman "$NAME"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheel-${{ matrix.name }}
          path: build/release/dist/*.whl
          if-no-files-found: error
          overwrite: true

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
          - { name: base-windows-arm64, runner: windows-11-arm }
          - { name: base-aarch64, runner: ubuntu-24.04-arm }
          - { name: base-macos, runner: macos-15 }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.12" # test.yml checks that torch has a wheel for it on each platform
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheel-${{ matrix.name }}
          path: dist
      - name: Install the wheel, without the source folder that would hide it
        run: |
          rm -r warp_rnnt
          python -m pip install uv
          python -m uv pip install --system --torch-backend cpu --group torch --group quick
          python -m pip install --no-index --find-links dist warp-rnnt
      - run: python -m warp_rnnt doctor
      - run: python -m pytest --numprocesses=auto --route=cpu -m "not large" tests/losses tests/core tests/objectives

  assemble:
    needs: [test, weekly, wheel, platform]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    outputs:
      site: ${{ steps.site.outputs.commit }}
      # deploy-pages refuses two artifacts of one name, which running this job again would leave.
      pages_artifact: github-pages-${{ github.run_attempt }}
    env:
      # Every environment then finds the torch that is installed below, and fetches no CUDA build.
      VIRTUALENV_SYSTEM_SITE_PACKAGES: "1"
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.12"
      - run: |
          python -m pip install nox uv
          python -m uv pip install --system --torch-backend cpu --group torch
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheel-*
          merge-multiple: true
          path: build/release/dist
      - name: Fetch the hosted index, with the earlier releases
        id: site
        if: env.PUBLISH == 'true'
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: gh-pages
          path: build/release/site
          persist-credentials: false
      - run: python -m nox -s release -- --step assemble
      - run: python -m nox -s release -- --step index
      - run: python -m nox -s release -- --step install
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: dist
          path: build/release/dist
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          name: github-pages-${{ github.run_attempt }}
          path: build/release/site
          retention-days: 30 # as long as an approval may wait

  # The jobs that may write run none of the project's code. The others wait for this one, and each
  # can run again by itself.
  publish:
    needs: assemble
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      attestations: write # to store the provenance
      contents: write # to push the index
      id-token: write # to sign the provenance
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: ${{ needs.assemble.outputs.site }}
          path: site
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ needs.assemble.outputs.pages_artifact }}
      - name: Attest the files, which GitHub offers only to a public repository
        if: github.event.repository.visibility == 'public'
        uses: actions/attest-build-provenance@a2bbfa25375fe432b6a289bc6b6cd05ecd0c4c32 # v4.1.0
        with:
          subject-path: dist/*
      - name: Store the index, unless another release has changed it meanwhile
        working-directory: site
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tar --extract --file ../artifact.tar
          gh auth setup-git
          git add --all
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --allow-empty --message "Add $GITHUB_REF_NAME"
          git push origin HEAD:refs/heads/gh-pages

  announce:
    needs: publish
    runs-on: ubuntu-24.04
    permissions:
      contents: write # to create the release
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist
      - name: Create the release, unless an earlier attempt has
        run: |
          gh release view "$GITHUB_REF_NAME" ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  # A workflow's own push starts no Pages build, so the site is deployed from its artifact.
  pages:
    needs: [assemble, publish]
    runs-on: ubuntu-24.04
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    permissions:
      id-token: write # to prove where the deployment comes from
      pages: write # to deploy
    steps:
      - id: deploy
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
        with:
          artifact_name: ${{ needs.assemble.outputs.pages_artifact }}

  # Most images hold NVIDIA's compilers, and a package that has been public cannot be made private.
  # So no image leaves its runner before the review, or without the variable: see docs/releasing.md.
  image:
    name: image of ${{ matrix.name }}
    needs: [plan, publish]
    if: vars.PUBLISH_IMAGES == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.plan.outputs.wheels) }}
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheel-${{ matrix.name }}
          path: build/released
      - name: Build the image again, and check that it gives the released wheel
        run: |
          pipx run nox -s release -- --step build --container --engine podman "$NAME"
          cmp build/released/*.whl build/release/dist/*.whl
          podman save --format oci-archive --output image.tar "localhost/warp-rnnt-$NAME:${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: image-${{ matrix.name }}
          path: image.tar
          compression-level: 0
          overwrite: true
          retention-days: 1

  push-image:
    name: push the image of ${{ matrix.name }}
    needs: [plan, image]
    if: vars.PUBLISH_IMAGES == 'true'
    runs-on: ubuntu-24.04
    permissions:
      packages: write # to push
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.plan.outputs.wheels) }}
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: image-${{ matrix.name }}
      - run: |
          skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<< "$TOKEN"
          skopeo copy oci-archive:image.tar "docker://ghcr.io/${GITHUB_REPOSITORY,,}/toolchain:${GITHUB_REF_NAME#v}-$NAME"
        env:
          NAME: ${{ matrix.name }}
          TOKEN: ${{ github.token }}

  pypi:
    needs: publish
    # Off until the name warp-rnnt there is ours: see docs/releasing.md.
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # for trusted publishing
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          # Trusted publishing can create only one project at a time. The token exists only while
          # a release brings new names, and without it the action uses trusted publishing.
          password: ${{ secrets.PYPI_TOKEN }} # zizmor: ignore[use-trusted-publishing]
          # PyPI admits only a few new names a day, so the job may have to run again.
          skip-existing: true
