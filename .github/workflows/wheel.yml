# Builds the files to publish, and tests the wheel as a user would get it. Publishing them is done by hand.
name: wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/wheel
      - name: The tag names the version
        if: github.ref_type == 'tag'
        run: ls dist/vramscope-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist

  test:
    needs: build
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, libraries: oldest, venv: .venv-oldest, python: "3.11" }
          - { runner: ubuntu-24.04, libraries: middle, venv: .venv-middle, python: "3.12" }
          - { runner: ubuntu-24.04, libraries: newest, venv: .venv, python: "3.13" }
          - { runner: ubuntu-24.04-arm, libraries: newest, venv: .venv, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist
      - name: Remove Rust, which a user of the wheel does not need
        run: rustup self uninstall -y
      - name: Allow the user namespaces that the overlay guard needs
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install the wheel
        run: |
          scripts/setup ${{ matrix.libraries }} dist/*.whl
          echo "$PWD/${{ matrix.venv }}/bin" >>"$GITHUB_PATH"
      - run: vramscope doctor
      - run: vramscope fit examples/llama-3.1-8b.json --gpu h100
      - run: vramscope run --gpu h100 --count 2 -- pytest -q tests/virtual
      - run: pytest -q --numprocesses auto tests/test_run.py tests/test_fit.py tests/test_api.py
      - if: matrix.libraries == 'newest'
        run: pytest -q --numprocesses auto tests/test_guard.py tests/test_network.py tests/test_packaging.py
