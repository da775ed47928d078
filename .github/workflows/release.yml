name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  build:
    needs: checks
    strategy:
      matrix:
        include:
          # The oldest runners that GitHub supports, so that the programs need no newer glibc than they must.
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: azure/setup-helm@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: echo "IMAGE=$REGISTRY/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
        env:
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
      - name: Pack, and try what was packed
        run: |
          make packaging
          test -f "target/dist/spanmq-${GITHUB_REF_NAME#v}.tgz" || { echo "the tag is not the version"; exit 1; }
      - uses: docker/login-action@v4
        with:
          registry: ${{ vars.IMAGE_REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - run: docker build --push --tag "$IMAGE:${GITHUB_REF_NAME#v}-${{ matrix.arch }}" .
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.arch }}
          path: |
            target/dist/*.tar.gz
            ${{ matrix.arch == 'amd64' && 'target/dist/*.tgz' || '' }}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
      - uses: docker/login-action@v4
        with:
          registry: ${{ vars.IMAGE_REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - env:
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
          GH_TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          image=$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          sha256sum spanmq-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes spanmq-* SHA256SUMS
