# Pushing the tag v1.2.3 releases version 1.2.3 to the repository owner's packages.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read
  packages: write

# Two runs for one tag could both find the version missing, and both push it.
concurrency: release-${{ github.ref }}

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      HOST: ghcr.io
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Log in
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login "$HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login "$HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Check the tag against the version, then build and push
        run: make release REGISTRY="$HOST/${GITHUB_REPOSITORY_OWNER,,}" GIT_TAG="$GITHUB_REF_NAME"
